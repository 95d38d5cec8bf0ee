// Package plan lowers a method to steps over numbered slots. It makes every decision about aliasing,
// copies, state and lifetimes, so a runner only binds operators and loops. It reads no file, and runs nothing.
// docs/internals/planner.md follows one program through it.
package plan

import (
	"executorch_go/internal/planner/lower"
	"executorch_go/internal/planner/schedule"
	"executorch_go/program"
	"executorch_go/tensor"
)

// Limits on control flow.
const (
	MaxNesting    = lower.MaxNesting
	MaxLoopPasses = lower.MaxLoopPasses
)

// Plan is plain data. A runner fills the slots, runs Setup once, and runs Steps on a copy of the table for each call.
type Plan struct {
	Slots   []Slot
	Inputs  []Input
	Outputs []Output
	Setup   []Step
	Steps   []Step
	// Static plans run the same kernels on the same shapes in every call, and read no tensor on the host.
	Static bool
}

// SlotKind says what a slot holds before the first step.
type SlotKind string

// The kinds of slot.
const (
	Temporary SlotKind = ""
	Literal   SlotKind = "literal"
	Constant  SlotKind = "constant"
	Empty     SlotKind = "empty"
	State     SlotKind = "state"
)

// Slot holds one logical value. A tensor in it may have any strides.
type Slot struct {
	Kind SlotKind
	// Literal is nil, an int64, bool, float64 or string, or a slice of the first three.
	Literal any
	// Tensor is the file's declaration, and Value its index in the method. Not every slot has one.
	Tensor *program.Tensor
	Value  int
	// Weight names the constant, parameter or buffer that the slot is or views, where the file names it.
	Weight string
	// Shared state is one tensor for all methods that have state at Tensor.Address.
	Shared    bool
	Trainable bool
	// Written state is changed by a call. A runner must give it dense, in the declared order.
	Written bool
}

// Input is where an argument goes. Scalar inputs are traced into the plan, and have no slot.
type Input struct {
	Slot int `json:"slot"`
	// Written means that a call changes the caller's tensor. A runner must give it dense, in the declared order.
	Written bool `json:"written,omitempty"`
}

// NoSlot marks an input that the plan does not read.
const NoSlot = -1

// Output is a result. It owns its memory, unless it is Live state that a runner copies on request.
type Output struct {
	Slot int  `json:"slot"`
	Live bool `json:"live,omitempty"`
}

// Kind says what a step does.
type Kind string

// The kinds of step, with their arguments.
const (
	// Operator calls the functional form of Operator, whose results are new tensors.
	Operator Kind = "operator"
	// Alias calls the view form of a *_copy Operator.
	Alias Kind = "alias"
	// Scalar computes a number.
	Scalar Kind = "scalar"
	// List gathers its arguments. With a Limit, none may have a larger magnitude.
	List Kind = "list"
	// Move binds its result to its argument.
	Move Kind = "move"
	// Reshape takes a tensor and sizes, and copies only if it must.
	Reshape Kind = "reshape"
	// Convert changes the dtype to that of the result.
	Convert Kind = "convert"
	// Copy makes a dense copy in the result's dim order.
	Copy Kind = "copy"
	// Dense is Copy, unless the tensor is already dense in that order.
	Dense Kind = "dense"
	// AppendRow takes a stack, a row and its number. At row 0 it starts a stack of Limit rows.
	// Its results are the stack and its rows so far.
	AppendRow Kind = "append_row"
	// Jump goes to Target if its argument is false or has a false element. A loop's jump goes backwards,
	// at most Limit times in a row, and frees its slots only when it falls through.
	Jump Kind = "jump"
	// Commit copies the second half of its arguments into the first half. It is the last step.
	Commit Kind = "commit"
)

// Step reads Args, sets Results, and then clears the slots in Free.
type Step struct {
	Kind     Kind   `json:"kind"`
	Operator string `json:"operator,omitempty"`
	Args     []int  `json:"args,omitempty"`
	Results  []int  `json:"results,omitempty"`
	Free     []int  `json:"free,omitempty"`
	// Spread means that the operator returns a sequence, even of one.
	Spread bool `json:"spread,omitempty"`
	// Writes lists the positions of the arguments that are changed in place.
	Writes []int `json:"writes,omitempty"`
	// Layouts are the results as declared. A dynamic result's sizes are upper bounds.
	Layouts []*tensor.Layout `json:"-"`
	// Large marks a matrix product whose right operand is worth a special kernel.
	Large  bool  `json:"large,omitempty"`
	Limit  int64 `json:"limit,omitempty"`
	Target int   `json:"target,omitempty"`
	// Instruction is the position in the file's method that the step comes from.
	Instruction int `json:"instruction"`
}

// Options adjust lowering. The zero value lowers the whole method.
type Options struct {
	// UserOutputsOnly drops a joint graph's gradients, and so its backward pass.
	UserOutputsOnly bool `json:"user_outputs_only"`
	// Writes gives the arguments that operators change in place, where their names do not say.
	Writes map[string][]int `json:"writes"`
	// Live names constants that the runner replaces with tensors that change between calls.
	Live map[string]bool `json:"live"`
}

// Lower plans a method, in time nearly linear in its size. It refuses delegates, and methods that read
// memory that nothing wrote.
func Lower(method *program.Method, options Options) (*Plan, error) {
	lowering := lower.Options{UserOutputsOnly: options.UserOutputsOnly, Writes: options.Writes, Varying: options.Live}
	scheduled, err := schedule.Method(method, schedule.Options{Options: lowering})
	if err != nil {
		return nil, err
	}
	return planOf(scheduled, method), nil
}
