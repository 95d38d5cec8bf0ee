// Package fuse replaces parts of a graph by the kernels of package kernels. Each new node keeps what it replaces as
// its inner graph. A graph that writes in place is left alone, since a fusion reads values later than the file does.
package fuse

import (
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/planner/ir"
	"executorch_go/tensor"
)

// Result describes one of a kernel's.
type Result struct {
	DType tensor.DType
	Shape []ir.Size
}

// AddKernel adds a node with an empty inner graph. Its arguments are as kernels.Call says.
func AddKernel(graph *ir.Graph, next *ir.Node, name string, kernel kernels.Kernel, operands []*ir.Value, results []Result) *ir.Node {
	node := ir.NewNode(ir.Kernel, next.Instruction, operands...)
	node.Kernel = name
	node.Settings = kernels.Call{Operands: len(operands), Kernel: kernel}
	node.Spread = len(results) > 1
	for _, made := range results {
		node.AddArg(graph.Numbers(made.Shape))
		graph.AddTensor(node, made.DType, made.Shape)
	}
	node.InsertBefore(next)
	graph.AddInner(node)
	return node
}

// readOutside lists the results of some nodes that others need.
func readOutside(nodes []*ir.Node, isInside map[*ir.Node]bool) (needed []*ir.Value) {
	for _, node := range nodes {
		for _, value := range node.Results {
			if slices.ContainsFunc(value.Uses(), func(use ir.Use) bool { return !isInside[use.Node] }) {
				needed = append(needed, value)
			}
		}
	}
	return needed
}

// copyInto gives a value of the outer graph in an inner one. It copies the nodes that isInside accepts.
func copyInto(inner *ir.Graph, value *ir.Value, isInside func(*ir.Value) bool) *ir.Value {
	if !inner.Has(value) && value.Origin == ir.Result && isInside(value) {
		for _, arg := range value.Node.Args() {
			copyInto(inner, arg, isInside)
		}
		inner.Copy(value.Node)
	}
	return inner.Import(value)
}

// ownedIn gives a value of the outer graph as an output of an inner one. A kernel's results share no memory.
func ownedIn(inner *ir.Graph, value *ir.Value) *ir.Value {
	output := inner.Import(value)
	if output.Viewed() == nil {
		return output
	}
	return inner.AtEnd().Add(ir.Copy, "", output.Tensor.DType, output.Shape(), output)
}

// isFloat reports whether a value is a tensor that the kernels can read.
func isFloat(value *ir.Value) bool { return value.Tensor != nil && vector.Converts(value.Tensor.DType) }

// lastSizes is the end of a shape. It is nil if the shape is shorter.
func lastSizes(value *ir.Value, count int) []ir.Size {
	if value.Rank() < count {
		return nil
	}
	return value.Shape()[value.Rank()-count:]
}
