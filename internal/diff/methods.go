package diff

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	"executorch_go/internal/diff/outline"
)

// MethodChange is a method that differs. Only one that both sides have has the lists.
type MethodChange struct {
	Name      string          `json:"name"`
	Change    Change          `json:"change"`
	Signature []FactChange    `json:"signature"`
	Operators []OperatorCount `json:"operators"`
	Numbers   []*NumberChange `json:"numbers"`
	Steps     []*StepChange   `json:"steps"`
}

// FactChange has an empty side if only the other has the fact.
type FactChange struct {
	What string `json:"what"`
	Old  string `json:"old"`
	New  string `json:"new"`
}

// OperatorCount is how often each side calls an operator.
type OperatorCount struct {
	Operator string `json:"operator"`
	Old      int    `json:"old"`
	New      int    `json:"new"`
}

// NumberChange stands for all steps of one operator in which one literal became another.
type NumberChange struct {
	Old   string       `json:"old"`
	New   string       `json:"new"`
	Role  outline.Role `json:"role"`
	Count int          `json:"count"`
	First Place        `json:"first"`
}

// What happens to steps, besides being added and dropped.
const (
	// Reshaped steps give another dtype or shape.
	Reshaped Change = "reshaped"
	// Rewired steps read other values.
	Rewired Change = "rewired"
)

// StepChange stands for several steps. Added or dropped ones have one for each operator.
type StepChange struct {
	Change Change `json:"change"`
	Count  int    `json:"count"`
	// First is in the old method for dropped steps, and else in the new one.
	First Place `json:"first"`
}

func compareFacts(before, after []outline.Fact) []FactChange {
	changes := []FactChange{}
	positions := map[string]int{}
	for _, fact := range before {
		positions[fact.What] = len(changes)
		changes = append(changes, FactChange{What: fact.What, Old: fact.Text})
	}
	for _, fact := range after {
		if position, wasThere := positions[fact.What]; wasThere {
			changes[position].New = fact.Text
		} else {
			changes = append(changes, FactChange{What: fact.What, New: fact.Text})
		}
	}
	return slices.DeleteFunc(changes, func(change FactChange) bool { return change.Old == change.New })
}

func newMethodChange(name string, change Change) MethodChange {
	return MethodChange{
		Name: name, Change: change,
		Signature: []FactChange{}, Operators: []OperatorCount{}, Numbers: []*NumberChange{}, Steps: []*StepChange{},
	}
}

func (c MethodChange) isEmpty() bool { return len(c.Signature)+len(c.Numbers)+len(c.Steps) == 0 }

// methodComparison goes through the steps of two methods.
type methodComparison struct {
	*alignment
	change MethodChange
	// weightPairs has the weights that paired steps read in the same place, if one of the two has no name.
	weightPairs []weightPair
	// hasOtherNumbers is for the new method's steps.
	hasOtherNumbers []bool

	numbers map[[3]string]*NumberChange
	steps   map[[2]string]*StepChange
}

type weightPair struct {
	old, new int
	place    Place
}

// compareMethods takes a test of whether two weights have to be paired by their place.
func compareMethods(before, after *outline.Method, lackName func(old, now int) bool) *methodComparison {
	c := &methodComparison{
		alignment:       align(before, after),
		change:          newMethodChange(after.Name, Changed),
		hasOtherNumbers: make([]bool, len(after.Steps)),
		numbers:         map[[3]string]*NumberChange{},
		steps:           map[[2]string]*StepChange{},
	}
	c.change.Signature = compareFacts(before.Signature, after.Signature)
	c.countOperators()
	for position, partner := range c.oldOf {
		if partner == unpaired {
			c.noteStep(Added, c.newPlace(position))
		} else {
			c.compareSteps(partner, position, lackName)
		}
	}
	for position, partner := range c.newOf {
		if partner == unpaired {
			c.noteStep(Dropped, c.oldPlace(position))
		}
	}
	slices.SortStableFunc(c.change.Numbers, func(a, b *NumberChange) int { return cmp.Compare(b.rank(), a.rank()) })
	return c
}

// rank puts sizes and other lists last.
func (n *NumberChange) rank() int {
	if n.Role != "" {
		return 2
	}
	if _, err := strconv.ParseFloat(n.New, 64); err == nil {
		return 1
	}
	return 0
}

func (c *methodComparison) countOperators() {
	counts := map[string]OperatorCount{}
	add := func(method *outline.Method, old, now int) {
		for _, step := range method.Steps {
			count := counts[step.Operator]
			counts[step.Operator] = OperatorCount{Operator: step.Operator, Old: count.Old + old, New: count.New + now}
		}
	}
	add(c.old, 1, 0)
	add(c.new, 0, 1)
	for _, operator := range slices.Sorted(maps.Keys(counts)) {
		if count := counts[operator]; count.Old != count.New {
			c.change.Operators = append(c.change.Operators, count)
		}
	}
}

func (c *methodComparison) compareSteps(oldAt, newAt int, lackName func(old, now int) bool) {
	old, now := c.old.Steps[oldAt], c.new.Steps[newAt]
	isReshaped, isRewired := old.Results != now.Results, len(old.Operands) != len(now.Operands)
	for number := range min(len(old.Operands), len(now.Operands)) {
		was, is := old.Operands[number], now.Operands[number]
		isReshaped = isReshaped || was.ViewedAs != is.ViewedAs && was.Kind == is.Kind && !c.isReplaced(was, is)
		switch {
		case c.isReplaced(was, is):
		case was.Kind != is.Kind:
			isRewired = true
		case was.Kind == outline.Literal && was.Text != is.Text:
			c.noteNumber(was.Text, is.Text, newAt, number)
		case was.Kind == outline.Weight && lackName(was.Index, is.Index):
			c.weightPairs = append(c.weightPairs, weightPair{old: was.Index, new: is.Index, place: c.newPlace(newAt)})
		case was.Kind == outline.Weight:
			isRewired = isRewired || was.Text != is.Text
		case was.Kind == outline.Computed:
			isRewired = isRewired || c.newOf[was.Index] != is.Index || was.Result != is.Result
		case was.Kind == outline.Input:
			isRewired = isRewired || was.Index != is.Index
		}
	}
	if isReshaped {
		c.noteStep(Reshaped, c.newPlace(newAt))
	}
	if isRewired {
		c.noteStep(Rewired, c.newPlace(newAt))
	}
}

// isReplaced reports whether an operand comes from a step that was added or dropped, which is listed already.
func (c *methodComparison) isReplaced(was, is outline.Operand) bool {
	return was.Kind == outline.Computed && c.newOf[was.Index] == unpaired || is.Kind == outline.Computed && c.oldOf[is.Index] == unpaired
}

func (c *methodComparison) noteNumber(old, now string, position, operand int) {
	c.hasOtherNumbers[position] = true
	key := [3]string{c.new.Steps[position].Operator, old, now}
	if c.numbers[key] == nil {
		c.numbers[key] = &NumberChange{Old: old, New: now, Role: c.newPlaces.RoleOf(position, operand), First: c.newPlace(position)}
		c.change.Numbers = append(c.change.Numbers, c.numbers[key])
	}
	c.numbers[key].Count++
}

func (c *methodComparison) noteStep(change Change, place Place) {
	key := [2]string{string(change)}
	if change == Added || change == Dropped {
		key[1] = place.Operator
	}
	if c.steps[key] == nil {
		c.steps[key] = &StepChange{Change: change, First: place}
		c.change.Steps = append(c.change.Steps, c.steps[key])
	}
	c.steps[key].Count++
}
