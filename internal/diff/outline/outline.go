// Package outline describes what a method computes, apart from how its file is laid out, so that two can be compared.
//
// Golden files store outlines as JSON, so the names and the meaning of the fields must stay.
package outline

import (
	"errors"
	"fmt"

	"executorch_go/internal/planner/ops"
)

// Method is the outline of one.
type Method struct {
	Name      string `json:"name"`
	Signature []Fact `json:"signature"`
	// Steps ends with the Return.
	Steps []Step `json:"steps"`
}

// Fact is one line of a signature, such as what "input 0" is.
type Fact struct {
	What string `json:"what"`
	Text string `json:"text"`
}

// The steps that are no operator of the file's. A delegate has its backend's name.
const (
	Move   = "move"
	Jump   = "jump"
	Return = "return"
)

// Step is an instruction.
type Step struct {
	Instruction int       `json:"instruction"`
	Operator    string    `json:"operator"`
	Operands    []Operand `json:"operands,omitempty"`
	// Results has their dtypes and shapes.
	Results string `json:"results,omitempty"`
}

// IsView reports whether the step only rearranges or converts its first operand.
func (s Step) IsView() bool {
	switch ops.Lookup(s.Operator).Form {
	case ops.Identity, ops.View, ops.Regroup, ops.Trim, ops.Reshape:
		return len(s.Operands) > 0
	default:
		return false
	}
}

// Kind says where an operand comes from.
type Kind string

// The kinds.
const (
	// Literal is written out in Text. A constant with one element and no name counts as one.
	Literal Kind = "literal"
	// Input has its position for Index.
	Input Kind = "input"
	// Weight is any tensor or blob that outlasts a call. Text is its name, if it has one.
	Weight Kind = "weight"
	// Computed is result number Result of the step at Index.
	Computed Kind = "computed"
)

// Operand is an argument, or a member of a list of tensors.
type Operand struct {
	Kind   Kind   `json:"kind"`
	Index  int    `json:"index,omitempty"`
	Result int    `json:"result,omitempty"`
	Text   string `json:"text,omitempty"`
	// ViewedAs is the layout of a static view.
	ViewedAs string `json:"viewed_as,omitempty"`
}

// Check holds a stored outline to what Read gives. The weights are numbered up to a count.
func (m *Method) Check(weights int) error {
	if len(m.Steps) == 0 {
		return errors.New("a method has no steps")
	}
	for position, step := range m.Steps {
		limits := map[Kind]int{Computed: position, Weight: weights}
		for _, operand := range step.Operands {
			if limit, isLimited := limits[operand.Kind]; isLimited && (operand.Index < 0 || operand.Index >= limit) {
				return fmt.Errorf("step %d has an operand that does not exist", position)
			}
		}
	}
	return nil
}
