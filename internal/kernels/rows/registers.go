package rows

import (
	"slices"

	"executorch_go/internal/kernels/vector"
)

// Finish drops the steps that no result needs, and lets values share registers so that fewer fill the cache.
func (b *Builder) Finish() *Program {
	program := b.program
	program.Steps = needed(program.Steps)

	lastUse := map[int]int{}
	for position, step := range program.Steps {
		for _, place := range []Place{step.To, step.A, step.B} {
			lastUse[place.Register] = position
		}
	}
	a := allocator{widths: program.Registers, assigned: map[int]int{}}
	for position := range program.Steps {
		step := &program.Steps[position]
		release := func(places ...Place) {
			for _, place := range places {
				if place.Register > 0 && lastUse[place.Register] == position {
					a.release(place.Register)
				}
			}
		}
		old := *step
		step.A, step.B = a.place(old.A), a.place(old.B)
		if old.mayOverwrite(old.A) {
			release(old.A)
		}
		step.To = a.place(old.To)
		release(old.A, old.B, old.To)
	}
	program.Registers = a.shared
	return &program
}

// mayOverwrite is true of a step that reads each number of an operand before it writes in that place.
func (s Step) mayOverwrite(operand Place) bool {
	isByNumber := s.Action == ByElement || s.Action == ByRow || s.Action == Apply
	return isByNumber && operand.Column == 0 && s.To.Column == 0 && s.B.Register != operand.Register
}

func needed(steps []Step) (kept []Step) {
	isRead := map[int]bool{}
	for _, step := range slices.Backward(steps) {
		if step.To == (Place{}) || isRead[step.To.Register] {
			isRead[step.A.Register], isRead[step.B.Register] = true, true
			kept = append(kept, step)
		}
	}
	slices.Reverse(kept)
	return kept
}

// allocator maps a builder's registers to shared ones. Both count from 1.
type allocator struct {
	widths, shared []int
	assigned       map[int]int
	free           []int
}

func (a *allocator) place(own Place) Place {
	if own.Register == 0 {
		return own
	}
	if a.assigned[own.Register] == 0 {
		a.assigned[own.Register] = a.take(vector.Padded(a.widths[own.Register-1]))
	}
	own.Register = a.assigned[own.Register]
	return own
}

// take prefers the register that was freed last, which is the likeliest to be in cache.
func (a *allocator) take(width int) int {
	for position, register := range slices.Backward(a.free) {
		if a.shared[register-1] == width {
			a.free = slices.Delete(a.free, position, position+1)
			return register
		}
	}
	a.shared = append(a.shared, width)
	return len(a.shared)
}

func (a *allocator) release(own int) {
	if register := a.assigned[own]; register > 0 {
		a.free = append(a.free, register)
		delete(a.assigned, own)
	}
}
