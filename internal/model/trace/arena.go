package trace

import (
	"cmp"
	"errors"
	"slices"

	"executorch_go/internal/system/generic"
	"executorch_go/program"
)

const (
	arenaNumber    = 1
	arenaAlignment = 16
)

var errArenaTooLarge = errors.New("the arena is too large")

// planMemory gives an address to each tensor but the constants, as ExecuTorch's runtime needs. Ours allocates none
// of it. A view has the address of the tensor that it views, and keeps that in use.
func planMemory(method *program.Method, viewed map[int]int) error {
	owner := func(index int) int {
		for base, isView := viewed[index]; isView; base, isView = viewed[index] {
			index = base
		}
		return index
	}
	// mentioned lists, for each instruction, the tensors whose memory it touches.
	mentioned, lastUse := make([][]int, len(method.Instructions)), map[int]int{}
	for position, instruction := range method.Instructions {
		for _, index := range tensorsAmong(method, instruction.Args) {
			if !method.Values[owner(index)].Tensor.External {
				mentioned[position] = append(mentioned[position], owner(index))
				lastUse[owner(index)] = position
			}
		}
	}
	for _, index := range slices.Concat(method.Inputs, method.Outputs) {
		delete(lastUse, owner(index))
	}

	var a arena
	for _, index := range slices.Concat(method.Parameters(), method.Inputs) {
		a.place(method.Values[index].Tensor)
	}
	for position, indices := range mentioned {
		for _, index := range indices {
			if t := method.Values[index].Tensor; !t.Planned() && t.Count() > 0 {
				a.place(t)
			}
		}
		for _, index := range indices {
			if last, isTemporary := lastUse[index]; isTemporary && last == position {
				a.release(method.Values[index].Tensor)
				delete(lastUse, index)
			}
		}
	}
	for view := range viewed {
		method.Values[view].Tensor.Address = method.Values[owner(view)].Tensor.Address
	}
	method.ArenaBytes = a.size
	return a.err
}

// tensorsAmong looks inside lists.
func tensorsAmong(method *program.Method, args []int) (tensors []int) {
	for _, arg := range args {
		for _, index := range append([]int{arg}, method.Values[arg].Items...) {
			if index != program.NoValue && method.Values[index].Tensor != nil {
				tensors = append(tensors, index)
			}
		}
	}
	return tensors
}

type span struct{ start, end int64 }

// arena puts each tensor in the first gap that it fits.
type arena struct {
	// used is in order.
	used []span
	size int64
	err  error
}

func (a *arena) place(t *program.Tensor) {
	if t.Bytes() > program.MaxDynamicMemory-a.size {
		a.err = errArenaTooLarge
		return
	}
	bytes := generic.RoundUp(t.Bytes(), arenaAlignment)
	position, start := 0, int64(0)
	for position < len(a.used) && a.used[position].start-start < bytes {
		start = a.used[position].end
		position++
	}
	a.used = slices.Insert(a.used, position, span{start: start, end: start + bytes})
	a.size = max(a.size, start+bytes)
	t.Address = program.Address{Arena: arenaNumber, Offset: start}
}

func (a *arena) release(t *program.Tensor) {
	position, isUsed := slices.BinarySearchFunc(a.used, t.Address.Offset, func(s span, start int64) int { return cmp.Compare(s.start, start) })
	if isUsed && t.Planned() {
		a.used = slices.Delete(a.used, position, position+1)
	}
}
