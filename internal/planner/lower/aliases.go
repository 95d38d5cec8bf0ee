package lower

import (
	"errors"
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
	"executorch_go/program"
)

// aliasing is what the builder knows of which values share memory.
type aliasing struct {
	// temporary values hold, or view, only memory that was allocated in this call.
	temporary map[*ir.Value]bool
	// owner gives the variable that may write to a value in place, since no other can see that.
	owner map[*ir.Value]int
	// viewsOf lists the static views of a variable that no write has been weighed against yet.
	viewsOf map[int][]int
	// newestMention is the highest variable that any instruction has read so far.
	newestMention int
}

func newAliasing(usages []usage) aliasing {
	a := aliasing{temporary: map[*ir.Value]bool{}, owner: map[*ir.Value]int{}, viewsOf: map[int][]int{}}
	for index, u := range usages {
		if u.role == roleView && usages[u.base].lastWritten != never {
			a.viewsOf[u.base] = append(a.viewsOf[u.base], index)
		}
	}
	return a
}

func (a *aliasing) noteMention(index int) { a.newestMention = max(a.newestMention, index) }

func (a *aliasing) owns(index int, value *ir.Value) bool {
	owner, isOwned := a.owner[value]
	return isOwned && owner == index
}

// inherit gives a variable's next value what is true of all the values that it may be.
func (a *aliasing) inherit(index int, next *ir.Value, sources ...*ir.Value) {
	isTemporary, isOwned := true, true
	for _, source := range sources {
		isTemporary = isTemporary && a.temporary[source]
		isOwned = isOwned && a.owns(index, source)
	}
	a.temporary[next] = isTemporary
	if isOwned {
		a.owner[next] = index
	}
}

// setOwn gives a variable memory that was just allocated.
func (b *builder) setOwn(index int, value *ir.Value) {
	b.temporary[value] = true
	if b.usages[index].lastWritten != never {
		b.owner[value] = index
	}
	b.set(index, value)
}

func (b *builder) setCopy(index int, value *ir.Value) {
	b.setOwn(index, b.compute(ir.Copy, b.declared(index), value))
}

// memoryOf is the variable whose memory another reads.
func (b *builder) memoryOf(index int) int {
	if b.usages[index].role == roleView && b.current[index] == nil {
		return b.usages[index].base
	}
	return index
}

// borrow gives a variable a value that shares a source's memory, or a copy if the source may yet be written to.
func (b *builder) borrow(source, destination int, value *ir.Value) {
	memory := b.memoryOf(source)
	written := b.usages[memory].lastWritten
	if written != never && b.flow.mayFollow(b.position, written) && b.declared(destination) != nil {
		b.setCopy(destination, value)
		return
	}
	b.temporary[value] = b.temporary[b.current[memory]]
	b.set(destination, value)
}

// alias builds an operator that only copies or rearranges its first argument.
func (b *builder) alias(c *call, limit int64) error {
	isTensor := func(index int) bool { return b.declared(index) != nil }
	givesTensors := len(c.results) > 0 && !slices.ContainsFunc(c.results, func(index int) bool { return !isTensor(index) })
	if len(c.args) == 0 || !isTensor(c.args[0]) || !givesTensors {
		return errors.New("it must take a tensor and give tensors")
	}
	source, result := c.args[0], c.results[0]
	before, after := b.declared(source), b.declared(result)
	form := c.op.Form
	if form != ops.View && len(c.results) > 1 {
		return errors.New("it must give one tensor")
	}
	if form == ops.Reshape && len(c.args) != 2 {
		return errors.New("it must take a tensor and sizes")
	}

	switch {
	case form == ops.Identity:
		b.assign(source, result)
	case (form == ops.Reshape || form == ops.Regroup) && !after.Dynamic:
		b.borrow(source, result, b.reshape(b.read(source), after))
	case form == ops.Reshape:
		b.borrow(source, result, b.compute(ir.Reshape, after, b.readAll(c.args, limit)...))
	case form == ops.Trim && haveOneStaticShape(before, after):
		b.borrow(source, result, b.read(source))
	default:
		b.view(c, limit)
	}
	return nil
}

func haveOneStaticShape(a, b *program.Tensor) bool {
	return !a.Dynamic && !b.Dynamic && slices.Equal(a.Sizes, b.Sizes)
}

func (b *builder) view(c *call, limit int64) {
	node := b.addCall(ir.Alias, c, b.readOperands(c, limit))
	for _, index := range c.results {
		b.graph.AddResult(node, b.declared(index))
	}
	for position, index := range c.results {
		b.borrow(c.args[0], index, node.Results[position])
	}
}

// assign makes a destination hold a source's value, in the destination's dtype and shape.
func (b *builder) assign(source, destination int) {
	b.keepStorage(b.position + 1)
	have, want := b.declared(source), b.declared(destination)
	if want == nil {
		b.set(destination, b.read(source))
		return
	}
	isCommitted := b.storage[destination] != nil
	var value *ir.Value
	if storage := b.storage[b.memoryOf(source)]; storage != nil && isCommitted && !have.Dynamic {
		// The closing copies of a method are simultaneous: each reads state as it was before any of them.
		value = b.reshape(storage, have)
	} else {
		value = b.read(source)
	}
	if !have.Dynamic && !want.Dynamic && !slices.Equal(have.Sizes, want.Sizes) {
		expanded := *want
		expanded.DType = have.DType
		value = b.compute(ir.Alias, &expanded, value, b.graph.Literal(want.Sizes), b.graph.Literal(false))
		value.Node.Operator = ops.Expand
	}

	memory := b.memoryOf(source)
	switch {
	case have.DType != want.DType:
		b.setOwn(destination, b.compute(ir.Convert, want, value))
	case isCommitted && (!b.temporary[b.current[memory]] || b.storage[memory] != nil):
		// The source may be other state, which the commit is about to change.
		b.setCopy(destination, value)
	default:
		b.borrow(source, destination, value)
	}
}

// prepareWrite gives the target of an in-place operator memory that nothing else reads.
func (b *builder) prepareWrite(index int, mustBeDense bool) {
	b.detachViews(index)
	value := b.read(index)
	switch {
	case !b.owns(index, value):
		b.setCopy(index, value)
	case mustBeDense && b.temporary[value]:
		// State and inputs are dense already, since the runner sees to that.
		b.setOwn(index, b.compute(ir.Dense, b.declared(index), value))
	}
}

// detachViews keeps the old value for the static views that precede a write in the graph.
// They were copies when the exporter judged the write safe.
func (b *builder) detachViews(index int) {
	views := b.viewsOf[index]
	for len(views) > 0 && views[0] < b.newestMention {
		view := views[0]
		views = views[1:]
		lastRead := b.usages[view].lastRead
		if b.current[view] == nil && lastRead >= b.position && b.flow.reaches(b.position, lastRead) {
			b.setCopy(view, b.read(view))
		}
	}
	b.viewsOf[index] = views
}

func (b *builder) noteWrite(index int, node *ir.Node, position int) {
	updated := b.graph.AddWrite(node, position)
	b.inherit(index, updated, node.Args()[position])
	b.set(index, updated)
}
