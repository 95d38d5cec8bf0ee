package lower

import (
	"errors"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
	"executorch_go/program"
)

// builder goes through the instructions. The file's values are variables, which instructions may set many times,
// and the builder follows which value of the graph each holds.
type builder struct {
	method  *program.Method
	options Options
	calls   []call
	flow    flow
	usages  []usage

	graph *ir.Graph
	// region and position are where new nodes go, and the instruction that they come from.
	region   *ir.Region
	position int
	variables

	// literals remembers the strings and lists among the file's values, which are costly to look up by content.
	literals map[int]*ir.Value
	// stacks gives the variable that holds the whole stack of each callAppend, by the call's position.
	stacks map[int]int
	// awaited has the variables whose gradients a call stops for.
	awaited []int
	aliasing
	commits
}

func newBuilder(method *program.Method, options Options) (*builder, error) {
	calls, err := newCallReader(method, options.Writes).readAll()
	if err != nil {
		return nil, err
	}
	flow, err := readFlow(method.Instructions)
	if err != nil {
		return nil, err
	}
	usages, err := classify(method, calls)
	if err != nil {
		return nil, err
	}
	if err := checkState(method, usages); err != nil {
		return nil, err
	}
	if err := checkViews(method, calls, usages, flow); err != nil {
		return nil, err
	}

	graph := ir.New()
	b := &builder{
		method:    method,
		options:   options,
		calls:     calls,
		flow:      flow,
		usages:    usages,
		graph:     graph,
		region:    graph.Body,
		variables: variables{current: make([]*ir.Value, len(method.Values))},
		literals:  map[int]*ir.Value{},
		stacks:    map[int]int{},
		aliasing:  newAliasing(usages),
		commits:   commits{storage: map[int]*ir.Value{}},
	}
	return b, b.declare()
}

func (b *builder) build() error {
	for position, c := range b.calls {
		if c.kind == callAppend {
			b.stacks[position] = b.newVariable(b.graph.Literal(nil))
		}
	}
	if err := b.instructions(0, len(b.calls)); err != nil {
		return err
	}
	b.position = len(b.calls)
	return b.conclude()
}

// declared is a variable's declaration, which is nil for anything but a tensor of the file's.
func (b *builder) declared(index int) *program.Tensor {
	if index >= len(b.method.Values) {
		return nil
	}
	return b.method.Values[index].Tensor
}

// add appends a node to the region that is being built.
func (b *builder) add(kind ir.Kind, args ...*ir.Value) *ir.Node {
	node := ir.NewNode(kind, b.position, args...)
	b.region.Append(node)
	return node
}

// addCall is add for a node that carries out a call's operator.
func (b *builder) addCall(kind ir.Kind, c *call, args []*ir.Value) *ir.Node {
	node := b.add(kind, args...)
	node.Operator = c.operator
	node.Spread = c.spread
	return node
}

// compute is add for a node with one result.
func (b *builder) compute(kind ir.Kind, result *program.Tensor, args ...*ir.Value) *ir.Value {
	return b.graph.AddResult(b.add(kind, args...), result)
}

func (b *builder) reshape(value *ir.Value, result *program.Tensor) *ir.Value {
	return b.compute(ir.Reshape, result, value, b.graph.Literal(result.Sizes))
}

// read returns a variable's value. Static views and lists with computed items are made anew at each read.
func (b *builder) read(index int) *ir.Value { return b.readLimited(index, 0) }

// readLimited is read for an argument that may be a list of sizes, which must then be within a limit.
func (b *builder) readLimited(index int, limit int64) *ir.Value {
	if index == program.NoValue {
		return b.graph.Literal(nil)
	}
	if value := b.current[index]; value != nil {
		return value
	}
	switch u := b.usages[index]; u.role {
	case roleView:
		return b.reshape(b.read(u.base), b.declared(index))
	case roleLiteral:
		return b.readLiteral(index, limit)
	default:
		// Only a damaged file reads what another branch computes. The call then fails.
		return b.graph.Literal(nil)
	}
}

func (b *builder) readAll(indices []int, limit int64) []*ir.Value {
	values := make([]*ir.Value, len(indices))
	for position, index := range indices {
		values[position] = b.readLimited(index, limit)
	}
	return values
}

func (b *builder) readLiteral(index int, limit int64) *ir.Value {
	value := b.method.Values[index]
	if value.Kind < program.KindString {
		return b.graph.Literal(value.Literal)
	}
	if known := b.literals[index]; known != nil {
		return known
	}
	literal := value.Literal
	if numbers, allLiteral := b.literalInts(value); allLiteral {
		literal = numbers
	}
	if literal != nil {
		b.literals[index] = b.graph.Literal(literal)
		return b.literals[index]
	}
	list := b.compute(ir.List, nil, b.readAll(value.Items, 0)...)
	if value.Kind == program.KindIntList {
		list.Node.Limit = limit
	}
	return list
}

func (b *builder) literalInts(list program.Value) ([]int64, bool) {
	if list.Kind != program.KindIntList {
		return nil, false
	}
	numbers := make([]int64, len(list.Items))
	for position, index := range list.Items {
		if b.usages[index].role != roleLiteral {
			return nil, false
		}
		numbers[position], _ = b.method.Values[index].Literal.(int64)
	}
	return numbers, true
}

// call builds the nodes of any call but a jump.
func (b *builder) call(c *call) error {
	c.eachRead(b.method, b.noteMention)
	switch c.kind {
	case callOperator:
		return b.operator(c)
	case callAssign:
		b.assign(c.args[0], c.results[0])
	case callAppend:
		b.appendRow(c)
	case callJump, callNothing:
	}
	return nil
}

func (b *builder) appendRow(c *call) {
	stack, rows := b.stacks[b.position], c.results[0]
	node := b.add(ir.AppendRow, b.read(stack), b.read(c.args[0]), b.read(c.args[1]))
	node.Limit = max(b.declared(rows).Sizes[0], 1)
	b.set(stack, b.graph.AddResult(node, nil))
	b.set(rows, b.graph.AddResult(node, b.declared(rows)))
	b.temporary[node.Results[1]] = true
}

func (b *builder) operator(c *call) error {
	for _, index := range c.results {
		if b.usages[index].role != roleComputed {
			return errors.New("its result is an input, a weight or a buffer")
		}
	}
	if c.op.Form == ops.Scalar {
		node := b.addCall(ir.Scalar, c, b.readAll(c.args, 0))
		for _, index := range c.results {
			b.set(index, b.graph.AddResult(node, b.declared(index)))
		}
		return nil
	}
	limit, err := b.checkSizes(c)
	if err != nil {
		return err
	}
	if c.op.Form == ops.Compute {
		b.kernel(c, limit)
		return nil
	}
	return b.alias(c, limit)
}

// kernel builds an operator that computes.
func (b *builder) kernel(c *call, limit int64) {
	for _, position := range c.writes {
		b.prepareWrite(c.args[position], c.op.Foreign)
	}
	node := b.addCall(ir.Operator, c, b.readOperands(c, limit))
	if c.operator == ops.IncomingGradient {
		b.awaited = append(b.awaited, c.args...)
	}
	if c.op.Sizes.Range {
		node.Limit = limit
	}
	for _, position := range c.writes {
		b.noteWrite(c.args[position], node, position)
	}
	if c.returnsWrittenArgument() {
		// Later instructions read the written tensor itself. The new name serves lists and outputs.
		b.borrow(c.args[0], c.results[0], b.read(c.args[0]))
		return
	}
	for _, index := range c.results {
		b.setOwn(index, b.graph.AddResult(node, b.declared(index)))
	}
}
