package plan

import (
	"errors"
	"slices"

	"executorch_go/fault"
	"executorch_go/program"
)

// largeOperand is the size in elements from which a product's weight no longer sits in a fast cache.
const largeOperand = 1 << 17

// translator turns calls into steps in which copying operators are aliases.
type translator struct {
	*graph
	values   []usage
	position int
	// newest is the highest value that any instruction has mentioned so far.
	newest int
	// fresh slots hold, or view, only what a kernel made in this call.
	fresh map[int]bool
	// detached views have a copy of their own and no longer follow their base.
	detached map[int]bool
	viewsOf  map[int][]int
	// homes holds the permanent storage of state and inputs that copy_ binds to something else.
	homes   map[int]int
	commits []int
	// long remembers the slots of literal strings and lists, which are costly to look up by content.
	long map[int]int
}

func translate(g *graph, calls []call, values []usage, options Options) error {
	t := translator{
		graph: g, values: values, position: never,
		fresh: map[int]bool{}, detached: map[int]bool{}, viewsOf: map[int][]int{}, homes: map[int]int{}, long: map[int]int{},
	}
	if err := t.declare(); err != nil {
		return err
	}
	for t.position = 0; t.position < len(calls); t.position++ {
		c := &calls[t.position]
		c.eachRead(g.method, func(index int) { t.newest = max(t.newest, index) })
		if err := t.call(c); err != nil {
			return atInstruction(t.position, c.operator, err)
		}
	}
	return t.conclude(options)
}

func (t *translator) declare() error {
	for index, value := range t.method.Values {
		slot := Slot{Tensor: value.Tensor, Value: index}
		switch u := t.values[index]; {
		case u.role == roleConstant:
			slot.Kind, slot.Weight = Constant, value.Tensor.Name
		case u.role == roleState:
			slot.Kind, slot.Weight, slot.Shared = State, value.Tensor.Name, isShared(t.method, value.Tensor)
			slot.Written = u.lastWritten != never || u.firstBound != never
		case u.role == roleEmpty:
			slot.Kind = Empty
		case u.role == roleView:
			t.viewsOf[u.base] = append(t.viewsOf[u.base], index)
		case u.role == roleComputed && value.Tensor == nil && u.firstRead != never && u.firstRead <= u.firstDefined:
			slot.Kind, slot.Literal = Literal, value.Literal // a loop counter
		}
		t.Slots[index] = slot
	}
	if training := t.method.Training; training != nil {
		for i, name := range training.Parameters {
			slot := &t.Slots[t.method.Parameter(i)]
			if slot.Kind != State || slot.Trainable {
				return fault.NotSupported.Errorf("trainable parameter %q has no storage of its own", name)
			}
			slot.Weight, slot.Trainable = name, true
		}
	}
	for index, u := range t.values {
		if !t.writtenDirectly(index) {
			continue
		}
		if u.lastWritten != never {
			t.pinned = append(t.pinned, index)
		}
		if u.firstBound != never {
			t.homes[index] = t.unary(Move, never, index, t.like(index))
			t.commits = append(t.commits, index)
		}
	}
	for _, index := range t.method.Inputs {
		input, u := Input{Slot: NoSlot}, t.values[index]
		if u.role == roleInput {
			input = Input{Slot: index, Written: t.writtenDirectly(index) && (u.lastWritten != never || u.firstBound != never)}
		}
		t.Inputs = append(t.Inputs, input)
	}
	return nil
}

// writtenDirectly is true of state and unplanned inputs. A planned input is the method's own copy.
func (t *translator) writtenDirectly(index int) bool {
	role := t.values[index].role
	return role == roleState || role == roleInput && !t.method.Values[index].Tensor.Planned()
}

func (t *translator) conclude(options Options) error {
	outputs := t.method.Outputs
	if options.UserOutputsOnly && t.method.Training != nil {
		outputs = outputs[:t.method.Training.UserOutputs]
	}
	for _, index := range outputs {
		if kind := t.method.Values[index].Kind; kind == program.KindTensorList || kind == program.KindOptionalTensorList {
			return fault.NotSupported.Errorf("an output is a %v", kind)
		}
		output := Output{Slot: t.read(index, 0), Live: t.values[index].role == roleState}
		if home, moved := t.homes[index]; moved && output.Live {
			output.Slot = home
		}
		t.Outputs = append(t.Outputs, output)
	}
	if len(t.commits) > 0 {
		homes := make([]int, len(t.commits))
		for i, index := range t.commits {
			homes[i] = t.homes[index]
		}
		t.emit(Step{Kind: Commit, Args: append(homes, t.commits...), Instruction: t.position})
	}
	return nil
}

// read returns a slot with a value's current contents. Views and computed lists are made anew at each use.
func (t *translator) read(index int, limit int64) int {
	if index == program.NoValue {
		return t.literal(nil)
	}
	value, u := t.method.Values[index], t.values[index]
	switch {
	case u.role == roleView && !t.detached[index]:
		view := t.like(index)
		t.emit(Step{Kind: Reshape, Args: []int{u.base, t.literal(value.Tensor.Sizes)}, Results: []int{view}, Instruction: t.position})
		return view
	case u.role != roleLiteral:
		return index
	case value.Kind < program.KindString:
		return t.literal(value.Literal)
	}
	if slot, known := t.long[index]; known {
		return slot
	}
	if numbers, literal := t.literalInts(value); literal {
		value.Literal = numbers
	}
	if value.Literal != nil {
		t.long[index] = t.literal(value.Literal)
		return t.long[index]
	}
	list := Step{Kind: List, Args: t.readAll(value.Items, 0), Results: []int{t.newSlot(Slot{})}, Instruction: t.position}
	if value.Kind == program.KindIntList {
		list.Limit = limit
	}
	t.emit(list)
	return list.Results[0]
}

func (t *translator) readAll(indices []int, limit int64) []int {
	slots := make([]int, len(indices))
	for i, index := range indices {
		slots[i] = t.read(index, limit)
	}
	return slots
}

func (t *translator) literalInts(list program.Value) ([]int64, bool) {
	if list.Kind != program.KindIntList {
		return nil, false
	}
	numbers := make([]int64, len(list.Items))
	for i, index := range list.Items {
		if t.values[index].role != roleLiteral {
			return nil, false
		}
		numbers[i], _ = t.method.Values[index].Literal.(int64)
	}
	return numbers, true
}

func (t *translator) call(c *call) error {
	switch c.kind {
	case callOperator:
		return t.operator(c)
	case callBind:
		t.bind(c.args[0], c.results[0])
	case callAppend:
		stack, rows := t.newSlot(Slot{}), c.results[0]
		t.emit(Step{
			Kind: AppendRow, Args: append([]int{stack}, t.readAll(c.args, 0)...), Results: []int{stack, rows},
			Limit: max(t.Slots[rows].Tensor.Sizes[0], 1), Instruction: t.position,
		})
		t.fresh[rows] = true
	case callJump:
		t.emit(Step{Kind: Jump, Args: t.readAll(c.args, 0), Target: c.target, Limit: t.passLimit(c.target), Instruction: t.position})
	case callNothing:
	}
	return nil
}

func (t *translator) operator(c *call) error {
	for _, index := range c.results {
		if t.values[index].role != roleComputed {
			return errors.New("its result is an input, a weight or a buffer")
		}
	}
	if isScalarOperator(c.base) {
		t.emit(Step{Kind: Scalar, Operator: c.operator, Args: t.readAll(c.args, 0), Results: slices.Clone(c.results), Instruction: t.position})
		return nil
	}
	limit, err := t.checkSizes(c)
	if err != nil {
		return err
	}
	if identities[c.base] || views[c.base] || c.base == opView || c.operator == opViewCopy {
		return t.alias(c, limit)
	}
	for _, position := range c.writes {
		t.prepareWrite(c.args[position])
	}
	step := Step{
		Kind: Operator, Operator: c.operator, Args: t.readOperands(c, limit), Results: slices.Clone(c.results),
		Spread: c.spread, Writes: c.writes, Instruction: t.position,
	}
	if c.base == opRange {
		step.Limit = limit
	}
	if right, isProduct := rightOperand[c.operator]; isProduct && right < len(c.args) {
		weight := t.method.Values[c.args[right]].Tensor
		step.Large = weight != nil && weight.Count() >= largeOperand
	}
	if writesFirstArgument(c.base) && len(c.results) == 1 {
		// Later instructions read the written tensor itself. The new name serves lists and outputs.
		step.Results = nil
		t.emit(step)
		t.borrow(c.args[0], Step{Kind: Move, Args: step.Args[:1:1], Results: slices.Clone(c.results)})
		return nil
	}
	t.emit(step)
	for _, index := range c.results {
		t.fresh[index] = true
	}
	return nil
}
