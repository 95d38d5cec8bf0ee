package plan

import (
	"slices"

	"executorch_go/program"
)

// readOperands returns the slots of an operator's arguments, in the form that its kernel needs.
func (t *translator) readOperands(c *call, limit int64) []int {
	if isATen(c.base) {
		slots := t.readAll(c.args, limit)
		t.prepareOperand(c, slots)
		return slots
	}
	// ExecuTorch's tensors are always dense, so other people's kernels may read them through a pointer.
	slots := make([]int, len(c.args))
	for position, index := range c.args {
		if slices.Contains(c.writes, position) {
			slots[position] = t.denseTarget(index)
		} else {
			slots[position] = t.readDense(index, limit)
		}
	}
	return slots
}

// readDense is read for a value whose tensors must be dense in their declared order.
func (t *translator) readDense(index int, limit int64) int {
	if index == program.NoValue {
		return t.literal(nil)
	}
	switch value := t.method.Values[index]; value.Kind {
	case program.KindTensor:
		return t.unary(Dense, t.position, t.read(index, 0), t.like(index))
	case program.KindTensorList, program.KindOptionalTensorList:
		items := make([]int, len(value.Items))
		for position, item := range value.Items {
			items[position] = t.readDense(item, 0)
		}
		list := t.newSlot(Slot{})
		t.emit(Step{Kind: List, Args: items, Results: []int{list}, Instruction: t.position})
		return list
	default:
		return t.read(index, limit)
	}
}

// denseTarget makes a written argument dense in its own slot. A runner gives written state and inputs dense.
func (t *translator) denseTarget(index int) int {
	if t.madeByKernel(index) {
		return t.unary(Dense, t.position, index, index)
	}
	return t.read(index, 0)
}

// prepareOperand protects the kernels that depend on more than their first tensor's values.
func (t *translator) prepareOperand(c *call, slots []int) {
	first := slices.IndexFunc(c.args, func(index int) bool { return t.Slots[index].Tensor != nil })
	if first < 0 {
		return
	}
	switch operand := slots[first]; {
	case storageReaders[c.base]:
		slots[first] = t.unary(Copy, t.position, operand, t.like(operand))
	case strideKeepers[c.base] && !t.madeByKernel(c.args[first]):
		slots[first] = t.unary(Dense, t.position, operand, t.like(operand))
	case promoters[c.base] && len(c.results) == 1:
		isFloat := func(index int) bool {
			declared := t.Slots[index].Tensor
			return declared != nil && !declared.DType.IsIntegral()
		}
		if isFloat(c.results[0]) && !slices.ContainsFunc(c.args, isFloat) {
			converted := *t.Slots[operand].Tensor
			converted.DType = t.Slots[c.results[0]].Tensor.DType
			slots[first] = t.unary(Convert, t.position, operand, t.newSlot(Slot{Tensor: &converted}))
		}
	}
}
