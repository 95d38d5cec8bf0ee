package diff

import (
	"math"
	"slices"
	"strings"

	"executorch_go/internal/diff/outline"
)

// StepPair is the instructions of two steps that belong together.
type StepPair struct {
	Old int `json:"old"`
	New int `json:"new"`
}

// StepPairs takes a method that both sides have.
func (c *Comparison) StepPairs(method string) []StepPair {
	m, pairs := c.methods[method], []StepPair{}
	for position, partner := range m.oldOf {
		// What `empty` returns is not a value yet.
		if partner != unpaired && !strings.Contains(m.new.Steps[position].Operator, "empty") {
			pairs = append(pairs, StepPair{Old: m.old.Steps[partner].Instruction, New: m.new.Steps[position].Instruction})
		}
	}
	return pairs
}

// Distances has the relative change of each step's results in a run, by the new method's instructions. Any may be
// missing. JSON has no infinity, so it is math.MaxFloat64 if the shapes differ, or the old result was all zeros.
type Distances map[int]float64

// Parting is the first step whose results differ.
type Parting struct {
	// Place is in the new method.
	Place
	OldInstruction int `json:"old_instruction"`
	// After has the steps of only one side that lead to it, if there are such.
	After []StepChange `json:"after"`
	// Relative is its distance, if that is known and finite.
	Relative *float64 `json:"relative_change"`
}

// FindParting takes the greatest distance that rounding may explain. It returns nil if it finds no step.
//
// Graphs that differ a little also differ in rounding, and in steps that come to the same in the end. So it prefers
// a step whose difference reaches an output, and is beyond rounding unless a number or a weight of the step changed.
func (c *Comparison) FindParting(method string, distances Distances, rounding float64, outputsDiffer bool) *Parting {
	m := c.methods[method]
	distanceAt := func(position int) float64 { return distances[m.new.Steps[position].Instruction] }
	hasChanged := c.changedSteps(m)
	reachesReally, reaches := m.reaching(distances, rounding), m.reaching(distances, 0)
	preferences := []func(position int) bool{func(at int) bool { return hasChanged[at] }}
	if outputsDiffer {
		preferences = []func(position int) bool{
			func(at int) bool {
				return distanceAt(at) > rounding && reachesReally[at] || hasChanged[at] && reaches[at]
			},
			func(at int) bool { return reaches[at] },
			// A write through a view can lead to an output unseen.
			func(int) bool { return true },
		}
	}
	for _, suits := range preferences {
		for position, partner := range m.oldOf {
			if partner != unpaired && distanceAt(position) > 0 && suits(position) {
				return m.partingAt(partner, position, distances)
			}
		}
	}
	// No pair of steps follows those that were added or dropped at the very end.
	if atEnd := m.partingAt(len(m.old.Steps)-1, len(m.new.Steps)-1, distances); outputsDiffer && len(atEnd.After) > 0 {
		atEnd.Weight = atEnd.After[0].First.Weight
		return atEnd
	}
	return nil
}

// changedSteps marks those of the new method that read a number or a weight that changed.
func (c *Comparison) changedSteps(m *methodComparison) []bool {
	moved := map[*Tensor]bool{}
	for _, change := range c.Report.Keys {
		moved[change.pair.new] = true
	}
	changed := slices.Clone(m.hasOtherNumbers)
	for position, step := range m.new.Steps {
		changed[position] = changed[position] || slices.ContainsFunc(step.Operands, func(operand outline.Operand) bool {
			source := m.newPlaces.Unviewed(operand)
			return source.Kind == outline.Weight && moved[c.new.Weights[source.Index]]
		})
	}
	return changed
}

// reaching marks the steps from which a path leads to an output, on which no distance is known to be negligible.
func (m *methodComparison) reaching(distances Distances, negligible float64) []bool {
	reaches := make([]bool, len(m.new.Steps))
	reaches[len(reaches)-1] = true
	for position, step := range slices.Backward(m.new.Steps) {
		if distance, isKnown := distances[step.Instruction]; isKnown && distance <= negligible {
			reaches[position] = false
		}
		for _, operand := range step.Operands {
			if operand.Kind == outline.Computed && reaches[position] {
				reaches[operand.Index] = true
			}
		}
	}
	return reaches
}

func (m *methodComparison) partingAt(oldAt, newAt int, distances Distances) *Parting {
	parting := &Parting{Place: m.newPlace(newAt), OldInstruction: m.old.Steps[oldAt].Instruction, After: []StepChange{}}
	if distance, isKnown := distances[parting.Instruction]; isKnown && distance < math.MaxFloat64 {
		parting.Relative = &distance
	}
	if position, found := unpairedSource(m.new, m.oldOf, newAt); found {
		parting.After = append(parting.After, StepChange{Change: Added, Count: 1, First: m.newPlace(position)})
	}
	if position, found := unpairedSource(m.old, m.newOf, oldAt); found {
		parting.After = append(parting.After, StepChange{Change: Dropped, Count: 1, First: m.oldPlace(position)})
	}
	return parting
}

// unpairedSource finds a step with no partner whose result another reads, perhaps through views.
func unpairedSource(method *outline.Method, partners []int, reader int) (position int, found bool) {
	for _, operand := range method.Steps[reader].Operands {
		for operand.Kind == outline.Computed {
			if partners[operand.Index] == unpaired {
				return operand.Index, true
			}
			if !method.Steps[operand.Index].IsView() {
				break
			}
			operand = method.Steps[operand.Index].Operands[0]
		}
	}
	return 0, false
}
