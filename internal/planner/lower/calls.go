package lower

import (
	"errors"
	"fmt"
	"slices"

	"executorch_go/fault"
	"executorch_go/internal/planner/ops"
	"executorch_go/program"
)

// maxMentions bounds the arguments of a method with its lists written out, since many calls may share a long list.
const maxMentions = 16 * program.MaxInstructions

type callKind int

const (
	callOperator callKind = iota
	// callAssign is copy_ or a move: it gives its destination a new value, and never writes through it.
	callAssign
	callAppend
	callJump
	callNothing
)

// call is an instruction with its arguments and results told apart. Those are indices into the method's values.
type call struct {
	kind     callKind
	operator string
	op       *ops.Op
	args     []int
	results  []int
	// writes are the positions in args of the tensors that are changed in place.
	writes []int
	// spread means that the operator returns a sequence, even of one.
	spread bool
	// target is where a jump goes.
	target int
}

// callReader reads a method's instructions in order.
type callReader struct {
	method *program.Method
	// schemaWrites comes from Options.Writes.
	schemaWrites map[string][]int
	ops          map[string]*ops.Op
	// renamed takes the result of an in-place operator to the tensor that was written, which it still is.
	renamed  map[int]int
	mentions int
	// Only with takesDelegates does isSet hold the results so far.
	takesDelegates bool
	isSet          map[int]bool
}

func newCallReader(method *program.Method, schemaWrites map[string][]int) *callReader {
	return &callReader{
		method: method, schemaWrites: schemaWrites,
		ops: map[string]*ops.Op{}, renamed: map[int]int{}, isSet: map[int]bool{},
	}
}

func (r *callReader) readAll() ([]call, error) {
	calls := make([]call, len(r.method.Instructions))
	for position, instruction := range r.method.Instructions {
		if err := r.countMentions(instruction); err != nil {
			return nil, err
		}
		c, err := r.read(instruction)
		if err != nil {
			return nil, atInstruction(position, instruction.Operator, err)
		}
		if c.returnsWrittenArgument() {
			r.renamed[c.results[0]] = c.args[0]
		}
		if r.takesDelegates {
			for _, index := range c.results {
				r.isSet[index] = true
			}
		}
		calls[position] = c
	}
	return calls, nil
}

func (c *call) returnsWrittenArgument() bool {
	return c.kind == callOperator && c.op.InPlace && len(c.results) == 1 && slices.Contains(c.writes, 0)
}

func (r *callReader) countMentions(instruction program.Instruction) error {
	for _, index := range instruction.Args {
		value := r.method.Values[index]
		floats, _ := value.Literal.([]float64)
		r.mentions += 1 + len(value.Items) + len(floats)
	}
	if r.mentions > maxMentions {
		return fmt.Errorf("its instructions have more arguments than the limit of %d", maxMentions)
	}
	return nil
}

func (r *callReader) lookup(operator string) *ops.Op {
	if r.ops[operator] == nil {
		op := ops.Lookup(operator)
		// An entry's own writes stand, since some kernels write more than their schemas say.
		schema, given := r.schemaWrites[operator]
		if given && (op.InPlace || op.Writes == nil) {
			op.Writes = schema
		}
		r.ops[operator] = &op
	}
	return r.ops[operator]
}

func (r *callReader) isTensor(index int) bool { return r.method.Values[index].Tensor != nil }

func (r *callReader) read(instruction program.Instruction) (call, error) {
	args := slices.Clone(instruction.Args)
	for position, index := range args {
		if written, isRenamed := r.renamed[index]; isRenamed {
			args[position] = written
		}
	}
	switch instruction.Call {
	case program.CallDelegate:
		if r.takesDelegates {
			return r.readDelegate(args), nil
		}
		return call{}, fault.NotSupported.Errorf("a delegate runs only on its backend")
	case program.CallFree:
		return call{kind: callNothing}, nil
	case program.CallJumpFalse:
		return call{kind: callJump, args: args, target: instruction.Target}, nil
	case program.CallMove:
		return r.readMove(args[0], args[1])
	}
	switch op := r.lookup(instruction.Operator); op.Form {
	case ops.Assign:
		return r.readCopy(args)
	case ops.AppendRow:
		return r.readAppend(args)
	default:
		return r.readOperator(instruction.Operator, op, args)
	}
}

func (r *callReader) readMove(source, destination int) (call, error) {
	if r.isTensor(source) != r.isTensor(destination) || r.method.Values[destination].Items != nil {
		return call{}, errors.New("it moves between values of different kinds")
	}
	return call{kind: callAssign, args: []int{source}, results: []int{destination}}, nil
}

func (r *callReader) readCopy(args []int) (call, error) {
	if len(args) != 4 || !r.isTensor(args[0]) || !r.isTensor(args[1]) {
		return call{}, errors.New("it needs two tensors, a flag and a result")
	}
	destination, source := args[0], args[1]
	if destination == source {
		return call{kind: callNothing}, nil
	}
	return call{kind: callAssign, args: []int{source}, results: []int{destination}}, nil
}

func (r *callReader) readAppend(args []int) (call, error) {
	if len(args) != 3 || !r.isTensor(args[0]) || !r.isTensor(args[1]) || len(r.method.Values[args[0]].Tensor.Sizes) == 0 {
		return call{}, errors.New("it needs a stack, a row and a number")
	}
	return call{kind: callAppend, args: args[1:], results: args[:1]}, nil
}

// readOperator needs no schema: the last argument names the results, and the out arguments repeat them.
func (r *callReader) readOperator(operator string, op *ops.Op, args []int) (call, error) {
	if len(args) == 0 {
		return call{}, errors.New("it has no return slot")
	}
	returned := args[len(args)-1]
	c := call{kind: callOperator, operator: operator, op: op, args: args[:len(args)-1]}
	switch value := r.method.Values[returned]; value.Kind {
	case program.KindNull:
	case program.KindTensorList, program.KindOptionalTensorList:
		c.results = value.Items
		c.spread = true
	case program.KindTensor, program.KindInt, program.KindBool, program.KindDouble:
		c.results = []int{returned}
	default:
		return call{}, fmt.Errorf("it returns %v", value.Kind)
	}
	if slices.Contains(c.results, program.NoValue) {
		return call{}, errors.New("one of its results has no value")
	}
	if c.spread || r.isTensor(returned) {
		c.args = c.args[:len(c.args)-r.countOutArguments(&c)]
	}

	for _, position := range op.Writes {
		inRange := position >= 0 && position < len(c.args)
		if inRange && r.method.Values[c.args[position]].Kind == program.KindNull {
			continue
		}
		if !inRange || !r.isTensor(c.args[position]) {
			return call{}, fmt.Errorf("argument %d, which it writes, is not a tensor", position)
		}
		c.writes = append(c.writes, position)
		if c.args[position] == returned {
			c.results = nil
		}
	}
	return c, nil
}

func (r *callReader) countOutArguments(c *call) int {
	if c.spread && len(c.args) > 0 {
		last := r.method.Values[c.args[len(c.args)-1]]
		if last.Kind == program.KindTensorList && slices.Equal(last.Items, c.results) {
			return 1
		}
	}
	first := len(c.args) - len(c.results)
	if first < 0 || slices.Contains(c.op.Writes, first) {
		return 0
	}
	// A result that was not asked for is a placeholder, and a new one at each mention.
	repeats := func(out, result int) bool { return out == result || r.isPlaceholder(out) && r.isPlaceholder(result) }
	if !slices.EqualFunc(c.args[first:], c.results, repeats) {
		return 0
	}
	return len(c.results)
}

func (r *callReader) isPlaceholder(index int) bool {
	t := r.method.Values[index].Tensor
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
