package passes

import (
	"slices"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/kernels/product"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/loader"
	"executorch_go/program"
	"executorch_go/tensor"
)

// readPacked lets products and lookups read a quantized matrix as it is stored, whether a data file packs it or
// the graph dequantizes it. Any other reader still gets it expanded.
//
// A kernel's arguments are x or some indices, and then the levels, the scales and the zeros of the matrix. The last
// two have a column for each group, and the zeros may be none.
func readPacked(graph *ir.Graph, runner Runner) {
	r := packedReader{graph: graph, runner: runner, opened: map[*ir.Value]*quantized{}}
	for node := range graph.Walk() {
		isPlain := node.Kind == ir.Operator && len(node.Results) == 1 && len(node.Writes) == 0
		if !isPlain || node.Results[0].Tensor == nil || !numbers.FitsFloat32(node.Results[0].Tensor.DType) {
			continue
		}
		if replacement := r.replace(node); replacement != nil {
			node.Results[0].ReplaceWith(replacement)
		}
	}
}

type packedReader struct {
	graph  *ir.Graph
	runner Runner
	// opened has the levels and the scales of each packed constant.
	opened map[*ir.Value]*quantized
}

// replace returns nil for a node that it leaves alone.
func (r *packedReader) replace(node *ir.Node) *ir.Value {
	result := node.Results[0]
	switch node.Operator {
	case ops.Embedding:
		m := r.matrixIn(node.Arg(0), result)
		if m == nil || m.transposed || node.Arg(0).Rank() != 2 || node.Arg(1).Tensor == nil {
			return nil
		}
		return r.addKernel(node, ops.PackedRowsKernel, node.Arg(1), m, result.Shape())
	case ops.MM, ops.BMM:
		return r.multiplied(node, node.Arg(0), node.Arg(1))
	case ops.AddMM:
		if !match.IsNumber(node.Arg(3), 1) || !match.IsNumber(node.Arg(4), 1) || !hasDTypeOf(node.Arg(0), result) {
			return nil
		}
		return r.withBias(node, r.multiplied(node, node.Arg(1), node.Arg(2)), node.Arg(0))
	case ops.Linear:
		if node.Arg(1).Rank() != 2 {
			return nil
		}
		return r.withBias(node, r.timesRight(node, node.Arg(0), r.matrixIn(node.Arg(1), result).turned()), node.Arg(2))
	case ops.MixedMM:
		return r.timesRight(node, node.Arg(0), mixedFactor(node))
	case ops.MixedLinear:
		return r.timesRight(node, node.Arg(0), mixedFactor(node).turned())
	default:
		return nil
	}
}

func hasDTypeOf(value, other *ir.Value) bool {
	return value.Tensor != nil && value.Tensor.DType == other.Tensor.DType
}

func (r *packedReader) multiplied(node *ir.Node, left, right *ir.Value) *ir.Value {
	result := node.Results[0]
	if left.Rank() < 2 || right.Rank() != left.Rank() || result.Rank() != left.Rank() {
		return nil
	}
	if m := r.matrixIn(right, result); m != nil {
		return r.timesRight(node, left, m)
	}
	m := r.matrixIn(left, result)
	if m == nil || !hasDTypeOf(right, result) {
		return nil
	}
	cursor, shape := r.graph.Before(node), result.Shape()
	slices.Reverse(shape[len(shape)-2:])
	turned := cursor.Transpose(r.addKernel(node, product.Name, cursor.Transpose(right), m.turned(), shape))
	// The result may be written to, which a view must not be.
	return cursor.Add(ir.Copy, "", result.Tensor.DType, result.Shape(), turned)
}

func (r *packedReader) timesRight(node *ir.Node, x *ir.Value, m *quantized) *ir.Value {
	if m == nil || x.Rank() == 0 || x.Rank() != node.Results[0].Rank() || !hasDTypeOf(x, node.Results[0]) {
		return nil
	}
	if m.scalesEachColumn() && x.Tensor.DType == tensor.Float32 {
		return r.withScalesApart(node, x, m)
	}
	return r.addKernel(node, product.Name, x, m, node.Results[0].Shape())
}

func (m *quantized) scalesEachColumn() bool {
	return m.scales.rows == 1 && m.scales.groups > 1 && m.scales.groups == m.columns && !m.zeros.isSet() && m.dtype == tensor.Float32
}

// withScalesApart scales x or the product, since the kernels in Go take no group of one column.
func (r *packedReader) withScalesApart(node *ir.Node, x *ir.Value, m *quantized) *ir.Value {
	cursor, shape := r.graph.Before(node), node.Results[0].Shape()
	scales := cursor.Reshape(m.scales.in(cursor, m.dtype), []ir.Size{{Fixed: m.columns}})
	levels := *m
	levels.scales = spread{number: 1, rows: 1, groups: 1}
	levels.packing.Group = int(m.columns)
	if m.transposed {
		scaled := cursor.Add(ir.Operator, ops.Mul, m.dtype, x.Shape(), x, scales)
		return r.addKernel(node, product.Name, scaled, &levels, shape)
	}
	unscaled := r.addKernel(node, product.Name, x, &levels, shape)
	return r.graph.Before(node).Add(ir.Operator, ops.Mul, m.dtype, shape, unscaled, scales)
}

func (r *packedReader) withBias(node *ir.Node, product, bias *ir.Value) *ir.Value {
	if product == nil || bias.Tensor == nil {
		return product
	}
	return r.graph.Before(node).Add(ir.Operator, ops.Add, product.Tensor.DType, product.Shape(), product, bias, r.graph.Literal(int64(1)))
}

// matrixIn returns nil unless a value is a quantized matrix, in the dtype of the result that is made of it.
func (r *packedReader) matrixIn(value, result *ir.Value) *quantized {
	if !hasDTypeOf(value, result) {
		return nil
	}
	return findQuantized(value, r.open)
}

// open gives a packed constant's levels and scales as constants of their own. It is nil for any other constant.
func (r *packedReader) open(constant *ir.Value) *quantized {
	if known, isKnown := r.opened[constant]; isKnown || constant.Kept.Varies {
		return known
	}
	r.opened[constant] = nil
	if stored := r.runner.Packed(constant); stored != nil {
		part := func(layout tensor.Layout, place loader.Range) *ir.Value {
			value := r.graph.NewValue(ir.Constant, &program.Tensor{Layout: layout, Stored: place})
			value.Kept = &ir.Kept{Index: constant.Kept.Index, Name: constant.Kept.Name}
			return value
		}
		r.opened[constant] = &quantized{
			levels:  part(stored.LevelsLayout(), stored.Levels()),
			scales:  spread{value: part(stored.ScalesLayout(), stored.Scales()), rows: int64(stored.Rows), groups: int64(stored.Groups())},
			packing: product.Packing{Bits: stored.Bits, Group: stored.Group},
			dtype:   stored.DType,
			rows:    int64(stored.Rows),
			columns: int64(stored.Columns),
		}
	}
	return r.opened[constant]
}

func (r *packedReader) addKernel(node *ir.Node, name string, first *ir.Value, m *quantized, shape []ir.Size) *ir.Value {
	cursor := r.graph.Before(node)
	levels, zeros := m.levels, r.graph.Literal(nil)
	if m.packing.Bits == 8 {
		levels = cursor.Reshape(levels, fixed(m.rows, m.columns))
	}
	if m.zeros.isSet() {
		zeros = m.forEachGroup(cursor, m.zeros, m.zeros.dtype())
	}
	result := cursor.Add(ir.Kernel, "", node.Results[0].Tensor.DType, shape, first, levels, m.forEachGroup(cursor, m.scales, m.dtype), zeros)
	result.Node.Kernel = name
	described := &product.Packed{Packing: m.packing, Rows: m.rows, Columns: m.columns, Transposed: m.transposed, PanelElements: r.runner.PanelElements}
	result.Node.Settings = described
	if name == product.Name {
		// choose_products decides, once the dtype is final.
		result.Node.Settings = &product.Kernel{Choice: product.OnlyATen, Packed: described}
	}
	return result
}

// forEachGroup gives a number for each group of each row. Only views make it that large.
func (m *quantized) forEachGroup(cursor ir.Cursor, s spread, dtype tensor.DType) *ir.Value {
	groups := (m.columns + int64(m.packing.Group) - 1) / int64(m.packing.Group)
	return cursor.Expand(s.in(cursor, dtype), fixed(m.rows, groups))
}

// in gives the numbers as a matrix of some dtype.
func (s spread) in(cursor ir.Cursor, dtype tensor.DType) *ir.Value {
	value, shape := s.value, fixed(s.rows, s.groups)
	switch {
	case value == nil:
		value = cursor.Full(dtype, shape, s.number)
	case value.Tensor.DType != dtype:
		value = cursor.Add(ir.Convert, "", dtype, value.Shape(), value)
	}
	return cursor.Reshape(value, shape)
}

func fixed(rows, columns int64) []ir.Size { return []ir.Size{{Fixed: rows}, {Fixed: columns}} }
