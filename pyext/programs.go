package pyext

import (
	"slices"
	"strconv"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/format/pytree"
	"executorch_go/internal/model/weights"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
	"executorch_go/tensor"
)

// mayBeLiteral has at most one field set. Floats travel as text, since JSON has no infinity and no NaN.
type mayBeLiteral struct {
	Plain  any `json:"plain,omitempty" py:"Any"`
	Floats any `json:"floats,omitempty" py:"str | list[str]"`
}

func describeLiteral(literal any) mayBeLiteral {
	text := func(number float64) string { return strconv.FormatFloat(number, 'g', -1, 64) }
	switch literal := literal.(type) {
	case float64:
		return mayBeLiteral{Floats: text(literal)}
	case []float64:
		return mayBeLiteral{Floats: generic.Map(literal, text)}
	default:
		return mayBeLiteral{Plain: literal}
	}
}

// valueMessage is a value as a method declares it.
type valueMessage struct {
	mayBeLiteral
	Kind      string         `json:"kind"`
	Name      string         `json:"name,omitempty"`
	Layout    *tensor.Layout `json:"layout,omitempty"`
	Stored    *rangeMessage  `json:"stored,omitempty"`
	Bytes     int64          `json:"nbytes,omitempty"`
	Planned   bool           `json:"planned,omitempty"`
	Dynamic   bool           `json:"dynamic,omitempty"`
	Unbounded bool           `json:"unbounded,omitempty"`
	Constant  bool           `json:"constant,omitempty"`
	Device    string         `json:"device,omitempty"`
}

func describeValue(value program.Value) valueMessage {
	if value.Tensor == nil {
		return valueMessage{mayBeLiteral: describeLiteral(value.Literal), Kind: value.Kind.String()}
	}
	return describeTensor(value.Tensor)
}

func describeTensor(t *program.Tensor) valueMessage {
	return valueMessage{
		Kind:      program.KindTensor.String(),
		Name:      t.Name,
		Layout:    &t.Layout,
		Stored:    describeRange(t.Stored),
		Bytes:     t.Bytes(),
		Planned:   t.MemoryPlanned(),
		Dynamic:   t.Dynamic,
		Unbounded: t.Unbounded,
		Constant:  t.Constant(),
		Device:    t.Device,
	}
}

type methodMessage struct {
	Number     int              `json:"number"`
	Name       string           `json:"name"`
	Inputs     []valueMessage   `json:"inputs"`
	Outputs    []valueMessage   `json:"outputs"`
	Signature  pytree.Signature `json:"signature"`
	Attributes []valueMessage   `json:"attributes,omitempty"`
	External   []valueMessage   `json:"external"`
	Blobs      []blobMessage    `json:"blobs,omitempty"`
	// MutableInputs are those that the method may write to, as far as that shows without lowering it.
	MutableInputs     []int            `json:"mutable_inputs,omitempty"`
	Operators         map[string]int   `json:"operators"`
	Backends          []string         `json:"backends,omitempty"`
	Instructions      int              `json:"instructions"`
	ArenaBytes        int64            `json:"arena_bytes"`
	FrozenElements    int64            `json:"frozen_elements"`
	Trains            bool             `json:"trains"`
	Parameters        []string         `json:"parameters,omitempty"`
	DescribesTraining bool             `json:"describes_training"`
	KeepsState        bool             `json:"keeps_state"`
	Caches            []weights.Cache  `json:"caches,omitempty"`
	Lookups           []weights.Lookup `json:"lookups,omitempty"`
	// The outputs are the user's, then a gradient for each parameter, and then the parameters.
	UserOutputs    int `json:"user_outputs"`
	FirstParameter int `json:"first_parameter"`
}

type blobMessage struct {
	Key  string `json:"key"`
	Size int64  `json:"size"`
}

func describeMethod(number int, method *program.Method) methodMessage {
	describeAt := func(index int) valueMessage { return describeValue(method.Values[index]) }
	message := methodMessage{
		Number:            number,
		Name:              method.Name,
		Inputs:            generic.Map(method.Inputs, describeAt),
		Outputs:           generic.Map(method.Outputs, describeAt),
		Signature:         pytree.SignatureOf(method),
		External:          generic.Map(program.ExternalTensors(method), describeTensor),
		Blobs:             generic.Map(method.Blobs, func(blob program.Blob) blobMessage { return blobMessage(blob) }),
		KeepsState:        weights.KeepsState(method),
		Caches:            weights.CachesOf(method),
		Lookups:           weights.LookupsOf(method),
		MutableInputs:     mutableInputs(method),
		Operators:         map[string]int{},
		Backends:          slices.Compact(slices.Sorted(slices.Values(method.Backends))),
		Instructions:      len(method.Instructions),
		ArenaBytes:        method.ArenaBytes,
		FrozenElements:    method.FrozenElements(),
		Trains:            method.Training != nil,
		DescribesTraining: method.DescribesTraining(),
	}
	if message.Trains {
		message.Parameters = method.Training.Parameters
	}
	message.FirstParameter = len(message.Outputs) - len(message.Parameters)
	message.UserOutputs = message.FirstParameter - len(message.Parameters)
	for position := range message.Outputs {
		if len(method.Instructions) > 0 {
			message.Outputs[position].mayBeLiteral = mayBeLiteral{} // known only by running
		}
	}
	for _, value := range method.Values {
		if value.Tensor != nil && value.Tensor.Name != "" {
			message.Attributes = append(message.Attributes, describeTensor(value.Tensor))
		}
	}
	for _, instruction := range method.Instructions {
		if instruction.Call == program.CallKernel {
			message.Operators[instruction.Operator]++
		}
	}
	return message
}

// mutableInputs goes by the exporter's rule that the inputs which a method mutates are among its outputs.
func mutableInputs(method *program.Method) (positions []int) {
	isOutput := map[int]bool{}
	for _, index := range method.Outputs {
		isOutput[index] = true
	}
	for position, index := range method.Inputs {
		if t := method.Values[index].Tensor; t != nil && !t.Planned() && isOutput[index] {
			positions = append(positions, position)
		}
	}
	return positions
}

type bundledCase struct {
	Method   string         `json:"method"`
	Inputs   []valueMessage `json:"inputs"`
	Expected []valueMessage `json:"expected"`
}

func describeCase(c program.TestCase) bundledCase {
	return bundledCase{Method: c.Method, Inputs: generic.Map(c.Inputs, describeValue), Expected: generic.Map(c.Expected, describeValue)}
}

type programMessage struct {
	Range   rangeMessage    `json:"range"`
	Methods []methodMessage `json:"methods,omitempty"`
	// Main is absent if there are no methods.
	Main      *string       `json:"main"`
	Delegated bool          `json:"delegated"`
	Cases     []bundledCase `json:"cases"`
}

// OpenProgram verifies a .pte or a .bpte.
func (api) OpenProgram(into handle, file *source, bundled bool) (message programMessage, err error) {
	bundle := &program.Bundle{}
	if bundled {
		bundle, err = program.OpenBundle(file)
	} else {
		bundle.Program, err = program.Open(file)
	}
	if err != nil {
		return message, err
	}
	p := bundle.Program
	into.hold(p)
	message = programMessage{Range: *describeRange(p.File), Delegated: weights.IsDelegated(p), Cases: generic.Map(bundle.Cases, describeCase)}
	for number, method := range p.Methods {
		message.Methods = append(message.Methods, describeMethod(number, method))
	}
	if main := weights.MainMethod(p); main != nil {
		message.Main = &main.Name
	}
	return message, nil
}

// CheckData fails with every key that some methods, given by number, need and a map lacks.
func (api) CheckData(p *program.Program, data *datamap.Map, numbers []int) error {
	chosen := generic.Map(numbers, func(number int) *program.Method { return p.Methods[number] })
	if err := program.CheckData(data, chosen...); err != nil {
		return fault.CodeOf(err).Errorf("the data does not fit %q:\n%w", p.File.Source.Name(), err)
	}
	return nil
}
