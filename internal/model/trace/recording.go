package trace

import (
	"fmt"
	"slices"

	"executorch_go/tensor"
)

// Shape is that of a batch of tokens.
type Shape struct {
	Rows   int64 `json:"rows"`
	Length int64 `json:"length"`
}

func (s Shape) String() string { return fmt.Sprintf("%d x %d", s.Rows, s.Length) }

// Recording is what a model did with one batch.
type Recording struct {
	Operations []Operation `json:"operations"`
	// Modules has the name of each module that a step or a comparison belongs to.
	Modules []string `json:"modules"`
	// Calls are those that the model's own code made of torch. Unlike the graph, they do not depend on strides.
	Calls       []Step       `json:"calls"`
	Comparisons []Comparison `json:"comparisons"`
	// Graph has the operators of both passes. It numbers values in the order in which they are results.
	Graph []Step `json:"graph"`
	// Results are the values that the step returns, under ResultNames. All gradients are those of the first.
	Results     []int    `json:"results"`
	ResultNames []string `json:"result_names"`
	// InputGradients has one for each input that requires it. Gradients has one for each parameter, or Unreached.
	InputGradients []int `json:"input_gradients"`
	Gradients      []int `json:"gradients"`

	shape Shape
	// forms has the form of each operation.
	forms []string
}

// Unreached stands for the gradient of a parameter that the result does not depend on. It becomes a constant.
const Unreached = -1

// Step applies an operation to some values.
type Step struct {
	Operation int   `json:"operation"`
	Reads     []int `json:"reads"`
	Module    int   `json:"module"`
}

// Role says where the results of an operation come from.
type Role string

// The roles.
const (
	Computed  Role = "computed"
	Input     Role = "input"
	Parameter Role = "parameter"
	Constant  Role = "constant"
)

// Operation is a step without its operands.
type Operation struct {
	Role Role `json:"role"`
	// Name is that of an out variant, or else of the input, or the tensor's key in the data files.
	Name      string     `json:"name"`
	Arguments []Argument `json:"arguments"`
	Results   []Result   `json:"results"`
	// HasListOut means that the operator takes its results as one list.
	HasListOut bool `json:"has_list_out,omitempty"`
}

// ArgumentKind is the type of an argument.
type ArgumentKind string

// The kinds.
const (
	NoneArgument    ArgumentKind = "none"
	BoolArgument    ArgumentKind = "bool"
	IntArgument     ArgumentKind = "int"
	FloatArgument   ArgumentKind = "float"
	TextArgument    ArgumentKind = "text"
	DTypeArgument   ArgumentKind = "dtype"
	TensorArgument  ArgumentKind = "tensor"
	BoolList        ArgumentKind = "bools"
	IntList         ArgumentKind = "ints"
	FloatList       ArgumentKind = "floats"
	TensorList      ArgumentKind = "tensors"
	OptionalTensors ArgumentKind = "optional tensors"
)

// Argument has its one value, or its list of them, in the field for its type. A tensor is the step's next operand.
type Argument struct {
	Kind ArgumentKind `json:"kind"`
	// Ints and the sizes of results are all that may differ between shapes.
	Ints []int64 `json:"ints,omitempty"`
	// Bools also says which members of a list of tensors are present.
	Bools []bool `json:"bools,omitempty"`
	// Texts also has dtypes and floats, since JSON has no infinity.
	Texts []string `json:"texts,omitempty"`
}

// Result is a tensor that an operation gives.
type Result struct {
	DType tensor.DType `json:"dtype"`
	Sizes []int64      `json:"sizes"`
	// IsAbsent marks one that the operator was told to leave out.
	IsAbsent bool `json:"is_absent,omitempty"`
}

// Comparison is one that the model's code made with a size.
type Comparison struct {
	// Site names the place in the code, and which time that ran.
	Site       string `json:"site"`
	Module     int    `json:"module"`
	Difference int64  `json:"difference"`
	// Escapes means that the code made a plain number of the size, which is the Difference, and could do anything with it.
	Escapes bool `json:"escapes"`
}

// numbers lists what may differ between shapes.
func (o *Operation) numbers() (numbers []int64) {
	for _, argument := range o.Arguments {
		numbers = append(numbers, argument.Ints...)
	}
	for _, result := range o.Results {
		numbers = append(numbers, result.Sizes...)
	}
	return numbers
}

// form describes all the rest.
func (o *Operation) form() string {
	text := fmt.Append(nil, o.Role, o.Name)
	for _, argument := range o.Arguments {
		text = fmt.Appendf(text, "(%s %d %v %q)", argument.Kind, len(argument.Ints), argument.Bools, argument.Texts)
	}
	for _, result := range o.Results {
		text = fmt.Appendf(text, "(%v %d %v)", result.DType, len(result.Sizes), result.IsAbsent)
	}
	return string(text)
}

// track picks one of the two sequences of a recording.
type track func(*Recording) []Step

func calls(r *Recording) []Step { return r.Calls }
func graph(r *Recording) []Step { return r.Graph }

// requireAlike fails unless two recordings have the same steps, but for their numbers.
func (t track) requireAlike(a, b *Recording) error {
	// Where one has a step that the other lacks, that step is in the module at fault.
	if len(t(a)) < len(t(b)) {
		a, b = b, a
	}
	longer, shorter := t(a), t(b)
	for position, step := range longer {
		isAlike := position < len(shorter) &&
			a.forms[step.Operation] == b.forms[shorter[position].Operation] &&
			slices.Equal(step.Reads, shorter[position].Reads)
		if !isAlike {
			return a.misfit(step.Module, "computes otherwise for a batch of %v tokens than for one of %v", a.shape, b.shape)
		}
	}
	return nil
}
