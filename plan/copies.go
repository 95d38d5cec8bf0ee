package plan

import (
	"errors"
	"slices"
)

// alias lowers an operator that only copies or rearranges its first argument.
func (t *translator) alias(c *call, limit int64) error {
	if len(c.args) == 0 || t.Slots[c.args[0]].Tensor == nil || len(c.results) == 0 || len(c.results) > 1 && !c.spread ||
		slices.ContainsFunc(c.results, func(index int) bool { return t.Slots[index].Tensor == nil }) {
		return errors.New("it must take a tensor and give tensors")
	}
	source, result := c.args[0], c.results[0]
	if identities[c.base] {
		t.bind(source, result)
		return nil
	}
	step := Step{Kind: Alias, Operator: c.operator, Args: t.readAll(c.args, limit), Results: slices.Clone(c.results), Spread: c.spread}
	before, staticSource := t.staticSizes(source)
	after, static := t.staticSizes(result)
	switch {
	case c.base == opView || c.operator == opViewCopy:
		if len(c.args) != 2 {
			return errors.New("it must take a tensor and sizes")
		}
		if step.Kind, step.Operator = Reshape, ""; static {
			step.Args[1] = t.literal(after)
		}
	case regroupings[c.base] && static:
		step = Step{Kind: Reshape, Args: []int{step.Args[0], t.literal(after)}, Results: step.Results}
	case trims[c.base] && static && staticSource && slices.Equal(before, after):
		step = Step{Kind: Move, Args: step.Args[:1], Results: step.Results}
	case storageReaders[c.base]:
		step.Args[0] = t.unary(Copy, t.position, step.Args[0], t.like(source))
	}
	if !step.Spread && len(step.Results) > 1 {
		return errors.New("it must give one tensor")
	}
	t.borrow(source, step)
	return nil
}

// bind makes a destination hold a source's value, in the destination's dtype and shape.
func (t *translator) bind(source, destination int) {
	_, committed := t.homes[destination]
	from := t.read(source, 0)
	if home, moved := t.homes[t.memoryOf(source)]; moved && committed && !t.Slots[source].Tensor.Dynamic {
		// The closing copies of a method are simultaneous: each reads state as it was before any of them.
		from = t.like(source)
		t.emit(Step{Kind: Reshape, Args: []int{home, t.literal(t.Slots[source].Tensor.Sizes)}, Results: []int{from}, Instruction: t.position})
	}
	have, want := t.Slots[source].Tensor, t.Slots[destination].Tensor
	if want == nil {
		t.unary(Move, t.position, from, destination)
		return
	}
	if !have.Dynamic && !want.Dynamic && !slices.Equal(have.Sizes, want.Sizes) {
		expanded := t.like(destination)
		t.emit(Step{
			Kind: Alias, Operator: opExpand, Args: []int{from, t.literal(want.Sizes), t.literal(false)},
			Results: []int{expanded}, Instruction: t.position,
		})
		from = expanded
	}
	switch {
	case have.DType != want.DType:
		t.unary(Convert, t.position, from, destination)
		t.noteFresh(destination, true)
	case committed && !t.fresh[t.memoryOf(source)]:
		// The source may be other state, which the commit is about to change.
		t.unary(Copy, t.position, from, destination)
	default:
		t.borrow(source, Step{Kind: Move, Args: []int{from}, Results: []int{destination}})
	}
}

// memoryOf is the value whose memory another value reads.
func (t *translator) memoryOf(index int) int {
	if t.values[index].role == roleView && !t.detached[index] {
		return t.values[index].base
	}
	return index
}

// noteFresh keeps a slot fresh only if every binding of it is, since any branch may have run.
func (t *translator) noteFresh(index int, fresh bool) {
	before, bound := t.fresh[index]
	t.fresh[index] = fresh && (before || !bound) && t.values[index].role == roleComputed
}

// borrow emits an aliasing step, and copies its results if the source is written while they may be in use.
func (t *translator) borrow(source int, step Step) {
	step.Instruction = t.position
	memory := t.memoryOf(source)
	written := t.values[memory].lastWritten
	snapshot := written != never && t.flow.mayFollow(t.position, written)
	results := slices.Clone(step.Results)
	if snapshot {
		for i, result := range results {
			step.Results[i] = t.like(result)
		}
	}
	t.emit(step)
	for i, result := range results {
		if snapshot {
			t.unary(Copy, t.position, step.Results[i], result)
		}
		t.noteFresh(result, snapshot || t.fresh[memory])
	}
}

// prepareWrite gives the target of an in-place operator memory that nothing else reads.
func (t *translator) prepareWrite(index int) {
	if t.Slots[index].Tensor == nil {
		return
	}
	// A view that precedes the write in the graph was a copy when the exporter judged the write safe.
	views := t.viewsOf[index]
	for ; len(views) > 0 && views[0] < t.newest; views = views[1:] {
		if last := t.values[views[0]].lastRead; last >= t.position && t.flow.reaches(t.position, last) {
			t.detach(views[0])
		}
	}
	t.viewsOf[index] = views

	u := t.values[index]
	rebound := u.firstBound != never && (u.firstBound < t.position || t.flow.outerLoop(t.position, never) != nil)
	switch {
	case u.role == roleView:
		t.detach(index)
	case rebound || !t.writtenDirectly(index) && !t.madeByKernel(index):
		t.unary(Copy, t.position, index, index)
	}
}

func (t *translator) detach(view int) {
	if !t.detached[view] {
		t.unary(Copy, t.position, t.read(view, 0), view)
		t.detached[view] = true
	}
}

// madeByKernel reports whether a value is an operator's own result.
func (t *translator) madeByKernel(index int) bool {
	u := t.values[index]
	if u.role != roleComputed || !u.byKernel {
		return false
	}
	base := baseName(t.method.Instructions[u.firstDefined].Operator)
	return !identities[base] && !views[base] && !storageReaders[base] && base != opView && !writesFirstArgument(base)
}

// ownOutputs gives each output its own memory, in the declared dim order. A kernel's result is handed over
// without a copy once.
func (g *graph) ownOutputs() {
	end := len(g.method.Instructions)
	var commit []Step
	if last := len(g.Steps) - 1; last >= 0 && g.Steps[last].Kind == Commit {
		commit, g.Steps = slices.Clone(g.Steps[last:]), g.Steps[:last]
	}
	for i, output := range g.Outputs {
		declared := g.method.Values[g.method.Outputs[i]].Tensor
		if declared == nil || output.Live {
			continue
		}
		kind := Copy
		if owner := g.facts[output.Slot].owner; owner != NoSlot && !g.facts[owner].fixed && !g.facts[owner].handedOver {
			kind, g.facts[owner].handedOver = Dense, true
		}
		g.Outputs[i].Slot = g.unary(kind, end, output.Slot, g.newSlot(Slot{Tensor: declared}))
	}
	g.Steps = append(g.Steps, commit...)
}
