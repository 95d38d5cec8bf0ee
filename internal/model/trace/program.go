package trace

import (
	"math"
	"slices"

	"executorch_go/fault"
	"executorch_go/internal/format/ptewriter"
	"executorch_go/internal/format/pytree"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
	"executorch_go/tensor"
)

const (
	methodName = "forward"
	copiedView = "aten::view_copy.out"
	// ExecuTorch runs this one without a copy.
	sharedView = "executorch_prim::et_view.default"
)

// Program writes the joint graph as a .pte, once Next is nil.
func (t *Tracer) Program() ([]byte, error) {
	e := emitter{
		table:   newTable(),
		fit:     t.fit,
		bounds:  t.bounds,
		keys:    map[string]int{},
		viewed:  map[int]int{},
		numbers: map[formula]int{},
	}
	method := e.emit()
	if e.err != nil {
		return nil, e.err
	}
	if err := planMemory(method, e.viewed); err != nil {
		return nil, e.tooLarge()
	}
	return ptewriter.Encode(append([]*program.Method{method}, describeTraining(method)...)...), nil
}

// emitter turns the steps of a fit into values and instructions.
type emitter struct {
	*table
	fit    *fit
	bounds Shape
	// places has the index in the table for each value of the recording, and firstResult each step's first value.
	places, firstResult []int
	keys                map[string]int
	// viewed gives the tensor whose memory a view shares.
	viewed map[int]int
	// numbers holds the formulas that have been computed.
	numbers map[formula]int
	err     error
}

func (e *emitter) operation(step int) *Operation {
	return &e.fit.first.Operations[e.fit.first.Graph[step].Operation]
}

func (e *emitter) emit() *program.Method {
	recording := e.fit.first
	for step := range recording.Graph {
		e.firstResult = append(e.firstResult, len(e.places))
		e.places = append(e.places, make([]int, len(e.operation(step).Results))...)
	}
	isNeeded := e.neededSteps()
	var inputNames, parameterNames []string
	var parameters []int
	outputs, gradients := slices.Concat(recording.Results, recording.InputGradients), recording.Gradients
	// Readers take the planned tensors before the inputs for state.
	for _, role := range []Role{Constant, Parameter, Input, Computed} {
		for step := range recording.Graph {
			operation := e.operation(step)
			switch {
			case operation.Role != role:
			case role == Input:
				inputNames = append(inputNames, operation.Name)
				e.method.Inputs = append(e.method.Inputs, e.results(step)...)
			case role == Parameter:
				if gradient := take(&gradients); gradient != Unreached {
					parameterNames = append(parameterNames, operation.Name)
					parameters = append(parameters, e.stored(step))
					outputs = append(outputs, gradient)
				} else if isNeeded[step] {
					e.stored(step)
				}
			case role == Constant && isNeeded[step]:
				e.stored(step)
			case role == Computed && isNeeded[step]:
				e.instruction(step)
			}
		}
	}

	method := e.method
	method.Name = methodName
	method.Outputs = append(generic.Map(outputs, func(value int) int { return e.places[value] }), parameters...)
	method.Training = &program.Training{
		Parameters:     parameterNames,
		UserOutputs:    len(outputs) - len(parameters),
		InputGradients: len(recording.InputGradients),
	}
	call := pytree.Tree{Kind: pytree.Tuple, Children: []*pytree.Tree{pytree.Flat(pytree.Tuple, 0), pytree.Named(inputNames...)}}
	method.InputTree = call.Text()
	method.OutputTree = pytree.Named(recording.ResultNames...).Text()
	return method
}

// neededSteps marks those that an output depends on.
func (e *emitter) neededSteps() []bool {
	recording := e.fit.first
	isRead, isNeeded := make([]bool, len(e.places)), make([]bool, len(recording.Graph))
	for _, value := range slices.Concat(recording.Results, recording.InputGradients, recording.Gradients) {
		if value != Unreached {
			isRead[value] = true
		}
	}
	for position, step := range slices.Backward(recording.Graph) {
		isNeeded[position] = slices.Contains(isRead[e.firstResult[position]:][:len(e.operation(position).Results)], true)
		for _, value := range step.Reads {
			isRead[value] = isRead[value] || isNeeded[position]
		}
	}
	return isNeeded
}

// stored declares a tensor of the data files, once for each key.
func (e *emitter) stored(step int) int {
	key := e.operation(step).Name
	if _, isDeclared := e.keys[key]; !isDeclared {
		e.keys[key] = e.results(step)[0]
		declared := e.method.Values[e.keys[key]].Tensor
		declared.Name = key
		declared.External = true
	}
	e.places[e.firstResult[step]] = e.keys[key]
	return e.keys[key]
}

// results declares the tensors that a step gives.
func (e *emitter) results(step int) (places []int) {
	formulas := e.fit.graph[step]
	for _, argument := range e.operation(step).Arguments {
		formulas = formulas[len(argument.Ints):]
	}
	for position, result := range e.operation(step).Results {
		sizes := formulas[:len(result.Sizes)]
		formulas = formulas[len(sizes):]
		declared := &program.Tensor{
			Layout:  tensor.Contiguous(result.DType, generic.Map(sizes, func(size formula) int64 { return size.largest(e.bounds) })...),
			Dynamic: slices.ContainsFunc(sizes, func(size formula) bool { return !size.isConstant() }),
		}
		if result.IsAbsent {
			declared.Layout = tensor.Contiguous(result.DType, 0)
		}
		if slices.ContainsFunc(declared.Sizes, func(size int64) bool { return size > math.MaxInt32 }) {
			e.err = e.tooLarge()
		}
		places = append(places, e.add(program.Value{Kind: program.KindTensor, Tensor: declared}))
		e.places[e.firstResult[step]+position] = places[position]
	}
	return places
}

func (e *emitter) tooLarge() error {
	return fault.InvalidArgument.Errorf("a batch of %v tokens has tensors too large for a .pte to declare; "+
		"lower --max-batch or --max-length", e.bounds)
}

func (e *emitter) instruction(step int) {
	operation := e.operation(step)
	operands := generic.Map(e.fit.first.Graph[step].Reads, func(value int) int { return e.places[value] })
	source := operandSource{tensors: operands, formulas: e.fit.graph[step]}
	args := generic.Map(operation.Arguments, func(argument Argument) int { return e.argument(argument, &source) })

	results := e.results(step)
	returned := results[0]
	if operation.HasListOut || len(results) > 1 {
		returned = e.list(program.KindTensorList, results)
	}
	switch {
	case operation.Name == copiedView && e.method.Values[returned].Tensor.Dynamic:
		e.viewed[returned] = args[0]
		e.call(sharedView, append(args, returned)...)
	case operation.HasListOut:
		e.call(operation.Name, append(args, returned, returned)...)
	default:
		e.call(operation.Name, slices.Concat(args, results, []int{returned})...)
	}
}

// operandSource hands out what a step's arguments stand for, in their order.
type operandSource struct {
	tensors  []int
	formulas []formula
}

func take[T any](items *[]T) T {
	first := (*items)[0]
	*items = (*items)[1:]
	return first
}

func (e *emitter) argument(argument Argument, source *operandSource) int {
	numbers := generic.Map(argument.Ints, func(int64) int { return e.number(take(&source.formulas)) })
	member := func(isPresent bool) int {
		if !isPresent {
			return program.NoValue
		}
		return take(&source.tensors)
	}
	switch argument.Kind {
	case IntArgument:
		return numbers[0]
	case IntList:
		return e.list(program.KindIntList, numbers)
	case TensorArgument:
		return member(true)
	case TensorList:
		return e.list(program.KindTensorList, generic.Map(argument.Bools, member))
	case OptionalTensors:
		return e.list(program.KindOptionalTensorList, generic.Map(argument.Bools, member))
	}
	literal, err := argument.literal()
	if err != nil {
		e.err = err
	}
	return e.literal(literal)
}

var (
	theRows   = formula{1: {1}}
	theLength = formula{{1: 1}}
)

// number gives the value that holds a formula, and computes that from the first input's shape if none does yet.
func (e *emitter) number(f formula) int {
	if f.isConstant() {
		return e.literal(program.Value{Kind: program.KindInt, Literal: f[0][0]})
	}
	if _, isComputed := e.numbers[f]; !isComputed {
		operator, args := e.lastOperation(f)
		e.numbers[f] = e.add(program.Value{Kind: program.KindInt, Literal: int64(0)})
		e.call(operator, append(args, e.numbers[f])...)
	}
	return e.numbers[f]
}

// lastOperation splits a formula that is no constant into simpler ones, by Horner's rule.
func (e *emitter) lastOperation(f formula) (operator string, args []int) {
	withoutRows, withoutLength := formula{f[0]}, constant(f[0][0])
	switch {
	case f == theRows:
		return ops.SizeAt, []int{e.method.Inputs[0], e.number(constant(0))}
	case f == theLength:
		return ops.SizeAt, []int{e.method.Inputs[0], e.number(constant(1))}
	case withoutRows == formula{}:
		return ops.MultiplyNumbers, []int{e.number(theRows), e.number(formula{f[1]})}
	case withoutRows != f:
		return ops.AddNumbers, []int{e.number(formula{1: f[1]}), e.number(withoutRows)}
	case withoutLength == formula{}:
		return ops.MultiplyNumbers, []int{e.number(theLength), e.number(formula{{f[0][1], f[0][2]}})}
	default:
		return ops.AddNumbers, []int{e.number(formula{{0, f[0][1], f[0][2]}}), e.number(withoutLength)}
	}
}

// describeTraining gives the constant methods by which readers know a joint graph.
func describeTraining(joint *program.Method) []*program.Method {
	returning := func(name string, tree *pytree.Tree, values ...program.Value) *program.Method {
		method := &program.Method{Name: "__et_training_" + name + "_" + joint.Name, Values: values, OutputTree: tree.Text()}
		for index := range values {
			method.Outputs = append(method.Outputs, index)
		}
		return method
	}
	position := func(output int) program.Value { return program.Value{Kind: program.KindInt, Literal: int64(output)} }
	text := func(name string) program.Value { return program.Value{Kind: program.KindString, Literal: name} }
	names, first, leaf := joint.Training.Parameters, joint.Training.UserOutputs, &pytree.Tree{Kind: pytree.Leaf}
	methods := []*program.Method{
		returning("gradients_index", leaf, position(first)),
		returning("fqn", pytree.Flat(pytree.List, len(names)), generic.Map(names, text)...),
		returning("parameters_index", leaf, position(first+len(names))),
	}
	if count := joint.Training.InputGradients; count > 0 {
		methods = append(methods, returning("input_gradients", leaf, position(count)))
	}
	return methods
}
