package lower

import (
	"slices"

	"executorch_go/program"
)

// DynamicInts lists the positions of the inputs that were exported as dynamic ints. The exporter declares them as None,
// but they are read, which an input that really is None never is: the graph has a None of its own in its place.
func DynamicInts(method *program.Method) (positions []int) {
	isNone := func(index int) bool { return method.Values[index].Kind == program.KindNull }
	if !slices.ContainsFunc(method.Inputs, isNone) {
		return nil
	}
	isRead := readValues(method)
	for position, index := range method.Inputs {
		if isNone(index) && isRead[index] {
			positions = append(positions, position)
		}
	}
	return positions
}

func readValues(method *program.Method) map[int]bool {
	isRead := map[int]bool{}
	read := func(indices []int) {
		for _, index := range indices {
			isRead[index] = true
		}
	}
	read(method.Outputs)
	for _, instruction := range method.Instructions {
		read(instruction.Args)
	}
	for _, value := range method.Values {
		if value.Kind == program.KindIntList {
			read(value.Items)
		}
	}
	return isRead
}
