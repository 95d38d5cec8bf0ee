package lower

import (
	"slices"

	"executorch_go/program"
)

// Call is an instruction with its arguments and results told apart. Those are indices into the method's values.
type Call struct {
	Args, Results []int
	// Written has the arguments that are changed in place.
	Written []int
}

// Dataflow is what lowering reads of a method before it builds any node.
type Dataflow struct {
	// Calls has one for each instruction. That of an instruction which does nothing is empty.
	Calls []Call
	// Bases takes each static view to the value that it shows.
	Bases map[int]int
}

// DataflowOf also takes methods that cannot be lowered: those with delegates, or that read memory that nothing wrote.
func DataflowOf(method *program.Method) (*Dataflow, error) {
	reader := newCallReader(method, nil)
	reader.takesDelegates = true
	calls, err := reader.readAll()
	if err != nil {
		return nil, cannotRun(method, err)
	}
	flow := &Dataflow{Bases: map[int]int{}}
	for _, c := range calls {
		described := Call{Args: c.args, Results: c.results}
		for _, position := range c.writes {
			described.Written = append(described.Written, c.args[position])
		}
		flow.Calls = append(flow.Calls, described)
	}
	usages, _ := classify(method, calls)
	for index, u := range usages {
		if u.role == roleView {
			flow.Bases[index] = u.base
		}
	}
	return flow, nil
}

// readDelegate has to guess where the outputs start, since the file does not say: after the last known value.
func (r *callReader) readDelegate(args []int) call {
	first := len(args)
	for ; first > 0; first-- {
		index := args[first-1]
		t := r.method.Values[index].Tensor
		if t == nil || t.HasContents() || r.isSet[index] || slices.Contains(r.method.Inputs, index) {
			break
		}
	}
	return call{kind: callOperator, op: r.lookup(""), args: args[:first], results: args[first:]}
}
