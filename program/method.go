package program

import (
	"errors"
	"fmt"
	"slices"

	flatbuffers "github.com/google/flatbuffers/go"

	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/schema/pte"
)

func decodeMethod(table *pte.Method) (*Method, error) {
	if table.ValuesLength() > MaxValues {
		return nil, fmt.Errorf("its %d values are past the limit of %d", table.ValuesLength(), MaxValues)
	}
	m := &Method{
		Name:      string(table.Name()),
		Inputs:    schema.Ints(table.InputsLength(), table.Inputs),
		Outputs:   schema.Ints(table.OutputsLength(), table.Outputs),
		Operators: schema.Collect(table.OperatorsLength(), func(i int) string { return operatorName(table, i) }),
		Backends: schema.Collect(table.DelegatesLength(), func(i int) string {
			var delegate pte.Delegate
			table.Delegates(&delegate, i)
			return string(delegate.Backend())
		}),
	}
	if err := checkNames(slices.Concat(m.Operators, m.Backends, []string{m.Name})...); err != nil {
		return nil, err
	}
	if trees := table.Pytrees(nil); trees != nil {
		m.InputTree = string(trees.Inputs())
		m.OutputTree = string(trees.Outputs())
	}
	arenas := schema.Collect(table.ArenaSizesLength(), table.ArenaSizes)
	m.arenaSizes = arenas
	for _, size := range arenas[min(1, len(arenas)):] {
		if size < 0 || size > MaxDynamicMemory-m.ArenaBytes {
			return nil, pastMemoryLimit(size, MaxDynamicMemory)
		}
		m.ArenaBytes += size
	}
	if err := m.decodeValues(table, arenas); err != nil {
		return nil, err
	}
	isDynamic := func(value Value) bool { return value.Tensor != nil && value.Tensor.Dynamic }
	// ExecuTorch's runtime, which does allocate the arenas, runs a method with delegates.
	if m.ArenaBytes > MaxMemory && (len(m.Backends) > 0 || !slices.ContainsFunc(m.Values, isDynamic)) {
		return nil, pastMemoryLimit(m.ArenaBytes, MaxMemory)
	}
	if err := errors.Join(m.checkIndices("input", m.Inputs), m.checkIndices("output", m.Outputs)); err != nil {
		return nil, err
	}
	if len(slices.Compact(slices.Sorted(slices.Values(m.Inputs)))) != len(m.Inputs) {
		return nil, errors.New("two of its inputs are the same value")
	}
	if err := m.decodeInstructions(table); err != nil {
		return nil, err
	}
	if err := m.refuseDynamicInts(); err != nil {
		return nil, err
	}
	return m, m.checkLists()
}

func pastMemoryLimit(arena, limit int64) error {
	return fmt.Errorf("an arena of %d bytes puts it past the limit of %d bytes of memory", arena, limit)
}

func checkNames(names ...string) error {
	for _, name := range names {
		if len(name) > MaxName {
			return fmt.Errorf("the name %.40q... is past the limit of %d bytes", name, MaxName)
		}
	}
	return nil
}

func operatorName(table *pte.Method, index int) string {
	var operator pte.Operator
	table.Operators(&operator, index)
	if len(operator.Overload()) == 0 {
		return string(operator.Name())
	}
	return string(operator.Name()) + "." + string(operator.Overload())
}

func (m *Method) checkIndices(role string, indices []int) error {
	for position, index := range indices {
		if index < 0 || index >= len(m.Values) {
			return fmt.Errorf("%s %d names value %d of %d", role, position, index, len(m.Values))
		}
	}
	return nil
}

// decodeInstructions joins the chains, which run one after another.
func (m *Method) decodeInstructions(table *pte.Method) error {
	if table.ChainsLength() == 0 {
		return errors.New("it has no chain of instructions")
	}
	var chain pte.Chain
	var item pte.Instruction
	for c := range table.ChainsLength() {
		table.Chains(&chain, c)
		first, count := len(m.Instructions), chain.InstructionsLength()
		if first+count > MaxInstructions {
			return fmt.Errorf("its %d instructions are past the limit of %d", first+count, MaxInstructions)
		}
		for i := range count {
			chain.Instructions(&item, i)
			instruction, err := m.decodeInstruction(&item)
			if err == nil {
				err = m.checkIndices("argument", instruction.Args)
			}
			if err != nil {
				return fmt.Errorf("instruction %d: %w", first+i, err)
			}
			if instruction.Call == CallJumpFalse {
				instruction.Target = first + min(instruction.Target, count)
			}
			m.Instructions = append(m.Instructions, instruction)
		}
	}
	return nil
}

func (m *Method) decodeInstruction(item *pte.Instruction) (instruction Instruction, err error) {
	var table flatbuffers.Table
	item.Call(&table)
	switch instruction.Call = Call(item.CallType()); instruction.Call {
	case CallKernel:
		call := schema.Member[pte.KernelCall](table)
		instruction.Args = schema.Ints(call.ArgsLength(), call.Args)
		instruction.Operator, err = pick("operator", m.Operators, call.Operator())
	case CallDelegate:
		call := schema.Member[pte.DelegateCall](table)
		instruction.Args = schema.Ints(call.ArgsLength(), call.Args)
		instruction.Delegate = int(call.Delegate())
		instruction.Operator, err = pick("delegate", m.Backends, call.Delegate())
		err = errors.Join(err, m.checkScratch(call))
	case CallMove:
		call := schema.Member[pte.MoveCall](table)
		instruction.Args = []int{int(call.From()), int(call.To())}
	case CallJumpFalse:
		call := schema.Member[pte.JumpFalseCall](table)
		instruction.Args, instruction.Target = []int{int(call.Condition())}, int(call.Target())
		if instruction.Target < 0 {
			err = fmt.Errorf("it jumps to %d", instruction.Target)
		}
	case CallFree:
		instruction.Args = []int{int(schema.Member[pte.FreeCall](table).Value())}
	}
	return instruction, err
}

func pick(what string, names []string, index int32) (string, error) {
	if index < 0 || int(index) >= len(names) {
		return "", fmt.Errorf("it names %s %d of %d", what, index, len(names))
	}
	return names[index], nil
}
