package weights

import (
	"executorch_go/internal/planner/ops"
	"executorch_go/program"
)

// Step is an instruction with the values that it names.
type Step struct {
	program.Instruction
	values []program.Value
}

// Steps lists a method's calls of kernels.
func Steps(method *program.Method) (steps []Step) {
	for _, instruction := range method.Instructions {
		if instruction.Call == program.CallKernel && len(instruction.Args) > 0 {
			steps = append(steps, Step{Instruction: instruction, values: method.Values})
		}
	}
	return steps
}

// Arg is null past the last argument.
func (s Step) Arg(position int) program.Value {
	if position >= len(s.Args) {
		return program.Value{}
	}
	return s.values[s.Args[position]]
}

// ResultIndex is the place of its result among the method's values.
func (s Step) ResultIndex() int { return s.Args[len(s.Args)-1] }

// Result is nil unless that is a tensor.
func (s Step) Result() *program.Tensor { return s.values[s.ResultIndex()].Tensor }

// DropoutRate is 0 for any other operator, and for dropout that is off.
func (s Step) DropoutRate() float64 {
	if s.Operator != ops.Dropout || s.Arg(2).Literal != true {
		return 0
	}
	rate, _ := s.Arg(1).Literal.(float64)
	return rate
}
