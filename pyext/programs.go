package pyext

import (
	"slices"
	"strconv"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/schema"
	"executorch_go/program"
	"executorch_go/pyext/internal/handles"
	"executorch_go/tensor"
)

// wireValue describes a value. Floats travel as text under "floats", since JSON has no infinity and no NaN.
type wireValue struct {
	Kind    string         `json:"kind,omitempty"`
	Literal any            `json:"literal,omitempty"`
	Floats  any            `json:"floats,omitempty"`
	Layout  *tensor.Layout `json:"layout,omitempty"`
	Range   *wireRange     `json:"range,omitempty"`
	Name    string         `json:"name,omitempty"`
}

func wireLiteral(kind string, literal any) wireValue {
	text := func(number float64) string { return strconv.FormatFloat(number, 'g', -1, 64) }
	switch literal := literal.(type) {
	case float64:
		return wireValue{Kind: kind, Floats: text(literal)}
	case []float64:
		return wireValue{Kind: kind, Floats: schema.Collect(len(literal), func(i int) string { return text(literal[i]) })}
	}
	return wireValue{Kind: kind, Literal: literal}
}

// wireDeclared is a value as a method declares it.
type wireDeclared struct {
	wireValue
	Code      int8  `json:"code"`
	Bytes     int64 `json:"bytes"`
	Planned   bool  `json:"planned"`
	Dynamic   bool  `json:"dynamic"`
	Unbounded bool  `json:"unbounded"`
	Constant  bool  `json:"constant"`
}

func describeValue(value program.Value) wireDeclared {
	t := value.Tensor
	if t == nil {
		return wireDeclared{wireValue: wireLiteral(value.Kind.String(), value.Literal)}
	}
	declared := wireDeclared{
		wireValue: wireValue{Kind: value.Kind.String(), Layout: &t.Layout, Name: t.Name},
		Code:      int8(t.DType), Bytes: t.Bytes(), Planned: t.MemoryPlanned(), Dynamic: t.Dynamic, Unbounded: t.Unbounded,
		Constant: t.Constant(),
	}
	if t.Stored.Source != nil {
		declared.Range = toWire(t.Stored)
	}
	return declared
}

func describeValues(values []program.Value) []wireDeclared {
	return schema.Collect(len(values), func(i int) wireDeclared { return describeValue(values[i]) })
}

func describeMethod(method *program.Method) map[string]any {
	pick := func(indices []int) []program.Value {
		return schema.Collect(len(indices), func(i int) program.Value { return method.Values[indices[i]] })
	}
	outputs := pick(method.Outputs)
	for i := range outputs {
		outputs[i].Literal = nil // known only by running
	}
	// The exporter lists the inputs that a method mutates among its outputs.
	mutable := []int{}
	for position, index := range method.Inputs {
		if t := method.Values[index].Tensor; t != nil && !t.Planned() && slices.Contains(method.Outputs, index) {
			mutable = append(mutable, position)
		}
	}
	var attributes, external []program.Value
	for _, value := range method.Values {
		if value.Tensor != nil && value.Tensor.Name != "" {
			attributes = append(attributes, value)
		}
	}
	for _, t := range program.ExternalTensors(method) {
		external = append(external, program.Value{Kind: program.KindTensor, Tensor: t})
	}
	operators := map[string]int{}
	for _, instruction := range method.Instructions {
		if instruction.Call == program.CallKernel {
			operators[instruction.Operator]++
		}
	}
	return map[string]any{
		"name": method.Name, "inputs": describeValues(pick(method.Inputs)), "outputs": describeValues(outputs),
		"attributes": describeValues(attributes), "external": describeValues(external),
		"operators": operators, "backends": append([]string{}, slices.Compact(slices.Sorted(slices.Values(method.Backends)))...),
		"instructions": len(method.Instructions), "arena_bytes": method.ArenaBytes, "frozen": method.FrozenElements(),
		"mutable_inputs": mutable, "training": method.Training, "describes_training": method.DescribesTraining(),
	}
}

// OpenProgram verifies a .pte or a .bpte, and returns the program's range, methods and test cases.
func OpenProgram(into, handle int64, bundled bool) (string, error) {
	return answer(func() (any, error) {
		bundle, err := &program.Bundle{}, error(nil)
		if bundled {
			bundle, err = program.OpenBundle(handles.Get[*source](handle))
		} else {
			bundle.Program, err = program.Open(handles.Get[*source](handle))
		}
		if err != nil {
			return nil, err
		}
		p := bundle.Program
		handles.Hold(into, p)
		return map[string]any{
			"methods": schema.Collect(len(p.Methods), func(i int) any { return describeMethod(p.Methods[i]) }),
			"cases": schema.Collect(len(bundle.Cases), func(i int) any {
				c := bundle.Cases[i]
				return map[string]any{"method": c.Method, "inputs": describeValues(c.Inputs), "expected": describeValues(c.Expected)}
			}),
			"range": toWire(p.File),
		}, nil
	})
}

// CheckData fails with every key that some methods, given by number, need and a map lacks.
func CheckData(handle, data int64, methods string) (string, error) {
	return answerRequest(methods, func(numbers []int) (any, error) {
		p := handles.Get[*program.Program](handle)
		chosen := schema.Collect(len(numbers), func(i int) *program.Method { return p.Methods[numbers[i]] })
		if err := program.CheckData(handles.Get[*datamap.Map](data), chosen...); err != nil {
			return nil, fault.CodeOf(err).Errorf("the data does not fit %q:\n%w", p.File.Source.Name(), err)
		}
		return nil, nil
	})
}
