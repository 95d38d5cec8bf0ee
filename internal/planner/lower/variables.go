package lower

import (
	"maps"
	"slices"

	"executorch_go/internal/planner/ir"
)

// variables holds the graph's value for each of the file's, and can undo what a branch or a loop did to them.
type variables struct {
	// current is nil for a variable that is not set, and for a static view that follows its base.
	current []*ir.Value
	changes []change
}

type change struct {
	index  int
	before *ir.Value
}

// newVariable adds one that the file does not have.
func (v *variables) newVariable(first *ir.Value) int {
	v.current = append(v.current, first)
	return len(v.current) - 1
}

func (v *variables) set(index int, value *ir.Value) {
	v.changes = append(v.changes, change{index: index, before: v.current[index]})
	v.current[index] = value
}

// mark is a point that undo can go back to.
func (v *variables) mark() int { return len(v.changes) }

// undo returns the last value of each variable that was set since a mark, and gives it back its old one.
func (v *variables) undo(mark int) map[int]*ir.Value {
	last := map[int]*ir.Value{}
	for _, change := range slices.Backward(v.changes[mark:]) {
		if last[change.index] == nil {
			last[change.index] = v.current[change.index]
		}
		v.current[change.index] = change.before
	}
	v.changes = v.changes[:mark]
	return last
}

func sortedKeys[Value any](byIndex map[int]Value) []int { return slices.Sorted(maps.Keys(byIndex)) }
