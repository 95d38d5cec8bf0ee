package pyext

import (
	"math"

	"executorch_go/datamap"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/model/weights"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/lower"
	"executorch_go/internal/planner/memory"
	"executorch_go/internal/planner/passes"
	"executorch_go/internal/planner/schedule"
	"executorch_go/internal/planner/tiling"
	"executorch_go/internal/system"
	"executorch_go/program"
	"executorch_go/pyext/internal/handles"
)

// variant tells the plans of one method apart.
type variant struct {
	UserOutputsOnly bool `json:"user_outputs_only,omitempty"`
	WithoutDropout  bool `json:"without_dropout,omitempty"`
	// General plans presume nothing of their inputs.
	General bool `json:"general,omitempty"`
}

type planRequest struct {
	Runner  runnerOptions `json:"runner"`
	Method  int           `json:"method"`
	Variant variant       `json:"variant"`
	// Varying names the constants that a model's members stand in for.
	Varying []string `json:"varying,omitempty"`
	// IsLent means that the caller has those and the parameters, under their names, and that no file does.
	IsLent bool `json:"is_lent,omitempty"`
}

// runnerOptions is what planning must know of PyTorch and the device.
type runnerOptions struct {
	// Writes has the written arguments of the operators that are not common, by their schemas.
	Writes  map[string][]int `json:"writes" py:"dict[str, tuple[int, ...]]"`
	OnCPU   bool             `json:"on_cpu"`
	Threads int              `json:"threads"`
	// Kernels allows our own. Unfused plans have a step for each instruction, and Plain ones have had no optional pass.
	Kernels bool `json:"kernels"`
	Unfused bool `json:"unfused"`
	Plain   bool `json:"plain"`
	Int8    bool `json:"int8,omitempty"`
	// LargeBytes is the size from which a tensor is worth planning for.
	LargeBytes int64 `json:"large_bytes"`
	// Planners is the handle of a plannerList, or 0 if no memory planner is wanted.
	Planners int64 `json:"planners"`
}

// A tile on the CPU should stay in its last cache. On a GPU it must be large enough to hide the cost of launching.
const tileElementsOnCPU, tileElementsElsewhere = 8, 256

// A table goes by tiles of this many times the bytes of a large tensor, which is about the size of a layer's weights.
const tableBytesOnCPU = 256

// runner takes nil for the data to leave quantized matrices as the graph has them.
func (r planRequest) runner(data *datamap.Map) passes.Runner {
	options := r.Runner
	tiles := tiling.Options{Elements: options.LargeBytes * tileElementsElsewhere}
	if options.OnCPU {
		tiles = tiling.Options{Elements: options.LargeBytes * tileElementsOnCPU, ReadsOnHost: true}
	}
	runner := passes.Runner{
		ChecksPresumptions: !r.Variant.General && !options.Unfused,
		RunsInner:          !options.Unfused,
		HasKernels:         options.OnCPU && options.Kernels,
		Processor:          system.ThisProcessor,
		Int8:               options.Int8,
		DrawsMasks:         options.OnCPU && !options.Unfused,
		TakesWideGradients: true,
		Tiles:              tiles,
		LargeBytes:         options.LargeBytes,
		PanelElements:      tiles.Elements,
	}
	if options.OnCPU {
		runner.TableBytes = options.LargeBytes * tableBytesOnCPU
	}
	if data != nil {
		runner.Packed = func(constant *ir.Value) *packed.Matrix { return weights.PackedIn(data, constant.Tensor) }
	}
	return runner
}

func (r planRequest) plan(p *program.Program, data *datamap.Map) (*schedule.Plan, error) {
	options := lower.Options{UserOutputsOnly: r.Variant.UserOutputsOnly, Writes: r.Runner.Writes, Varying: map[string]bool{}}
	for _, name := range r.Varying {
		options.Varying[name] = true
	}
	plan, err := schedule.Method(p.Methods[r.Method], schedule.Options{
		Options:        options,
		Runner:         r.runner(data),
		Plain:          r.Runner.Plain,
		WithoutDropout: r.Variant.WithoutDropout,
	})
	if err != nil {
		return nil, weights.InFile(p, err)
	}
	return plan, nil
}

func (o runnerOptions) planner(plan *schedule.Plan) *memory.Planner {
	if !o.OnCPU {
		return memory.New(plan, memory.Options{Processor: system.ThisProcessor})
	}
	return memory.New(plan, memory.Options{PooledBytes: o.LargeBytes, Processor: system.ThisProcessor})
}

// addPlanner returns nil if the runner wants no planner.
func (o runnerOptions) addPlanner(plan *schedule.Plan) *memoryMessage {
	if o.Planners == 0 {
		return nil
	}
	planner := o.planner(plan)
	return &memoryMessage{
		Planner:    handles.Get[*plannerList](o.Planners).add(planner),
		Largest:    planner.Fit(nil, o.Threads, math.MaxInt64),
		HeldBytes:  planner.HeldBytes,
		Weights:    planner.Weights,
		IsExact:    planner.IsExact,
		ShapesVary: planner.ShapesVary,
	}
}

// Plan plans a method, and locates its tensors in the program or a map.
func (api) Plan(p *program.Program, data *datamap.Map, request planRequest) (*planMessage, error) {
	plan, err := request.plan(p, data)
	if err != nil {
		return nil, err
	}
	return describePlan(request, p, plan, data)
}

// PrintPlan returns a method's steps as text. Its data may be empty.
func (api) PrintPlan(p *program.Program, data *datamap.Map, request planRequest) (string, error) {
	plan, err := request.plan(p, data)
	if err != nil {
		return "", err
	}
	return plan.Print(), nil
}

// peaks is a call's own, and that with all computed again that helps.
type peaks struct {
	Own   int64 `json:"own"`
	Least int64 `json:"least"`
}

type inputShapes struct {
	Shapes [][]int64 `json:"shapes" py:"Sequence[Sequence[int]]"`
}

type planSummary struct {
	Steps int `json:"steps"`
	// Fused counts the steps of each kernel that stands for several.
	Fused map[string]int `json:"fused"`
	// Peaks has those for the largest inputs, and then for each set of shapes that was asked for.
	Peaks   []peaks        `json:"peaks"`
	Weights memory.Weights `json:"weights"`
}

// SummarizePlan may be given empty data.
func (api) SummarizePlan(p *program.Program, data *datamap.Map, request planRequest, calls []inputShapes) (*planSummary, error) {
	plan, err := request.plan(p, data)
	if err != nil {
		return nil, err
	}
	planner := request.Runner.planner(plan)
	summary := &planSummary{
		Steps:   len(plan.Steps),
		Fused:   map[string]int{},
		Weights: planner.Weights,
	}
	for _, call := range append([]inputShapes{{}}, calls...) {
		peakUnder := func(limit int64) int64 { return planner.Fit(call.Shapes, request.Runner.Threads, limit).Peak }
		summary.Peaks = append(summary.Peaks, peaks{Own: peakUnder(math.MaxInt64), Least: peakUnder(0)})
	}
	for _, step := range plan.Steps {
		if step.Inner != nil {
			summary.Fused[step.Node.Kernel]++
		}
	}
	return summary, nil
}
