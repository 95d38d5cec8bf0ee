package plan

import (
	"errors"
	"fmt"
	"slices"

	"executorch_go/fault"
	"executorch_go/program"
)

// maxMentions bounds the arguments of a method with its lists written out, since many calls may share a long list.
const maxMentions = 16 * program.MaxInstructions

type callKind int

const (
	callOperator callKind = iota
	// callBind is copy_ or a move: it defines its destination and never writes through it.
	callBind
	callAppend
	callJump
	callNothing
)

// call is an instruction with its arguments and results told apart. All numbers index the method's values.
type call struct {
	kind           callKind
	operator, base string
	args, results  []int
	writes         []int
	spread         bool
	target         int
}

func readCalls(method *program.Method, writes map[string][]int) ([]call, error) {
	calls := make([]call, len(method.Instructions))
	// An in-place operator may name its result anew. It is still the tensor that was written.
	renamed, mentions := map[int]int{}, 0
	for position, instruction := range method.Instructions {
		for _, index := range instruction.Args {
			scales, _ := method.Values[index].Literal.([]float64)
			mentions += 1 + len(method.Values[index].Items) + len(scales)
		}
		if mentions > maxMentions {
			return nil, fmt.Errorf("its instructions have more arguments than the limit of %d", maxMentions)
		}
		instruction.Args = slices.Clone(instruction.Args)
		for i, index := range instruction.Args {
			if written, found := renamed[index]; found {
				instruction.Args[i] = written
			}
		}
		c, err := readCall(method, instruction, writes)
		if err != nil {
			return nil, atInstruction(position, instruction.Operator, err)
		}
		if c.kind == callOperator && writesFirstArgument(c.base) && len(c.results) == 1 {
			renamed[c.results[0]] = c.args[0]
		}
		calls[position] = c
	}
	return calls, nil
}

func readCall(method *program.Method, instruction program.Instruction, writes map[string][]int) (call, error) {
	args := instruction.Args
	c := call{operator: instruction.Operator, base: baseName(instruction.Operator)}
	isTensor := func(position int) bool { return method.Values[args[position]].Tensor != nil }
	switch {
	case instruction.Call == program.CallDelegate:
		return c, fault.NotSupported.Errorf("a delegate runs only on its backend")
	case instruction.Call == program.CallFree:
		c.kind = callNothing
	case instruction.Call == program.CallJumpFalse:
		c.kind, c.args, c.target = callJump, args, instruction.Target
	case instruction.Call == program.CallMove:
		if isTensor(0) != isTensor(1) || method.Values[args[1]].Items != nil {
			return c, errors.New("it moves between values of different kinds")
		}
		c.kind, c.args, c.results = callBind, args[:1], args[1:]
	case c.base == opCopyInPlace:
		if len(args) != 4 || !isTensor(0) || !isTensor(1) {
			return c, errors.New("it needs two tensors, a flag and a result")
		}
		if c.kind = callNothing; args[0] != args[1] {
			c.kind, c.args, c.results = callBind, args[1:2], args[:1]
		}
	case c.base == opCopyIndex:
		if len(args) != 3 || !isTensor(0) || !isTensor(1) || len(method.Values[args[0]].Tensor.Sizes) == 0 {
			return c, errors.New("it needs a stack, a row and a number")
		}
		c.kind, c.args, c.results = callAppend, args[1:], args[:1]
	case len(args) == 0:
		return c, errors.New("it has no return slot")
	default:
		return c, c.splitKernelArguments(method, args, writes)
	}
	return c, nil
}

// splitKernelArguments needs no schema: the return slot names the results, and the out arguments repeat them.
func (c *call) splitKernelArguments(method *program.Method, args []int, writes map[string][]int) error {
	returned := args[len(args)-1]
	c.args = args[:len(args)-1]
	var given bool
	if c.writes, given = writes[c.operator]; !given {
		if c.writes = hiddenWrites[c.operator]; writesFirstArgument(c.base) {
			c.writes = []int{0}
		}
	}

	switch value := method.Values[returned]; value.Kind {
	case program.KindNull:
	case program.KindTensorList, program.KindOptionalTensorList:
		c.results, c.spread = value.Items, true
	case program.KindTensor, program.KindInt, program.KindBool, program.KindDouble:
		c.results = []int{returned}
	default:
		return fmt.Errorf("it returns %v", value.Kind)
	}
	if slices.Contains(c.results, program.NoValue) {
		return errors.New("one of its results has no value")
	}
	if c.spread || method.Values[returned].Tensor != nil {
		c.dropOutArguments(method)
	}
	for _, position := range c.writes {
		if position < 0 || position >= len(c.args) || method.Values[c.args[position]].Tensor == nil && method.Values[c.args[position]].Kind != program.KindNull {
			return fmt.Errorf("argument %d, which it writes, is not a tensor", position)
		}
		if c.args[position] == returned {
			c.results = nil
		}
	}
	return nil
}

func (c *call) dropOutArguments(method *program.Method) {
	count := len(c.results)
	if last := len(c.args) - 1; c.spread && last >= 0 && method.Values[c.args[last]].Kind == program.KindTensorList &&
		slices.Equal(method.Values[c.args[last]].Items, c.results) {
		c.args = c.args[:last]
		return
	}
	first := len(c.args) - count
	if first < 0 || slices.Contains(c.writes, first) {
		return
	}
	for i, result := range c.results {
		// A result that was not asked for is a placeholder, and a new one at each mention.
		if out := c.args[first+i]; out != result && (!isPlaceholder(method, out) || !isPlaceholder(method, result)) {
			return
		}
	}
	c.args = c.args[:first]
}

func isPlaceholder(method *program.Method, index int) bool {
	t := method.Values[index].Tensor
	return t != nil && !t.Planned() && t.Count() == 0
}

// eachRead visits the values that a call reads, looking inside lists.
func (c *call) eachRead(method *program.Method, visit func(index int)) {
	for _, index := range c.args {
		visit(index)
		for _, item := range method.Values[index].Items {
			if item != program.NoValue {
				visit(item)
			}
		}
	}
}
