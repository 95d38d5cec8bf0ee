package lower

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
	"executorch_go/program"
)

// readOperands returns an operator's arguments, in the form that its kernel needs.
func (b *builder) readOperands(c *call, limit int64) []*ir.Value {
	if !c.op.Foreign {
		values := b.readAll(c.args, limit)
		b.meetNeed(c, values)
		return values
	}
	// ExecuTorch's tensors are always dense, so other people's kernels may read them through a pointer.
	values := make([]*ir.Value, len(c.args))
	for position, index := range c.args {
		if slices.Contains(c.writes, position) {
			values[position] = b.read(index)
		} else {
			values[position] = b.readDense(index)
		}
	}
	return values
}

// readDense is read for a value whose tensors must be dense in their declared order.
func (b *builder) readDense(index int) *ir.Value {
	if index == program.NoValue {
		return b.read(index)
	}
	switch value := b.method.Values[index]; value.Kind {
	case program.KindTensor:
		return b.compute(ir.Dense, value.Tensor, b.read(index))
	case program.KindTensorList, program.KindOptionalTensorList:
		items := make([]*ir.Value, len(value.Items))
		for position, item := range value.Items {
			items[position] = b.readDense(item)
		}
		return b.compute(ir.List, nil, items...)
	default:
		return b.read(index)
	}
}

// meetNeed protects the kernels that depend on more than their first tensor's values.
func (b *builder) meetNeed(c *call, values []*ir.Value) {
	first := slices.IndexFunc(c.args, func(index int) bool { return b.declared(index) != nil })
	if first < 0 || slices.Contains(c.writes, first) {
		return
	}
	operand, declared := values[first], b.declared(c.args[first])
	switch c.op.First {
	case ops.OwnStorage:
		values[first] = b.compute(ir.Copy, declared, operand)
	case ops.NoOverlap:
		if operand.Maker(ir.Operator) == nil {
			values[first] = b.compute(ir.Dense, declared, operand)
		}
	case ops.Floating:
		if len(c.results) == 1 && b.isFloating(c.results[0]) && !slices.ContainsFunc(c.args, b.isFloating) {
			converted := *declared
			converted.DType = b.declared(c.results[0]).DType
			values[first] = b.compute(ir.Convert, &converted, operand)
		}
	case ops.AnyStrides:
	}
}

func (b *builder) isFloating(index int) bool {
	declared := b.declared(index)
	return declared != nil && !declared.DType.IsIntegral()
}
