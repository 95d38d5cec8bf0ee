package program

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"executorch_go/internal/format/numbers"
)

// bufferArena is where share_mutable_buffers puts the buffers of every method.
const bufferArena = 2

// markSharedArena sets SharedArena if the methods look as share_mutable_buffers leaves them.
// No flag in the file says so, and a user's own memory plan may use the same arena for anything.
func markSharedArena(methods []*Method) error {
	var planned []*Method
	for _, method := range methods {
		// A constant method has no memory plan.
		if len(method.arenaSizes) > 1 {
			planned = append(planned, method)
		}
	}
	var buffers []*Tensor
	certain := false
	for _, method := range planned {
		if len(method.arenaSizes) != bufferArena+1 || method.arenaSizes[bufferArena] != planned[0].arenaSizes[bufferArena] {
			return nil
		}
		own, onlyBuffers := method.buffersApart()
		if !onlyBuffers {
			return nil
		}
		for _, buffer := range own {
			buffers = append(buffers, buffer.Tensor)
			// Without the option, a buffer that a method only reads would be a constant.
			certain = certain || !buffer.assigned
		}
	}
	shared, err := agree(buffers, certain)
	if shared {
		for _, method := range planned {
			method.SharedArena = bufferArena
		}
	}
	return err
}

type plannedBuffer struct {
	*Tensor
	assigned bool
}

// buffersApart returns the tensors of the buffer arena, less their views. It reports whether that arena holds
// all the method's buffers, and nothing else.
func (m *Method) buffersApart() (buffers []plannedBuffer, apart bool) {
	notBuffers, assigned := m.valuesByUse()
	byOffset := map[int64]plannedBuffer{}
	for index, value := range m.Values {
		t := value.Tensor
		if t == nil || !t.Planned() || t.Count() == 0 {
			continue
		}
		if t.Address.Arena != bufferArena {
			// Only weights and buffers come before the inputs.
			if assigned[index] && len(m.Inputs) > 0 && index < m.Inputs[0] {
				return nil, false
			}
			continue
		}
		if _, isView := byOffset[t.Address.Offset]; isView {
			continue
		}
		if notBuffers[index] {
			return nil, false
		}
		byOffset[t.Address.Offset] = plannedBuffer{Tensor: t, assigned: assigned[index]}
	}
	return slices.Collect(maps.Values(byOffset)), true
}

// valuesByUse finds the inputs, parameters and kernel results, and the values that in-place operators assign.
func (m *Method) valuesByUse() (notBuffers, assigned map[int]bool) {
	notBuffers, assigned = map[int]bool{}, map[int]bool{}
	for _, index := range m.Inputs {
		notBuffers[index] = true
	}
	for _, index := range m.Parameters() {
		notBuffers[index] = true
	}
	for _, instruction := range m.Instructions {
		if instruction.Call != CallKernel || len(instruction.Args) == 0 {
			continue
		}
		name, _, _ := strings.Cut(instruction.Operator, ".")
		if strings.HasSuffix(name, "_") {
			assigned[instruction.Args[0]] = true
			continue
		}
		returned := instruction.Args[len(instruction.Args)-1]
		if notBuffers[returned] {
			continue
		}
		notBuffers[returned] = true
		for _, index := range m.Values[returned].Items {
			notBuffers[index] = true
		}
	}
	return notBuffers, assigned
}

// agree reports whether the buffers of all methods fit one arena: those that overlap are the same buffer,
// and a name has one place. If it is certain that they are shared, only their names must agree.
func agree(buffers []*Tensor, certain bool) (bool, error) {
	slices.SortStableFunc(buffers, func(a, b *Tensor) int { return cmp.Compare(a.Address.Offset, b.Address.Offset) })
	var first *Tensor
	named := map[string]bool{}
	for _, buffer := range buffers {
		if first != nil && buffer.Address.Offset < first.Address.Offset+first.Bytes() {
			if certain && (buffer.Address != first.Address || buffer.Name == first.Name) {
				continue
			}
			if same, err := sameBuffer(first, buffer); !same {
				return false, err
			}
			continue
		}
		if buffer.Name != "" && named[buffer.Name] {
			return false, nil
		}
		first = buffer
		named[buffer.Name] = true
	}
	return true, nil
}

func sameBuffer(a, b *Tensor) (bool, error) {
	if a.Address != b.Address || a.Name != b.Name || a.DType != b.DType || a.Count() != b.Count() {
		return false, nil
	}
	// The exporter may store first values for only some methods, or for each method anew.
	if a.Stored.Source == nil || b.Stored.Source == nil {
		return true, nil
	}
	return numbers.SameBytes(a.Stored, b.Stored)
}
