package program

import (
	"fmt"
	"slices"
)

// refuseDynamicInts finds the inputs that were exported as dynamic ints. The exporter declares them as None, but they
// are read, which an input that really is None never is: the graph has a None of its own in its place.
func (m *Method) refuseDynamicInts() error {
	isNone := func(index int) bool { return m.Values[index].Kind == KindNull }
	if !slices.ContainsFunc(m.Inputs, isNone) {
		return nil
	}
	isRead := m.readValues()
	for position, index := range m.Inputs {
		if isNone(index) && isRead[index] {
			return fmt.Errorf("input %d was exported as a dynamic int, and the file lacks the range that its graph is "+
				"right for; export it as a tensor, or with a fixed value", position)
		}
	}
	return nil
}

func (m *Method) readValues() map[int]bool {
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
	return isRead
}
