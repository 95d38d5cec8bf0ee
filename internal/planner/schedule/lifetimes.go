package schedule

import "slices"

// never is a position before every step.
const never = -1

func (p *Plan) setLifetimes() {
	// What the body reads from the setup stays in the table, and so do the outputs.
	kept := make([]bool, len(p.Slots))
	for _, slot := range p.Outputs {
		kept[slot] = true
	}
	keptByBody := slices.Clone(kept)
	for _, step := range p.Steps {
		for _, slot := range step.Args {
			kept[slot] = true
		}
	}
	p.freeAfterLastUse(p.Setup, kept)

	// Clearing a slot in one call's copy of the table frees nothing if the table itself holds the value.
	for _, step := range p.Setup {
		for _, slot := range step.Results {
			keptByBody[slot] = true
		}
	}
	p.freeAfterLastUse(p.Steps, keptByBody)
}

// lifetime holds positions of steps. A slot that no step sets first is born never.
type lifetime struct{ born, lastUsed int }

func (p *Plan) freeAfterLastUse(steps []Step, kept []bool) {
	lifetimes := slices.Repeat([]lifetime{{born: never, lastUsed: never}}, len(p.Slots))
	for position, step := range steps {
		for _, slot := range step.Args {
			lifetimes[slot].lastUsed = position
		}
		for _, slot := range step.Results {
			if lifetimes[slot].lastUsed == never {
				lifetimes[slot].born = position
			}
			lifetimes[slot].lastUsed = position
		}
	}
	loops := loopsOf(steps)
	for slot, life := range lifetimes {
		if life.lastUsed == never || kept[slot] || !p.Slots[slot].IsTemporary() {
			continue
		}
		// The next pass of a loop still needs what was set before the loop.
		position := life.lastUsed
		for around := loops[position]; around != nil && around.start > life.born; around = around.parent {
			position = around.jump
		}
		steps[position].Free = append(steps[position].Free, slot)
	}
}

type loop struct {
	start, jump int
	parent      *loop
}

// loopsOf gives the innermost loop around each step.
func loopsOf(steps []Step) []*loop {
	loops := make([]*loop, len(steps))
	var current *loop
	for position, step := range slices.Backward(steps) {
		for current != nil && position < current.start {
			current = current.parent
		}
		if step.Kind == Jump && step.Target <= position {
			current = &loop{start: step.Target, jump: position, parent: current}
		}
		loops[position] = current
	}
	return loops
}
