package passes

import (
	"fmt"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/fixtures/methods"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/lower"
	"executorch_go/internal/planner/ops"
)

// fuseSiLU replaces x * sigmoid(x) by a kernel.
func fuseSiLU(graph *ir.Graph) {
	var x, sigmoid *ir.Value
	isX := func(value *ir.Value) bool { return value == x }
	gate := match.Bind(&sigmoid, match.Call("aten::sigmoid.out", match.Bind(&x, match.Any)))
	silu := match.OneOf(
		match.Call(ops.Mul, gate, isX),
		match.Call(ops.Mul, match.Bind(&x, match.Any), match.Bind(&sigmoid, match.Call("aten::sigmoid.out", isX))),
	)
	for node := range graph.Walk() {
		if len(node.Results) != 1 || !silu(node.Results[0]) || len(sigmoid.Uses()) > 1 {
			continue
		}
		fused := ir.NewNode(ir.Kernel, node.Instruction, x)
		fused.Kernel = "silu"
		fused.InsertBefore(node)

		old := node.Results[0]
		result := graph.AddResult(fused, old.Tensor)
		setShape(result, old.Shape())
		old.ReplaceWith(result)
	}
}

func Example_fusion() {
	var b methods.Builder
	x := b.Input(b.Dynamic(8))
	b.Outputs = []int{b.Call(ops.Mul, b.Dynamic(8), x, b.Call("aten::sigmoid.out", b.Dynamic(8), x))}
	graph := fixtures.Must(lower.Method(&b.Method, lower.Options{}))

	relateSizes(graph, Runner{})
	fuseSiLU(graph)
	dropDeadNodes(graph)
	fmt.Print(graph.Print())
	fmt.Println(graph.Validate())
	// Output:
	// %0: float32[s0] = input
	// body
	//   %1: float32[s0] = kernel silu(%0)
	//   %2: float32[s0] = copy(%1)
	//   return(%2)
	// where s0 <= 8
	// <nil>
}
