package lower

import (
	"cmp"
	"fmt"
	"slices"

	"executorch_go/program"
)

func unwritten(index int, t *program.Tensor, sign string) error {
	return fmt.Errorf("value %d (%v) reads memory that nothing wrote: %s. The exporter emits such files for a view of "+
		"a cond, map or scan operand or of an in-place result, and for a buffer assigned straight from another. "+
		"Clone the tensor first, or export with ExecutorchBackendConfig(remove_view_copy=False)", index, t.Layout, sign)
}

// checkState refuses supposed state that nothing can have given a value.
func checkState(method *program.Method, usages []usage) error {
	for index, u := range usages {
		if u.role != roleState || u.firstRead == never || u.firstDefined != never || u.lastWritten != never {
			continue
		}
		t := method.Values[index].Tensor
		if t.Count() > 0 && t.Name == "" && !t.HasContents() && !isShared(method, t) {
			return unwritten(index, t, "it has no name, no contents and no writer")
		}
	}
	return nil
}

// viewChecker follows the file's memory plan, to see whether a static view's base is still there when it is read.
type viewChecker struct {
	method *program.Method
	usages []usage
	flow   flow
	// viewed holds the bases of the views that are read.
	viewed map[int]bool
	// held lists the viewed tensors that the arenas hold at this point, by address. intact is the same as a set.
	held   []int
	intact map[int]bool
	err    error
}

// checkViews refuses a method that reads a static view whose memory holds something else.
func checkViews(method *program.Method, calls []call, usages []usage, flow flow) error {
	c := viewChecker{method: method, usages: usages, flow: flow, viewed: map[int]bool{}, intact: map[int]bool{}}
	for _, u := range usages {
		if u.role == roleView && u.firstRead != never {
			c.viewed[u.base] = true
		}
	}
	for index, u := range usages {
		if u.role == roleInput && c.viewed[index] {
			c.hold(index)
		}
	}
	for position := range calls {
		calls[position].eachRead(method, func(index int) { c.read(index, position) })
		for _, index := range calls[position].results {
			c.define(index)
		}
	}
	for _, index := range method.Outputs {
		c.read(index, len(calls))
	}
	return c.err
}

func (c *viewChecker) read(index, position int) {
	view := c.usages[index]
	if view.role != roleView || c.err != nil {
		return
	}
	base := c.usages[view.base]
	if base.role != roleComputed && base.role != roleInput {
		return
	}
	// What a branch assigns, and the stacked result of a loop, are meant to be read outside it.
	isLocal := base.madeByKernel && base.firstAssigned == never && !c.tensor(view.base).Dynamic
	switch {
	case !c.intact[view.base]:
		c.err = unwritten(index, c.tensor(index), "its base is not yet computed, or is overwritten")
	case isLocal && !c.flow.reaches(base.firstDefined, position):
		c.err = unwritten(index, c.tensor(index), "its base belongs to another branch or loop")
	}
}

func (c *viewChecker) define(index int) {
	t := c.tensor(index)
	if t == nil || !t.Planned() || t.Count() == 0 {
		return
	}
	c.overwrite(t)
	if c.viewed[index] {
		c.hold(index)
	}
}

func (c *viewChecker) tensor(index int) *program.Tensor { return c.method.Values[index].Tensor }

func (c *viewChecker) hold(index int) {
	c.held = slices.Insert(c.held, c.firstFrom(c.tensor(index).Address), index)
	c.intact[index] = true
}

func (c *viewChecker) overwrite(t *program.Tensor) {
	first, end := c.firstFrom(t.Address), c.firstFrom(endOf(t))
	if first > 0 && compareAddresses(endOf(c.tensor(c.held[first-1])), t.Address) > 0 {
		first--
	}
	for _, index := range c.held[first:end] {
		delete(c.intact, index)
	}
	c.held = slices.Delete(c.held, first, end)
}

// firstFrom is the place in held of the first tensor at or after an address.
func (c *viewChecker) firstFrom(address program.Address) int {
	position, _ := slices.BinarySearchFunc(c.held, address, func(index int, address program.Address) int {
		return compareAddresses(c.tensor(index).Address, address)
	})
	return position
}

func compareAddresses(a, b program.Address) int {
	return cmp.Or(cmp.Compare(a.Arena, b.Arena), cmp.Compare(a.Offset, b.Offset))
}

func endOf(t *program.Tensor) program.Address {
	return program.Address{Arena: t.Address.Arena, Offset: t.Address.Offset + t.Bytes()}
}
