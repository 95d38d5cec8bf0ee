package plan

import (
	"cmp"
	"slices"

	"executorch_go/program"
)

// checkViews refuses a method that reads a static view or state whose memory holds something else.
func checkViews(method *program.Method, calls []call, values []usage, flow flow) (err error) {
	viewed := map[int]bool{}
	for _, u := range values {
		if u.role == roleView && u.firstRead != never {
			viewed[u.base] = true
		}
	}
	arenas := occupancy{method: method, intact: map[int]bool{}}
	for index, u := range values {
		t := method.Values[index].Tensor
		if u.role == roleState && u.firstRead != never && t.Count() > 0 && t.Name == "" && !t.HasContents() &&
			!isShared(method, t) && u.firstDefined == never && u.lastWritten == never {
			return unwritten(index, t, "it has no name, no contents and no writer")
		}
		if u.role == roleInput && viewed[index] {
			arenas.hold(index)
		}
	}

	check := func(index, position int) {
		u := values[index]
		if u.role != roleView || err != nil {
			return
		}
		switch base := values[u.base]; {
		case base.role != roleComputed && base.role != roleInput:
		case !arenas.intact[u.base]:
			err = unwritten(index, method.Values[index].Tensor, "its base is not yet computed, or is overwritten")
		case base.byKernel && base.firstBound == never && !method.Values[u.base].Tensor.Dynamic && !flow.reaches(base.firstDefined, position):
			err = unwritten(index, method.Values[index].Tensor, "its base belongs to another branch or loop")
		}
	}
	for position := range calls {
		calls[position].eachRead(method, func(index int) { check(index, position) })
		for _, index := range calls[position].results {
			if t := method.Values[index].Tensor; t != nil && t.Planned() && t.Count() > 0 {
				if arenas.overwrite(t); viewed[index] {
					arenas.hold(index)
				}
			}
		}
	}
	for _, index := range method.Outputs {
		check(index, len(calls))
	}
	return err
}

// occupancy follows which viewed tensors the file's memory plan still holds.
type occupancy struct {
	method *program.Method
	// held is sorted by address.
	held   []int
	intact map[int]bool
}

func compareAddresses(a, b program.Address) int {
	return cmp.Or(cmp.Compare(a.Arena, b.Arena), cmp.Compare(a.Offset, b.Offset))
}

func endOf(t *program.Tensor) program.Address {
	return program.Address{Arena: t.Address.Arena, Offset: t.Address.Offset + t.Bytes()}
}

func (o *occupancy) tensor(index int) *program.Tensor { return o.method.Values[index].Tensor }

func (o *occupancy) firstFrom(address program.Address) int {
	position, _ := slices.BinarySearchFunc(o.held, address, func(index int, address program.Address) int {
		return compareAddresses(o.tensor(index).Address, address)
	})
	return position
}

func (o *occupancy) hold(index int) {
	o.held, o.intact[index] = slices.Insert(o.held, o.firstFrom(o.tensor(index).Address), index), true
}

func (o *occupancy) overwrite(t *program.Tensor) {
	first, end := o.firstFrom(t.Address), o.firstFrom(endOf(t))
	if first > 0 && compareAddresses(endOf(o.tensor(o.held[first-1])), t.Address) > 0 {
		first--
	}
	for _, index := range o.held[first:end] {
		delete(o.intact, index)
	}
	o.held = slices.Delete(o.held, first, end)
}
