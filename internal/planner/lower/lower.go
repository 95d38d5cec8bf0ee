package lower

import (
	"fmt"

	"executorch_go/fault"
	"executorch_go/internal/planner/ir"
	"executorch_go/program"
)

// Options adjust lowering. The zero value lowers the whole method.
type Options struct {
	// UserOutputsOnly drops a joint graph's gradients and parameters from the outputs.
	UserOutputsOnly bool
	// Writes gives the arguments that operators change in place, by their schemas. It is not needed for common ones.
	Writes map[string][]int
	// Varying names the constants that the runner replaces with tensors that change between calls.
	Varying map[string]bool
}

// Method builds a graph, in time nearly linear in the method's size. It refuses delegates, and methods that read
// memory that nothing wrote.
func Method(method *program.Method, options Options) (*ir.Graph, error) {
	b, err := newBuilder(method, options)
	if err == nil {
		err = b.build()
	}
	if err != nil {
		return nil, cannotRun(method, err)
	}
	return b.graph, nil
}

// State returns what a graph of the method would have in its State, without building the rest.
func State(method *program.Method, writes map[string][]int) ([]*ir.Value, error) {
	b, err := newBuilder(method, Options{Writes: writes})
	if err != nil {
		return nil, cannotRun(method, err)
	}
	return b.graph.State, nil
}

func cannotRun(method *program.Method, cause error) error {
	code := fault.CodeOf(cause)
	if code == fault.Internal {
		code = fault.InvalidProgram
	}
	return code.Errorf("method %q cannot run: %w", method.Name, cause)
}

func atInstruction(position int, operator string, err error) error {
	return fmt.Errorf("instruction %d (%q): %w", position, operator, err)
}
