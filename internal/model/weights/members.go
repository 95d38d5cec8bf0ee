// Package weights decides which of a program's tensors are constant, state, trainable or shared, and under which names.
// It also fits adapters and other exports to those names.
package weights

import (
	"fmt"
	"slices"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/format/numbers"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/lower"
	"executorch_go/internal/system"
	"executorch_go/loader"
	"executorch_go/program"
	"executorch_go/tensor"
)

// Key is what a runner keeps a tensor under between calls. Values of any method that have one key are one tensor.
type Key string

// KeyOf gives the key of a method's state, or of a constant that varies.
func KeyOf(method *program.Method, value *ir.Value) Key {
	switch {
	case value.Origin == ir.Constant:
		return constantKey(value.Kept.Name)
	case value.Kept.Shared:
		return Key(fmt.Sprintf("shared at %d", value.Tensor.Address.Offset))
	default:
		return Key(fmt.Sprintf("value %d of %q", value.Kept.Index, method.Name))
	}
}

func constantKey(name string) Key { return Key(fmt.Sprintf("constant %q", name)) }

// Member is a parameter or a buffer of a model: one entry of its state dict.
type Member struct {
	// Name is stored in users' checkpoints, so the way it is made must not change.
	Name      string
	Layout    tensor.Layout
	Trainable bool
	// Trained is true of a buffer that the main method changes as it trains.
	Trained bool
	// Aliases are the names of the constants that it stands in for, in other methods or in data files.
	Aliases []string
	// Keys lists all that a runner must fill with it.
	Keys []Key
	// Start is where the files hold its first value. If they hold none, Source is nil and it starts as zeros.
	Start loader.Range `json:"-"`
}

// Model is a program seen as one module, whose methods share their weights.
type Model struct {
	Members []*Member
	// Blind lists the methods that compute with weights of their own, and name none of the trained ones.
	Blind []string

	program *program.Program
	data    *datamap.Map
	byName  map[string]*Member
	byKey   map[Key]*Member
}

// Describe finds a program's members. writes is as in lower.Options.
func Describe(p *program.Program, data *datamap.Map, writes map[string][]int) (*Model, error) {
	m := &Model{program: p, data: data, byName: map[string]*Member{}, byKey: map[Key]*Member{}}
	methods := byPrecedence(p)
	if IsDelegated(p) {
		if slices.ContainsFunc(methods, trains) {
			return nil, fault.NotSupported.Errorf("%s trains through a delegate, whose weights only ExecuTorch's runtime "+
				"holds; use _load_for_executorch_for_training", nameOf(p))
		}
		return m, nil
	}
	for position, method := range methods {
		state, err := lower.State(method, writes)
		if err != nil {
			return nil, InFile(p, err)
		}
		if err := m.shareRenamed(method); err != nil {
			return nil, err
		}
		if err := m.collect(method, state, position == 0); err != nil {
			return nil, err
		}
	}
	for _, member := range m.Members {
		for _, alias := range member.Aliases {
			member.Keys = append(member.Keys, constantKey(alias))
		}
	}
	m.findBlindMethods(methods)
	return m, nil
}

// Varying names the constants that members stand in for.
func (m *Model) Varying() map[string]bool {
	names := map[string]bool{}
	for _, member := range m.Members {
		for _, alias := range member.Aliases {
			names[alias] = true
		}
	}
	return names
}

func (m *Model) add(member *Member, key Key) {
	member.Keys = []Key{key}
	m.Members = append(m.Members, member)
	m.byName[member.Name] = member
	m.byKey[key] = member
}

func (m *Model) collect(method *program.Method, state []*ir.Value, isMain bool) error {
	parameters := setOf(parameterNames(method))
	unnamed := 0
	for _, value := range state {
		key, name := KeyOf(method, value), value.Kept.Name
		if m.byKey[key] != nil {
			continue
		}
		start, err := StartOf(value, m.data)
		if err != nil {
			return err
		}
		member := &Member{Name: name, Layout: value.Tensor.Layout, Trainable: value.Kept.Trainable, Start: start}
		if member.Trainable {
			if err := m.addParameter(method, member, key); err != nil {
				return err
			}
			continue
		}
		member.Trained = isMain && trains(method)
		switch {
		case name == "":
			member.Name = fmt.Sprintf("_state.%s.%d", method.Name, unnamed)
			unnamed++
		case m.byName[name] != nil || parameters[name]:
			member.Name = fmt.Sprintf("_state.%s.%s", method.Name, name)
		case member.Trained:
			// Other methods read a buffer that training updates, such as running statistics, as a constant.
			member.Aliases = []string{name}
		}
		if m.byName[member.Name] != nil {
			return fault.InvalidProgram.Errorf("%s has two buffers named %s", nameOf(m.program), system.Quote(member.Name))
		}
		m.add(member, key)
	}
	return nil
}

func (m *Model) addParameter(method *program.Method, parameter *Member, key Key) error {
	earlier := m.byName[parameter.Name]
	if earlier == nil {
		parameter.Aliases = []string{parameter.Name}
		m.add(parameter, key)
		return nil
	}
	same, err := numbers.SameBytes(earlier.Start, parameter.Start)
	if err != nil {
		return err
	}
	if !same || !earlier.Trainable {
		return fault.NotSupported.Errorf("method %s and an earlier one each train another %s, and a module has one "+
			"parameter for a name; use _load_for_executorch_for_training", system.Quote(method.Name), system.Quote(parameter.Name))
	}
	earlier.Keys = append(earlier.Keys, key)
	return nil
}

// shareRenamed lets a method that was exported under another wrapper see the trained weights.
func (m *Model) shareRenamed(method *program.Method) error {
	named := namedTensors(method)
	var trained []string
	for _, member := range m.Members {
		if member.Trainable {
			trained = append(trained, member.Name)
		}
	}
	if len(trained) == 0 || trains(method) || slices.ContainsFunc(trained, named.has) {
		return nil
	}
	renaming, _ := FindRenaming(trained, named.names) // an ambiguous one is none
	if renaming == nil {
		return nil
	}
	// Equal first values tell the same weights from a look-alike, such as a teacher's.
	for _, name := range trained {
		if same, err := m.startsAs(m.byName[name], named.byName[renaming.Apply(name)]); !same {
			return err
		}
	}
	for _, member := range m.Members {
		if alias := renaming.Apply(member.Name); len(member.Aliases) > 0 && named.has(alias) {
			member.Aliases = append(member.Aliases, alias)
		}
	}
	return nil
}

func (m *Model) startsAs(member *Member, other *program.Tensor) (bool, error) {
	if !other.HasContents() || member.Start.Source == nil {
		return false, nil
	}
	stored, err := other.Locate(m.data)
	if err != nil {
		return false, err
	}
	return numbers.SameBytes(member.Start, stored)
}

func (m *Model) findBlindMethods(methods []*program.Method) {
	var trained []string
	for _, member := range m.Members {
		if member.Trainable {
			trained = append(trained, member.Aliases...)
		}
	}
	for _, method := range methods {
		if len(trained) == 0 || trains(method) || len(method.Instructions) == 0 || method.FrozenElements() == 0 {
			continue
		}
		if !slices.ContainsFunc(trained, namedTensors(method).has) {
			m.Blind = append(m.Blind, method.Name)
		}
	}
}

// StartOf says where the files hold a kept value's contents. Its Source is nil if they hold none.
func StartOf(value *ir.Value, data *datamap.Map) (loader.Range, error) {
	if value.Origin == ir.Empty || !value.Tensor.HasContents() {
		return loader.Range{}, nil
	}
	return value.Tensor.Locate(data)
}

// PackedIn returns the matrix that a tensor is packed as in some data, or nil.
func PackedIn(data *datamap.Map, declared *program.Tensor) *packed.Matrix {
	if !declared.External {
		return nil
	}
	stored, _ := declared.Locate(data) // a misfit is reported when the data is checked
	return packed.At(stored)
}
