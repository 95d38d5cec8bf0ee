package weights

import (
	"cmp"
	"maps"
	"slices"

	"executorch_go/fault"
	"executorch_go/internal/model/lora"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
)

// MainMethod is a joint graph if there is one, and "forward" among equals. It is nil if there are no methods.
func MainMethod(p *program.Program) *program.Method {
	if len(p.Methods) == 0 {
		return nil
	}
	rank := func(method *program.Method) int {
		score := 0
		if trains(method) {
			score += 2
		}
		if method.Name == "forward" {
			score++
		}
		return score
	}
	return slices.MaxFunc(p.Methods, func(a, b *program.Method) int { return cmp.Compare(rank(a), rank(b)) })
}

// UserMethods leaves out the exporter's descriptions of joint graphs.
func UserMethods(p *program.Program) []*program.Method {
	return slices.DeleteFunc(slices.Clone(p.Methods), (*program.Method).DescribesTraining)
}

// byPrecedence lists the main method, then other joint graphs, then the rest. An earlier one has first claim to a name.
func byPrecedence(p *program.Program) []*program.Method {
	main := MainMethod(p)
	var first, joint, rest []*program.Method
	for _, method := range UserMethods(p) {
		switch {
		case method == main:
			first = append(first, method)
		case trains(method):
			joint = append(joint, method)
		default:
			rest = append(rest, method)
		}
	}
	return slices.Concat(first, joint, rest)
}

// IsDelegated reports whether any method has a delegate, which sends the whole program to ExecuTorch's runtime.
func IsDelegated(p *program.Program) bool {
	return slices.ContainsFunc(p.Methods, func(method *program.Method) bool { return len(method.Backends) > 0 })
}

// InFile adds a program's name to an error about one of its methods.
func InFile(p *program.Program, err error) error {
	return fault.CodeOf(err).Errorf("%q: %w", p.File.Source.Name(), err)
}

func nameOf(p *program.Program) string { return system.Quote(p.File.Source.Name()) }

func trains(method *program.Method) bool { return method.Training != nil }

func parameterNames(method *program.Method) []string {
	if method.Training == nil {
		return nil
	}
	return method.Training.Parameters
}

// tensors is declarations by name, in the order in which they were added.
type tensors struct {
	names  []string
	byName map[string]*program.Tensor
}

func (t *tensors) has(name string) bool { return t.byName[name] != nil }

// add keeps the first tensor of a name. A static view repeats its base's name, and comes after it.
func (t *tensors) add(name string, declared *program.Tensor) {
	if t.byName == nil {
		t.byName = map[string]*program.Tensor{}
	}
	if !t.has(name) {
		t.names = append(t.names, name)
		t.byName[name] = declared
	}
}

// where returns the tensors that pass a test.
func (t *tensors) where(passes func(name string, declared *program.Tensor) bool) *tensors {
	chosen := &tensors{}
	for _, name := range t.names {
		if passes(name, t.byName[name]) {
			chosen.add(name, t.byName[name])
		}
	}
	return chosen
}

// namedTensors lists a method's parameters, and then all else that has a name.
func namedTensors(method *program.Method) *tensors {
	named := &tensors{}
	for position, index := range method.Parameters() {
		named.add(method.Training.Parameters[position], method.Values[index].Tensor)
	}
	for _, value := range method.Values {
		if value.Tensor != nil && value.Tensor.Name != "" {
			named.add(value.Tensor.Name, value.Tensor)
		}
	}
	return named
}

// namedConstants lists the named tensors that a method does not change or train.
func namedConstants(method *program.Method) *tensors {
	parameters := setOf(parameterNames(method))
	return namedTensors(method).where(func(name string, t *program.Tensor) bool { return t.Constant() && !parameters[name] })
}

func setOf(names []string) map[string]bool {
	set := make(map[string]bool, len(names))
	for _, name := range names {
		set[name] = true
	}
	return set
}

// MayChange names the tensors that training or an adapter may set, in any method.
func MayChange(p *program.Program) map[string]bool {
	changing := map[string]bool{}
	for _, method := range UserMethods(p) {
		constants := namedConstants(method)
		for _, name := range namedTensors(method).names {
			if !constants.has(name) || lora.IsAdapterWeight(name) {
				changing[name] = true
			}
		}
		if trained := parameterNames(MainMethod(p)); len(trained) > 0 {
			if renaming, _ := FindRenaming(trained, constants.names); renaming != nil {
				maps.Copy(changing, setOf(generic.Map(trained, renaming.Apply)))
			}
		}
	}
	return changing
}
