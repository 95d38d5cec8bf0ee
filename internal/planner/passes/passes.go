// Package passes rewrites graphs so that they run faster, or in less memory. The list below orders the passes. Each
// has a file here, or a package of its own.
//
// A lowered graph is right as it is, but for the range of its float16 gradients. So any pass but widen_gradients may be
// left out. One that does not recognise a graph leaves it alone.
package passes

import (
	"executorch_go/internal/format/packed"
	"executorch_go/internal/planner/fuse"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/padding"
	"executorch_go/internal/planner/tiling"
	"executorch_go/internal/system"
)

// Runner says what the runner of a plan can do. With the zero value, a plan has only the file's own operators.
type Runner struct {
	// ChecksPresumptions means that it has another plan for the calls that break those. See ir.Graph.Presumes.
	ChecksPresumptions bool
	// RunsInner means that it can run inner graphs, and the operators that the fusions add.
	RunsInner bool
	// HasKernels means that it can call those of package kernels, on Processor.
	HasKernels bool
	Processor  system.Processor
	// Int8 means that the user wants products with frozen weights computed in that.
	Int8 bool
	// DrawsMasks means that it has the kernels that stand for dropout, which follow PyTorch's on the CPU.
	DrawsMasks bool
	// TakesWideGradients means that a gradient which the file declares in float16 may be returned in float32.
	TakesWideGradients bool
	// Packed is set if it has the kernels that read quantized matrices. It gives the one that a constant is stored as,
	// or nil.
	Packed func(constant *ir.Value) *packed.Matrix
	// PanelElements is how much of such a matrix it expands at a time.
	PanelElements int64
	// Tiles matters if it runs inner graphs.
	Tiles tiling.Options
	// TableBytes is how much of a vocabulary's table it reads at a time. With 0 it reads one whole.
	TableBytes int64
	// LargeBytes is the size from which a tensor is worth planning for.
	LargeBytes int64
}

func (r Runner) fuses() bool { return r.RunsInner && r.HasKernels && r.Processor.RunsKernels }

// Pass changes a graph in place, and leaves it valid.
type Pass struct {
	Name string
	Run  func(*ir.Graph)
	// IsRequired means that results depend on it, so that even a plain plan has it.
	IsRequired bool
}

// For lists the passes that suit a runner, in the order in which they run.
func For(runner Runner) (passes []Pass) {
	add := func(suits bool, name string, run func(*ir.Graph)) {
		if suits {
			passes = append(passes, Pass{Name: name, Run: run})
		}
	}
	// Each fusion leaves what it replaced, and views of its results, to this.
	tidy := func(suits bool) { add(suits, "tidy", tidy) }
	fuses := runner.fuses()

	// First, since others ask whether two sizes are the same.
	add(true, "relate_sizes", func(graph *ir.Graph) { relateSizes(graph, runner) })
	add(runner.RunsInner, "share_sizes", shareSizes)
	add(runner.RunsInner, "fill_by_shape", fillByShape)
	add(runner.DrawsMasks, "split_dropout", splitDropout)
	add(true, "merge_views", mergeViews)
	add(true, "merge_conversions", mergeConversions)
	add(true, "skip_empty_scatters", skipEmptyScatters)
	add(runner.Packed != nil, "read_packed", func(graph *ir.Graph) { readPacked(graph, runner) })
	add(true, "reuse_results", reuseResults)
	add(true, "convert_at_use", convertAtUse)
	// After weights are read as they are stored, so that each is converted at most once for a product.
	widen := func(graph *ir.Graph) { widenGradients(graph, runner) }
	passes = append(passes, Pass{Name: "widen_gradients", Run: widen, IsRequired: true})
	// After that, since it needs each product's final dtype.
	add(runner.Packed != nil || runner.RunsInner, "read_experts", func(graph *ir.Graph) { readExperts(graph, runner) })
	add(runner.HasKernels, "choose_products", func(graph *ir.Graph) { chooseProducts(graph, runner) })
	add(true, "drop_dead_nodes", dropDeadNodes)

	add(fuses, "fuse_attention", func(graph *ir.Graph) { fuseAttention(graph, runner) })
	tidy(fuses)
	// After attention, so that it takes only what has no kernel.
	add(runner.RunsInner, "tile", func(graph *ir.Graph) { tile(graph, runner) })
	tidy(runner.RunsInner)
	// After dead nodes are gone, so that they take none of its budget, and before a kernel swallows an invariant.
	add(true, "move_to_setup", moveToSetup)
	add(fuses, "repeat_cheap_steps", func(graph *ir.Graph) { fuse.RepeatCheapSteps(graph, runner.LargeBytes) })
	add(fuses, "drop_dead_nodes", dropDeadNodes)
	add(fuses, "fuse_rows", func(graph *ir.Graph) { fuse.Rows(graph, runner.LargeBytes) })
	tidy(fuses)
	// Again, for the views that fusion has added.
	add(fuses, "reuse_results", reuseResults)
	add(fuses, "chain_kernels", func(graph *ir.Graph) { fuse.Chains(graph, runner.LargeBytes) })
	add(fuses, "skip_padding", padding.Skip)
	// After the others, which know products and lookups only as they are.
	add(runner.RunsInner && runner.TableBytes > 0, "tile_tables", func(graph *ir.Graph) { tiling.Tables(graph, runner.TableBytes) })

	// Last, since it must not hand over what has moved to the setup.
	add(true, "hand_over_outputs", handOverOutputs)
	return passes
}

// Run applies the passes that suit a runner.
func Run(graph *ir.Graph, runner Runner) {
	for _, pass := range For(runner) {
		pass.Run(graph)
	}
}

func tidy(graph *ir.Graph) {
	mergeViews(graph)
	dropDeadNodes(graph)
}

// tile also tiles what stands in for a kernel of attention, and fuses the rows inside any other tile.
func tile(graph *ir.Graph, runner Runner) {
	for node := range graph.Body.Nodes() {
		if node.Inner != nil && node.Kernel != tiling.EdgesName {
			tiling.Run(node.Inner, runner.Tiles)
			dropDeadNodes(node.Inner)
		}
	}
	tiling.Run(graph, runner.Tiles)
	for node := range graph.Body.Nodes() {
		if node.Kernel != tiling.Name {
			continue
		}
		tidy(node.Inner)
		if runner.fuses() {
			fuse.Rows(node.Inner, runner.LargeBytes)
			dropDeadNodes(node.Inner)
		}
	}
}
