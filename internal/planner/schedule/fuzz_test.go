package schedule_test

import (
	"errors"
	"slices"
	"testing"

	"executorch_go/fault"
	"executorch_go/internal/fixtures"
	"executorch_go/internal/model/quantize"
	"executorch_go/internal/planner/lower"
	"executorch_go/internal/planner/memory"
	"executorch_go/internal/planner/passes"
	"executorch_go/internal/planner/schedule"
	"executorch_go/internal/planner/tiling"
	"executorch_go/internal/system"
	"executorch_go/loader"
	"executorch_go/program"
)

// able has every kind of kernel, and takes even the tensors of test data to be large.
var able = passes.Runner{
	ChecksPresumptions: true,
	RunsInner:          true,
	HasKernels:         true,
	Processor:          system.Processor{ISA: system.AVX2, RunsKernels: true},
	DrawsMasks:         true,
	Tiles:              tiling.Options{Elements: 16, ReadsOnHost: true},
	LargeBytes:         2,
}

// checkStages accepts a refusal, or a graph that is valid after lowering and after every pass, for any runner.
func checkStages(t *testing.T, method *program.Method, options lower.Options) {
	withoutKernels := able
	withoutKernels.Processor = system.Processor{}
	withoutKernels.Packed = quantize.Options{Bits: 4, Group: 32}.AsIfPacked
	for _, runner := range []passes.Runner{{}, withoutKernels, able} {
		checkStagesFor(t, method, options, runner)
	}
}

func checkStagesFor(t *testing.T, method *program.Method, options lower.Options, runner passes.Runner) {
	graph, err := lower.Method(method, options)
	if errors.Is(err, fault.InvalidProgram) || errors.Is(err, fault.NotSupported) {
		return
	}
	if err := graph.Validate(); err != nil {
		t.Fatalf("after lowering: %v", err)
	}
	for _, pass := range passes.For(runner) {
		pass.Run(graph)
		if err := graph.Validate(); err != nil {
			t.Fatalf("after %s: %v", pass.Name, err)
		}
	}
	plan := schedule.Of(graph)
	checkSlots(t, plan)
	memory.New(plan, memory.Options{PooledBytes: runner.LargeBytes}).Fit(nil, 1, 0)
	if graph.Print() == "" || plan.Print() == "" {
		t.Fatal("nothing is printed")
	}
}

// checkSlots follows the steps in order, to see that each reads only slots that are set and not yet cleared.
func checkSlots(t *testing.T, plan *schedule.Plan) {
	isSet := make([]bool, len(plan.Slots))
	for slot, held := range plan.Slots {
		isSet[slot] = held.Value.Node == nil
	}
	expectSet := func(slots []int) {
		if position := slices.IndexFunc(slots, func(slot int) bool { return !isSet[slot] }); position >= 0 {
			t.Fatalf("slot %d is read while it is empty:\n%s", slots[position], plan.Print())
		}
	}
	for _, step := range slices.Concat(plan.Setup, plan.Steps) {
		expectSet(step.Args)
		if step.Inner != nil {
			checkSlots(t, step.Inner)
		}
		for _, slot := range step.Results {
			isSet[slot] = true
		}
		for _, slot := range step.Free {
			isSet[slot] = false
		}
		if step.Target > len(plan.Steps) {
			t.Fatalf("%+v jumps outside the plan", step)
		}
	}
	expectSet(plan.Outputs)
}

func FuzzLower(f *testing.F) {
	fixtures.Seed(f, "programs/*/model.pte")
	fixtures.SeedTransformer(f)
	f.Add(fixtures.Read(f, "formats/export_1/run/train.pte"))
	f.Add(fixtures.Read(f, "programs/train_dequantized_weights/model.pte"))
	f.Add(fixtures.Read(f, "decoders/float16.pte"))
	f.Fuzz(func(t *testing.T, data []byte) {
		opened, err := program.Open(loader.FromBytes("fuzz", data))
		if err != nil {
			return
		}
		for _, method := range opened.Methods {
			checkStages(t, method, lower.Options{})
			checkStages(t, method, lower.Options{UserOutputsOnly: true})
		}
	})
}
