package program

import "slices"

// markDynamicInts finds the inputs that were exported as dynamic ints. The exporter declares them as None, but they are
// read, which an input that really is None never is: the graph has a None of its own in its place.
func (m *Method) markDynamicInts() {
	isNone := func(index int) bool { return m.Values[index].Kind == KindNull }
	if !slices.ContainsFunc(m.Inputs, isNone) {
		return
	}
	isRead := map[int]bool{}
	read := func(indices []int) {
		for _, index := range indices {
			isRead[index] = true
		}
	}
	read(m.Outputs)
	for _, instruction := range m.Instructions {
		read(instruction.Args)
	}
	for _, value := range m.Values {
		if value.Kind == KindIntList {
			read(value.Items)
		}
	}
	for _, index := range m.Inputs {
		if isNone(index) && isRead[index] {
			m.Values[index] = Value{Kind: KindInt}
		}
	}
}

// IsDynamicInt reports whether the value is an input that may be any int. Other scalar inputs were fixed at export.
func (v Value) IsDynamicInt() bool { return v.Kind == KindInt && v.Literal == nil }
