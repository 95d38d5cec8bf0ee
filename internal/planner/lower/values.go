package lower

import (
	"cmp"
	"fmt"

	"executorch_go/program"
	"executorch_go/tensor"
)

// never is a position before every instruction.
const never = -1

// role is what a value of the file turns out to be. The file itself says little of that.
type role int

const (
	roleUnused role = iota
	roleLiteral
	roleInput
	roleConstant
	roleEmpty
	roleState
	// roleView is a static view: a second shape over another value's memory, for which there is no instruction.
	roleView
	// roleComputed values are defined by an instruction before anything reads them.
	roleComputed
)

// usage is what the instructions do with one value. Positions of instructions may be never.
type usage struct {
	role role
	// base is the value that a static view reshapes.
	base                int
	firstRead, lastRead int
	// firstDefined is where it is first the result of any call, and firstAssigned where it is that of a callAssign.
	firstDefined  int
	firstAssigned int
	lastWritten   int
	madeByKernel  bool
}

func (u usage) isChanged() bool { return u.lastWritten != never || u.firstAssigned != never }

func (u usage) isReadBeforeDefined() bool {
	return u.firstRead != never && u.firstRead <= u.firstDefined
}

func (u *usage) noteRead(position int) {
	if position == never {
		return
	}
	if u.firstRead == never || position < u.firstRead {
		u.firstRead = position
	}
	u.lastRead = max(u.lastRead, position)
}

// classify goes on past a value that has no role, and returns the first such failure with the rest.
func classify(method *program.Method, calls []call) ([]usage, error) {
	c := classifier{
		method:     method,
		usages:     traceUsage(method, calls),
		parameters: map[int]bool{},
		bases:      map[place]int{},
		trained:    map[place]int{},
		crowded:    map[place]bool{},
	}
	for _, index := range method.Inputs {
		if method.Values[index].Tensor != nil {
			c.usages[index].role = roleInput
		}
	}
	for _, index := range method.Parameters() {
		c.parameters[index] = true
	}
	var failure error
	for index := range c.usages {
		failure = cmp.Or(failure, c.assignRole(index))
	}
	return c.usages, failure
}

func traceUsage(method *program.Method, calls []call) []usage {
	usages := make([]usage, len(method.Values))
	for index := range usages {
		usages[index] = usage{firstRead: never, lastRead: never, firstDefined: never, firstAssigned: never, lastWritten: never}
	}
	for position := range calls {
		c := &calls[position]
		c.eachRead(method, func(index int) { usages[index].noteRead(position) })
		for _, written := range c.writes {
			usages[c.args[written]].lastWritten = position
		}
		for _, index := range c.results {
			u := &usages[index]
			if u.firstDefined == never {
				u.firstDefined = position
			}
			if c.kind != callAssign {
				u.madeByKernel = true
			} else if u.firstAssigned == never {
				u.firstAssigned = position
			}
		}
	}
	for _, index := range method.Outputs {
		usages[index].noteRead(len(calls))
	}
	return usages
}

// place is what a static view has in common with its base.
type place struct {
	address program.Address
	// A constant is known by its name, or else by where it is stored.
	name   string
	stored int64
	dtype  tensor.DType
	count  int64
}

func placeOf(t *program.Tensor) place {
	where := place{address: t.Address, dtype: t.DType, count: t.Count()}
	switch {
	case t.Constant() && t.Name != "":
		where.name = t.Name
	case t.Constant():
		where.stored = t.Stored.Offset
	}
	return where
}

// classifier walks the value table in order, which is the order of the exported graph.
type classifier struct {
	method     *program.Method
	usages     []usage
	parameters map[int]bool
	// bases holds the latest value at each place that is not a view.
	bases map[place]int
	// trained holds the parameters that are stored as constants, as alloc_graph_input=False leaves them.
	trained map[place]int
	// crowded places hold several weights that start with equal bytes.
	crowded map[place]bool
	// pastWeights is set once the table is past the weights and buffers, which come first.
	pastWeights bool
}

func (c *classifier) assignRole(index int) error {
	u, t := &c.usages[index], c.method.Values[index].Tensor
	if t == nil {
		u.role = roleLiteral
		if u.firstDefined != never {
			u.role = roleComputed
		}
		return nil
	}
	where := placeOf(t)
	if err := c.assignTensorRole(index, where); err != nil {
		return err
	}
	if u.role != roleUnused && u.role != roleView && t.Count() > 0 && (t.Planned() || t.Constant()) {
		if t.Constant() {
			_, c.crowded[where] = c.bases[where]
		}
		c.bases[where] = index
	}
	return nil
}

func (c *classifier) assignTensorRole(index int, where place) error {
	u, t := &c.usages[index], c.method.Values[index].Tensor
	isDefined := u.firstDefined != never
	base, hasBase := c.bases[where]
	parameter, isTrained := c.trained[where]
	switch {
	case u.role == roleInput:
		c.pastWeights = true
	case c.parameters[index] && t.Constant():
		u.role = roleState
		c.trained[where] = index
	case t.Count() == 0 && !isDefined && (c.pastWeights || !t.Planned()):
		u.role = roleEmpty
	case !isDefined && isTrained && c.pastWeights:
		if c.crowded[where] && u.firstRead != never {
			return fmt.Errorf("value %d (%v) is a view of one of several weights that start equal, and the file does not "+
				"say which. Export with ExecutorchBackendConfig(remove_view_copy=False)", index, t.Layout)
		}
		c.makeView(index, parameter)
	case !isDefined && hasBase && c.isView(t, base):
		c.makeView(index, base)
	case t.Constant():
		u.role = roleConstant
	case u.madeByKernel || isDefined && c.pastWeights:
		if u.isReadBeforeDefined() {
			return unwritten(index, t, "it is read before it is computed")
		}
		u.role = roleComputed
		c.pastWeights = true
	case !c.pastWeights || isShared(c.method, t) && t.Name != "":
		u.role = roleState
	case u.firstRead != never:
		return unwritten(index, t, "it has no base")
	}
	return nil
}

// makeView counts the reads of a view as reads of its base.
func (c *classifier) makeView(index, base int) {
	view := &c.usages[index]
	view.role = roleView
	view.base = base
	c.usages[base].noteRead(view.firstRead)
	c.usages[base].noteRead(view.lastRead)
}

// isView tells a view from a constant that merely has equal bytes. Only a name or a dim order makes them differ.
func (c *classifier) isView(t *program.Tensor, base int) bool {
	if !t.Constant() || t.Name != "" {
		return true
	}
	return c.pastWeights && t.IsContiguous() && !c.method.Values[base].Tensor.IsContiguous()
}

func isShared(method *program.Method, t *program.Tensor) bool {
	return t.Planned() && t.Address.Arena == method.SharedArena
}
