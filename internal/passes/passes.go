// Package passes rewrites graphs so that they run faster. Each pass has a file, and the list below orders them.
//
// A lowered graph is right as it is, so any pass may be left out. One that does not recognise a graph leaves it alone.
package passes

import "executorch_go/internal/ir"

// Pass changes a graph in place, and leaves it valid.
type Pass struct {
	Name string
	Run  func(*ir.Graph)
	// MakesKernels passes emit ir.Kernel nodes, so they run only for a runner that has our kernels.
	MakesKernels bool
}

// All is the passes in the order in which they run.
var All = []Pass{
	// First, since others ask whether two sizes are the same.
	{Name: "relate_sizes", Run: relateSizes},
	{Name: "merge_views", Run: mergeViews},
	{Name: "reuse_results", Run: reuseResults},
	{Name: "convert_at_use", Run: convertAtUse},
	// A fusion goes here: it sees merged views, and what it replaces is dropped next.
	{Name: "choose_products", Run: chooseProducts, MakesKernels: true},
	{Name: "drop_dead_nodes", Run: dropDeadNodes},
	// After dead nodes are gone, so that they take none of its budget.
	{Name: "move_to_setup", Run: moveToSetup},
	// Last, since it must not hand over what has moved to the setup.
	{Name: "hand_over_outputs", Run: handOverOutputs},
}

// Run applies all passes, or without kernels those that make none.
func Run(graph *ir.Graph, kernels bool) {
	for _, pass := range All {
		if kernels || !pass.MakesKernels {
			pass.Run(graph)
		}
	}
}
