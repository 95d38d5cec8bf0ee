package plan

import (
	"fmt"

	"executorch_go/program"
	"executorch_go/tensor"
)

// never is a position before every instruction.
const never = -1

type role int

const (
	roleUnused role = iota
	roleLiteral
	roleInput
	roleConstant
	roleEmpty
	roleState
	roleView
	// roleComputed values are defined by an instruction before anything reads them.
	roleComputed
)

// usage is what the instructions do with one value. Its numbers are instruction positions, or never.
type usage struct {
	role role
	// base is the value that a static view reshapes.
	base                int
	firstRead, lastRead int
	firstDefined        int
	firstBound          int
	lastWritten         int
	byKernel            bool
}

func classify(method *program.Method, calls []call, flow flow) ([]usage, error) {
	values := traceUsage(method, calls)
	for _, index := range method.Inputs {
		if method.Values[index].Tensor != nil {
			values[index].role = roleInput
		}
	}
	c := classifier{
		method: method, values: values,
		parameters: map[int]bool{}, bases: map[place]int{}, trained: map[place]int{}, crowded: map[place]bool{},
	}
	for _, index := range method.Parameters() {
		c.parameters[index] = true
	}
	for index := range values {
		if err := c.assign(index); err != nil {
			return nil, err
		}
	}
	return values, checkViews(method, calls, values, flow)
}

func traceUsage(method *program.Method, calls []call) []usage {
	values := make([]usage, len(method.Values))
	for i := range values {
		values[i] = usage{firstRead: never, lastRead: never, firstDefined: never, firstBound: never, lastWritten: never}
	}
	first := func(field *int, position int) {
		if *field == never {
			*field = position
		}
	}
	read := func(index, position int) {
		first(&values[index].firstRead, position)
		values[index].lastRead = position
	}
	for position := range calls {
		c := &calls[position]
		c.eachRead(method, func(index int) { read(index, position) })
		for _, written := range c.writes {
			values[c.args[written]].lastWritten = position
		}
		for _, index := range c.results {
			first(&values[index].firstDefined, position)
			if c.kind == callBind {
				first(&values[index].firstBound, position)
			} else {
				values[index].byKernel = true
			}
		}
	}
	for _, index := range method.Outputs {
		read(index, len(calls))
	}
	return values
}

// place is what a static view has in common with its base.
type place struct {
	address program.Address
	name    string
	stored  int64
	dtype   tensor.DType
	count   int64
}

func placeOf(t *program.Tensor) place {
	p := place{address: t.Address, dtype: t.DType, count: t.Count()}
	if t.Constant() {
		if p.name, p.stored = t.Name, t.Stored.Offset; t.Name != "" {
			p.stored = 0
		}
	}
	return p
}

// classifier walks the value table in order, which is the order of the exported graph.
type classifier struct {
	method     *program.Method
	values     []usage
	parameters map[int]bool
	// bases holds the latest value at each place that is not a view.
	bases map[place]int
	// trained holds the parameters that are stored as constants, as alloc_graph_input=False leaves them.
	trained map[place]int
	// crowded places hold several weights that start with equal bytes.
	crowded map[place]bool
	// inBody is set once the table is past the weights and buffers, which come first.
	inBody bool
}

func (c *classifier) assign(index int) error {
	u, t := &c.values[index], c.method.Values[index].Tensor
	defined := u.firstDefined != never
	if t == nil {
		if u.role = roleLiteral; defined {
			u.role = roleComputed
		}
		return nil
	}
	where := placeOf(t)
	base, hasBase := c.bases[where]
	parameter, isTrained := c.trained[where]
	switch {
	case u.role == roleInput:
		c.inBody = true
	case c.parameters[index] && t.Constant():
		u.role = roleState
		c.trained[where] = index
	case t.Count() == 0 && !defined && (c.inBody || !t.Planned()):
		u.role = roleEmpty
	case !defined && isTrained && c.inBody:
		if c.crowded[where] && u.firstRead != never {
			return fmt.Errorf("value %d (%v) is a view of one of several weights that start equal, and the file does not "+
				"say which. Export with ExecutorchBackendConfig(remove_view_copy=False)", index, t.Layout)
		}
		c.makeView(index, parameter)
		return nil
	case !defined && hasBase && c.isView(t, base):
		c.makeView(index, base)
		return nil
	case t.Constant():
		u.role = roleConstant
	case u.byKernel || defined && c.inBody:
		if u.firstRead != never && u.firstRead <= u.firstDefined {
			return unwritten(index, t, "it is read before it is computed")
		}
		u.role, c.inBody = roleComputed, true
	case !c.inBody || isShared(c.method, t) && t.Name != "":
		u.role = roleState
	case u.firstRead != never:
		return unwritten(index, t, "it has no base")
	}
	if t.Count() > 0 && u.role != roleUnused && (t.Planned() || t.Constant()) {
		c.bases[where] = index
		c.crowded[where] = hasBase
	}
	return nil
}

// makeView counts the reads of a view as reads of its base.
func (c *classifier) makeView(index, base int) {
	view, viewed := &c.values[index], &c.values[base]
	view.role, view.base = roleView, base
	viewed.lastRead = max(viewed.lastRead, view.lastRead)
	if view.firstRead != never && (viewed.firstRead == never || view.firstRead < viewed.firstRead) {
		viewed.firstRead = view.firstRead
	}
}

func isShared(method *program.Method, t *program.Tensor) bool {
	return t.Planned() && t.Address.Arena == method.SharedArena
}

// isView tells a view from a constant that merely has equal bytes. Only a name or a dim order makes them differ.
func (c *classifier) isView(t *program.Tensor, base int) bool {
	return !t.Constant() || t.Name != "" || c.inBody && t.IsContiguous() && !c.method.Values[base].Tensor.IsContiguous()
}

func unwritten(index int, t *program.Tensor, sign string) error {
	return fmt.Errorf("value %d (%v) reads memory that nothing wrote: %s. The exporter emits such files for a view of "+
		"a cond, map or scan operand or of an in-place result, and for a buffer assigned straight from another. "+
		"Clone the tensor first, or export with ExecutorchBackendConfig(remove_view_copy=False)", index, t.Layout, sign)
}
