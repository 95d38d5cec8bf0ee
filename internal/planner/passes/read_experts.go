package passes

import (
	"reflect"
	"slices"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/kernels/product"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

// readExperts lets a product with frozen experts read their matrices as they are stored. As exported, it reads a stack
// that each call joins from the checkpoint's tensors, and perhaps converts.
func readExperts(graph *ir.Graph, runner Runner) {
	r := packedReader{graph: graph, runner: runner, opened: map[*ir.Value]*quantized{}}
	for node := range graph.Walk() {
		if node.Operator != ops.ExpertProduct || !isUsualExpertProduct(node) {
			continue
		}
		if parts := partsOf(node.Arg(2)); parts != nil {
			r.readParts(node, parts)
		}
	}
}

// isUsualExpertProduct is false of what a damaged file may declare, which is left to the operator for its error.
func isUsualExpertProduct(node *ir.Node) bool {
	_, hasTransposed := node.Arg(3).Literal.(bool)
	_, hasSums := node.Arg(4).Literal.(bool)
	if !hasTransposed || !hasSums || len(node.Args()) != 5 || len(node.Results) != 1 || node.Results[0].Tensor == nil {
		return false
	}
	stack, result := node.Arg(2), node.Results[0]
	return stack.Rank() == 3 && !stack.IsDynamic() && stack.Tensor.Count() > 0 && hasDTypeOf(node.Arg(0), result) &&
		numbers.FitsFloat32(result.Tensor.DType)
}

// partsOf lists the constants that a stack is made of. It is nil unless they are as product.Experts needs them.
func partsOf(stack *ir.Value) []*ir.Value {
	sizes := stack.Tensor.Sizes
	for stack.Maker(ir.Convert) != nil && stack.Node.Arg(0).Tensor != nil && numbers.FitsFloat32(stack.Tensor.DType) {
		stack = stack.Node.Arg(0)
	}
	if isStoredPart(stack) && slices.Equal(stack.Tensor.Sizes, sizes) {
		return []*ir.Value{stack}
	}
	join := match.Ungrouped(stack).Maker(ir.Operator)
	if join == nil || join.Operator != ops.Cat || !match.IsNumber(join.Arg(1), 0) {
		return nil
	}
	parts, experts := match.Items(join.Arg(0)), int(sizes[0])
	if len(parts) == 0 || len(parts)%experts != 0 {
		return nil
	}
	for own := range slices.Chunk(parts, len(parts)/experts) {
		var rows int64
		for _, part := range own {
			if !isStoredPart(part) || part.Rank() != 2 || part.Tensor.Sizes[1] != sizes[2] {
				return nil
			}
			rows += part.Tensor.Sizes[0]
		}
		if rows != sizes[1] {
			return nil
		}
	}
	return parts
}

func isStoredPart(value *ir.Value) bool {
	return value.Origin == ir.Constant && value.Tensor.Count() > 0 && numbers.FitsFloat32(value.Tensor.DType)
}

func (r *packedReader) readParts(node *ir.Node, parts []*ir.Value) {
	settings := &product.Experts{
		Shape:      node.Arg(2).Tensor.Sizes,
		Transposed: node.Arg(3).Literal == true,
		Sums:       node.Arg(4).Literal == true,
	}
	var stored, scales []*ir.Value
	for _, part := range parts {
		var m *quantized
		if r.runner.Packed != nil {
			m = r.open(part)
		}
		if m == nil {
			stored, scales = append(stored, part), append(scales, r.graph.Literal(nil))
		} else {
			stored, scales = append(stored, m.levels), append(scales, m.scales.value)
		}
		kernel := r.productWith(part, m, node.Results[0].Tensor.DType, settings.Transposed)
		kind := slices.IndexFunc(settings.Products, func(known product.Kernel) bool { return reflect.DeepEqual(known, kernel) })
		if kind < 0 {
			kind = len(settings.Products)
			settings.Products = append(settings.Products, kernel)
		}
		settings.ProductOf = append(settings.ProductOf, kind)
	}
	node.SetArgs([]*ir.Value{node.Arg(0), node.Arg(1), r.listBefore(node, stored), r.listBefore(node, scales)})
	node.Kind, node.Operator = ir.Kernel, ""
	node.Kernel, node.Settings = product.ExpertsName, settings
}

// productWith is for one expert's rows of a part. m is nil unless that is packed.
func (r *packedReader) productWith(part *ir.Value, m *quantized, dtype tensor.DType, transposed bool) product.Kernel {
	sides := part.Tensor.Sizes[part.Rank()-2:]
	factors := product.Factors{DType: dtype, Depth: sides[0], Width: sides[1], IsPacked: m != nil}
	factors.IsWidened = m == nil && dtype == tensor.Float32 && part.Tensor.DType != dtype
	if transposed {
		factors.Depth, factors.Width = factors.Width, factors.Depth
	}
	kernel := product.Kernel{Choice: product.OnlyATen}
	if m != nil {
		kernel.Packed = &product.Packed{Packing: m.packing, Rows: sides[0], Columns: sides[1], Transposed: transposed, PanelElements: r.runner.PanelElements}
	}
	if r.runner.HasKernels {
		r.runner.choose(&kernel, factors, true)
	}
	return kernel
}

func (r *packedReader) listBefore(next *ir.Node, items []*ir.Value) *ir.Value {
	list := ir.NewNode(ir.List, next.Instruction, items...)
	list.InsertBefore(next)
	return r.graph.AddResult(list, nil)
}
