package passes

import (
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
)

// convertAtUse converts a weight to another dtype anew for each node that reads it, and looks rows up before converting.
// As exported, the backward pass reads what the forward pass converted, so a step holds a copy of all weights at once.
func convertAtUse(graph *ir.Graph) {
	// stored has, for a converted weight or a view of one, the same in the dtype of the file.
	stored := map[*ir.Value]*ir.Value{}
	for node := range graph.Body.Nodes() {
		if len(node.Args()) == 0 {
			continue
		}
		first := node.Args()[0]
		staysInside := len(node.Results) == 1 && !node.Results[0].Escapes()
		switch {
		case node.Kind == ir.Convert && staysInside && isLargeConstant(first):
			stored[node.Results[0]] = first
		case stored[first] != nil && staysInside && (node.Kind == ir.Reshape || match.Permutation(node) != nil):
			stored[node.Results[0]] = repeatOn(graph, node, stored[first])
		case stored[first] != nil && len(node.Results) == 1 && node.Operator == ops.Embedding:
			rows := repeatOn(graph, node, stored[first])
			node.Results[0].ReplaceWith(convertBefore(graph, node, rows, node.Results[0]))
		default:
			for position, arg := range node.Args() {
				if stored[arg] != nil {
					node.SetArg(position, convertBefore(graph, node, stored[arg], arg))
				}
			}
		}
	}
}

func isLargeConstant(value *ir.Value) bool {
	return value.Origin == ir.Constant && value.Tensor.Count() > maxTableLength
}

// repeatOn adds a node like the given one, but with another first argument, whose dtype its result has.
func repeatOn(graph *ir.Graph, node *ir.Node, first *ir.Value) *ir.Value {
	twin := ir.NewNode(node.Kind, node.Instruction, node.Args()...)
	twin.Operator = node.Operator
	twin.SetArg(0, first)
	twin.InsertBefore(node)

	declared := *node.Results[0].Tensor
	declared.DType = first.Tensor.DType
	result := graph.AddResult(twin, &declared)
	setShape(result, node.Results[0].Shape())
	return result
}

// convertBefore converts a value to the dtype of another, which has the same shape.
func convertBefore(graph *ir.Graph, user *ir.Node, value, like *ir.Value) *ir.Value {
	convert := ir.NewNode(ir.Convert, user.Instruction, value)
	convert.InsertBefore(user)
	result := graph.AddResult(convert, like.Tensor)
	setShape(result, like.Shape())
	return result
}
