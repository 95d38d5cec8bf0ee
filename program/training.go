package program

import (
	"fmt"
	"strings"
)

// The exporter describes a joint graph in constant methods, named after it.
const (
	trainingPrefix = "__et_training_"
	namesPrefix    = trainingPrefix + "fqn_"
	// This one is our own.
	inputGradientsPrefix = trainingPrefix + "input_gradients_"
)

// Training is the layout of a joint graph's outputs: the user's, a gradient for each parameter, then the parameters.
type Training struct {
	Parameters  []string `json:"parameters"`
	UserOutputs int      `json:"user_outputs"`
	// InputGradients counts the last of the user's outputs, which are the gradients of inputs.
	InputGradients int `json:"input_gradients,omitempty"`
}

// trainingLayout counts back from the end. The positions in the file are too high when the model mutates buffers.
func (p *Program) trainingLayout(method *Method) (*Training, error) {
	names := p.byName[namesPrefix+method.Name]
	if names == nil {
		return nil, nil
	}
	count := len(names.Outputs)
	training := &Training{Parameters: make([]string, count), UserOutputs: len(method.Outputs) - 2*count}
	if training.UserOutputs < 0 {
		return nil, fmt.Errorf("its %d outputs cannot hold %d gradients and parameters", len(method.Outputs), count)
	}
	if counted := p.byName[inputGradientsPrefix+method.Name]; counted != nil && len(counted.Outputs) == 1 {
		count, _ := counted.Values[counted.Outputs[0]].Literal.(int64)
		if count < 0 || count > int64(training.UserOutputs) {
			return nil, fmt.Errorf("%d of its %d user outputs cannot be gradients", count, training.UserOutputs)
		}
		training.InputGradients = int(count)
	}
	seen := map[string]bool{}
	for i, index := range names.Outputs {
		name, isText := names.Values[index].Literal.(string)
		gradient := method.Values[method.Outputs[training.UserOutputs+i]].Tensor
		parameter := method.Values[method.Outputs[training.UserOutputs+count+i]].Tensor
		if !isText || gradient == nil || parameter == nil {
			return nil, fmt.Errorf("trainable parameter %d lacks a name, a gradient or a tensor", i)
		}
		if err := checkNames(name); err != nil {
			return nil, err
		}
		if seen[name] {
			return nil, fmt.Errorf("two trainable parameters are named %q", name)
		}
		training.Parameters[i], seen[name] = name, true
	}
	return training, nil
}

// Parameter returns the index of the value that holds a training method's parameter.
func (m *Method) Parameter(position int) int {
	return m.Outputs[len(m.Outputs)-len(m.Training.Parameters)+position]
}

// Parameters returns the indices of the values that hold the method's parameters, if it has any.
func (m *Method) Parameters() []int {
	if m.Training == nil {
		return nil
	}
	return m.Outputs[len(m.Outputs)-len(m.Training.Parameters):]
}

// DescribesTraining reports whether the method is the exporter's description of a joint graph.
func (m *Method) DescribesTraining() bool { return strings.HasPrefix(m.Name, trainingPrefix) }

// FrozenElements counts the elements of the method's constants. Scalars, which are mostly lifted
// literals, do not count, and neither do views. Unnamed constants with equal bytes count once.
func (m *Method) FrozenElements() int64 {
	type identity struct {
		name   string
		offset int64
	}
	seen, total := map[identity]bool{}, int64(0)
	// With alloc_graph_input=False, parameters are stored as constants are.
	for _, index := range m.Parameters() {
		t := m.Values[index].Tensor
		seen[identity{t.Name, t.Stored.Offset}] = t.Constant()
	}
	for _, value := range m.Values {
		if t := value.Tensor; t != nil && t.Constant() && len(t.Sizes) > 0 {
			if key := (identity{t.Name, t.Stored.Offset}); !seen[key] {
				seen[key], total = true, total+t.Count()
			}
		}
	}
	return total
}
