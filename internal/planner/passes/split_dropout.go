package passes

import (
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

// splitDropout draws dropout's mask apart from applying it, as PyTorch's CPU kernel does inside. Applying it can then be
// fused or tiled, and the mask can be drawn again from the generator's state.
func splitDropout(graph *ir.Graph) {
	for node := range graph.Body.Nodes() {
		if node.Operator != ops.Dropout || len(node.Results) != 2 || node.Arg(trainArgument).Literal != true {
			continue
		}
		x, output, mask := node.Arg(0), node.Results[0], node.Results[1]
		dropped, isKnown := match.NumberIn(node.Arg(1))
		isUsual := isKnown && dropped > 0 && dropped < 1 && ir.SameShape(x, output) && ir.SameShape(x, mask)
		if !isUsual || x.Tensor.DType.IsIntegral() || mask.Tensor.DType != tensor.Bool || !graph.CanCompute(x.Shape()...) {
			continue
		}
		state := ir.NewNode(ir.Kernel, node.Instruction)
		state.Kernel = ops.RandomStateKernel
		state.InsertBefore(node)

		cursor, dtype, shape := graph.Before(node), output.Tensor.DType, x.Shape()
		noise := cursor.Add(ir.Kernel, "", tensor.Bool, shape, graph.AddResult(state, nil), graph.Numbers(shape), graph.Literal(1-dropped))
		noise.Node.Kernel = ops.NoiseKernel
		kept := cursor.Add(ir.Operator, ops.Mul, dtype, shape, x, cursor.Add(ir.Convert, "", dtype, shape, noise))
		output.ReplaceWith(cursor.Add(ir.Operator, ops.MulScalar, dtype, shape, kept, graph.Literal(1/(1-dropped))))
		mask.ReplaceWith(noise)
	}
}
