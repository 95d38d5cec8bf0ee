package plan

import (
	"slices"
	"sort"
)

// finish sets lifetimes and jump targets, and numbers the slots that are still in use.
func (g *graph) finish() *Plan {
	returned := make([]bool, len(g.Slots))
	for _, output := range g.Outputs {
		returned[output.Slot] = true
	}
	kept := slices.Clone(returned)
	for _, step := range g.Steps {
		for _, slot := range step.Args {
			kept[slot] = true
		}
	}
	g.freeAfterLastUse(g.Setup, kept)
	// Clearing a slot in one call's copy of the table frees nothing if the table itself holds the value.
	for _, step := range g.Setup {
		for _, slot := range step.Results {
			returned[slot] = true
		}
	}
	g.freeAfterLastUse(g.Steps, returned)

	g.Static = !slices.ContainsFunc(g.Steps, g.varies)
	for i := range g.Steps {
		if step := &g.Steps[i]; step.Kind == Jump {
			step.Target = firstStepFrom(g.Steps, step.Target)
		}
	}
	g.renumber()
	plan := g.Plan
	return &plan
}

func firstStepFrom(steps []Step, instruction int) int {
	return sort.Search(len(steps), func(i int) bool { return steps[i].Instruction >= instruction })
}

func (g *graph) freeAfterLastUse(steps []Step, kept []bool) {
	// born is the instruction that first sets a slot, or never if the slot is read before that.
	born, last := make([]int, len(g.Slots)), slices.Repeat([]int{never}, len(g.Slots))
	for index, step := range steps {
		for _, slot := range step.Args {
			if last[slot] == never {
				born[slot] = never
			}
			last[slot] = index
		}
		for _, slot := range step.Results {
			if last[slot] == never {
				born[slot] = step.Instruction
			}
			last[slot] = index
		}
	}
	for slot, index := range last {
		if index == never || kept[slot] || g.Slots[slot].Kind != Temporary {
			continue
		}
		// The next pass of a loop still needs what was set before it. Its last step is its jump.
		if loop := g.flow.outerLoop(steps[index].Instruction, born[slot]); loop != nil {
			index = firstStepFrom(steps, loop.end) - 1
		}
		steps[index].Free = append(steps[index].Free, slot)
	}
}

func (g *graph) renumber() {
	numbers, old := slices.Repeat([]int{NoSlot}, len(g.Slots)), g.Slots
	g.Slots = nil
	number := func(slot int) int {
		if numbers[slot] == NoSlot {
			numbers[slot] = g.newSlot(old[slot])
		}
		return numbers[slot]
	}
	// State keeps its order and stays even if unused, so that all plans of one method agree on it.
	for index, slot := range old {
		if slot.Kind == State {
			number(index)
		}
	}
	for i, input := range g.Inputs {
		if input.Slot != NoSlot {
			g.Inputs[i].Slot = number(input.Slot)
		}
	}
	for _, steps := range [][]Step{g.Setup, g.Steps} {
		for i := range steps {
			for _, slots := range []*[]int{&steps[i].Args, &steps[i].Results, &steps[i].Free} {
				// Steps may share these slices.
				*slots = slices.Clone(*slots)
				for j, slot := range *slots {
					(*slots)[j] = number(slot)
				}
			}
		}
	}
	for i, output := range g.Outputs {
		g.Outputs[i].Slot = number(output.Slot)
	}
}
