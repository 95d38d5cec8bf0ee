package plan

import "slices"

// maxFoldedBytes bounds what Setup may compute, since its results stay in memory between calls.
const maxFoldedBytes = 32 << 20

// dropDeadSteps keeps what the outputs, the state and the jumps depend on.
func (g *graph) dropDeadSteps() {
	setters := make([][]int, len(g.Slots))
	needed, seen := make([]bool, len(g.Steps)), make([]bool, len(g.Slots))
	pending := slices.Clone(g.pinned)
	need := func(index int) {
		if !needed[index] {
			needed[index], pending = true, append(pending, g.Steps[index].Args...)
		}
	}
	for index, step := range g.Steps {
		for _, slot := range step.Results {
			setters[slot] = append(setters[slot], index)
		}
		for _, position := range step.Writes {
			setters[step.Args[position]] = append(setters[step.Args[position]], index)
		}
		if len(step.Results) == 0 && len(step.Writes) == 0 {
			need(index)
		}
	}
	for _, output := range g.Outputs {
		pending = append(pending, output.Slot)
	}
	for len(pending) > 0 {
		slot := pending[len(pending)-1]
		if pending = pending[:len(pending)-1]; !seen[slot] {
			seen[slot] = true
			for _, index := range setters[slot] {
				need(index)
			}
		}
	}
	kept := g.Steps[:0]
	for index, step := range g.Steps {
		if needed[index] {
			kept = append(kept, step)
		}
	}
	g.Steps = kept
}

// fold moves fixed steps to Setup. Those in a branch stay, since they might fail where the branch is never taken.
func (g *graph) fold() {
	ready, budget := make([]bool, len(g.Slots)), int64(maxFoldedBytes)
	for index, slot := range g.Slots {
		ready[index] = slot.Kind != Temporary
	}
	kept := g.Steps[:0]
	for _, step := range g.Steps {
		cost := g.foldCost(&step)
		if len(step.Results) == 0 || step.Results[0] >= len(g.facts) || !g.facts[step.Results[0]].fixed || cost > budget ||
			g.flow.at(step.Instruction) != nil || slices.ContainsFunc(step.Args, func(slot int) bool { return !ready[slot] }) {
			kept = append(kept, step)
			continue
		}
		budget, g.Setup = budget-cost, append(g.Setup, step)
		for _, slot := range step.Results {
			ready[slot] = true
		}
	}
	g.Steps = kept
}

func (g *graph) foldCost(step *Step) (cost int64) {
	if step.borrows() && (step.Kind != Reshape || step.Args[0] < len(g.facts) && g.facts[step.Args[0]].dense) {
		return 0
	}
	for _, layout := range step.Layouts {
		if layout != nil {
			cost += min(layout.Bytes(), maxFoldedBytes+1)
		}
	}
	return cost
}
