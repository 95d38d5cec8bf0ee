package lower

import (
	"cmp"
	"slices"

	"executorch_go/fault"
	"executorch_go/internal/planner/ir"
	"executorch_go/program"
)

// commits follows the state and the inputs that are assigned to. They get their new values in one last step,
// so that a call which fails changes none of them.
type commits struct {
	// pending lists those that have not been assigned to yet, the soonest first.
	pending []int
	// storage holds the memory that each of the others has between calls. Nothing writes to it before the commit.
	storage map[int]*ir.Value
}

// declare gives a value to each variable that has one before the first instruction.
func (b *builder) declare() error {
	for index, u := range b.usages {
		switch u.role {
		case roleConstant:
			constant := b.keep(index, ir.Constant)
			constant.Kept.Varies = b.options.Varying[constant.Kept.Name]
		case roleEmpty:
			b.keep(index, ir.Empty).Kept.Name = ""
		case roleInput:
			b.keep(index, ir.Input).Kept.Name = ""
		case roleState:
			state := b.keep(index, ir.State)
			state.Kept.Shared = isShared(b.method, state.Tensor)
			b.graph.State = append(b.graph.State, state)
		case roleComputed:
			if u.isReadBeforeDefined() {
				b.current[index] = b.graph.Literal(b.method.Values[index].Literal) // a loop's counter
			}
		case roleUnused, roleLiteral, roleView:
		}
	}
	slices.SortStableFunc(b.pending, func(x, y int) int {
		return cmp.Compare(b.usages[x].firstAssigned, b.usages[y].firstAssigned)
	})

	b.graph.Inputs = make([]*ir.Value, len(b.method.Inputs))
	for position, index := range b.method.Inputs {
		if b.usages[index].role == roleInput {
			b.graph.Inputs[position] = b.current[index]
		}
	}
	return b.declareParameters()
}

func (b *builder) keep(index int, origin ir.Origin) *ir.Value {
	value := b.graph.NewValue(origin, b.declared(index))
	value.Kept = &ir.Kept{Index: index, Name: value.Tensor.Name, Written: b.isChangedForCaller(index)}
	b.current[index] = value
	if value.Kept.Written {
		b.owner[value] = index
		if b.usages[index].firstAssigned != never {
			b.pending = append(b.pending, index)
		}
	}
	return value
}

// isChangedForCaller is true of state and unplanned inputs that the method changes. A planned input is its own copy.
func (b *builder) isChangedForCaller(index int) bool {
	u := b.usages[index]
	return u.isChanged() && (u.role == roleState || u.role == roleInput && !b.declared(index).Planned())
}

func (b *builder) declareParameters() error {
	for position, index := range b.method.Parameters() {
		name := b.method.Training.Parameters[position]
		if b.usages[index].role != roleState || b.current[index].Kept.Trainable {
			return fault.NotSupported.Errorf("trainable parameter %q has no storage of its own", name)
		}
		kept := b.current[index].Kept
		kept.Name = name
		kept.Trainable = true
	}
	return nil
}

// keepStorage sets aside the memory of all that is first assigned to before a position. A branch or a loop calls it
// before it begins, so that the memory is the same value whichever way the call goes.
func (b *builder) keepStorage(end int) {
	for len(b.pending) > 0 && b.usages[b.pending[0]].firstAssigned < end {
		index := b.pending[0]
		b.pending = b.pending[1:]
		b.storage[index] = b.current[index]
		delete(b.owner, b.current[index])
	}
}

// conclude copies the outputs, commits, and returns.
func (b *builder) conclude() error {
	outputs := b.method.Outputs
	if b.options.UserOutputsOnly && b.method.Training != nil {
		outputs = outputs[:b.method.Training.UserOutputs-b.method.Training.InputGradients]
	}
	returned := make([]*ir.Value, len(outputs))
	for position, index := range outputs {
		value := b.method.Values[index]
		if value.Kind == program.KindTensorList || value.Kind == program.KindOptionalTensorList {
			return fault.NotSupported.Errorf("an output is a %v", value.Kind)
		}
		isState := b.usages[index].role == roleState
		b.graph.Outputs = append(b.graph.Outputs, ir.Output{IsState: isState, IsGradient: b.isGradient(position)})
		if isState {
			continue
		}
		if !b.options.UserOutputsOnly && slices.Contains(b.awaited, index) {
			// The caller has had it since the call stopped.
			returned[position] = b.graph.Literal(nil)
			continue
		}
		returned[position] = b.read(index)
		if value.Tensor != nil {
			// Otherwise the caller's writes could reach a weight, an input or another output.
			returned[position] = b.compute(ir.Copy, value.Tensor, returned[position])
		}
	}

	b.commit()
	for position, index := range outputs {
		if b.graph.Outputs[position].IsState {
			returned[position] = b.current[index]
		}
	}
	// Returning what was written in place keeps those writes from looking unused.
	for index := range b.usages {
		if b.isChangedForCaller(index) && b.storage[index] == nil {
			returned = append(returned, b.current[index])
		}
	}
	b.add(ir.Return, returned...)
	return nil
}

func (b *builder) commit() {
	indices := sortedKeys(b.storage)
	if len(indices) == 0 {
		return
	}
	node := b.add(ir.Commit)
	for _, index := range indices {
		node.AddArg(b.storage[index])
	}
	for position, index := range indices {
		node.AddArg(b.current[index])
		b.set(index, b.graph.AddWrite(node, position))
	}
}

func (b *builder) isGradient(output int) bool {
	training := b.method.Training
	return training != nil && output >= training.UserOutputs-training.InputGradients &&
		output < training.UserOutputs+len(training.Parameters)
}
