package weights

import (
	"cmp"
	"slices"
	"strings"

	"executorch_go/program"
)

// TrainingMode is what a method does that a module in evaluation mode would not. A graph has the mode of its export.
type TrainingMode struct {
	// Dropout can be left out of a plan.
	Dropout bool `json:"dropout"`
	// Fixed describes the first other such step. It is "" if there is none.
	Fixed string `json:"fixed"`
}

const batchNorm = "normalizes by the batch's own statistics"

// TrainingModeOf leaves out noise that is no mask, which evaluation mode does not stop either.
func TrainingModeOf(method *program.Method) (mode TrainingMode) {
	uniform := map[int]bool{}
	for _, step := range Steps(method) {
		name, _, _ := strings.Cut(strings.TrimPrefix(step.Operator, "aten::"), ".")
		if name == "rand" || name == "rand_like" {
			uniform[step.ResultIndex()] = true
		}
		mode.Dropout = mode.Dropout || step.DropoutRate() > 0
		mode.Fixed = cmp.Or(mode.Fixed, fixedStep(name, step, uniform[step.Args[0]]))
	}
	// Batch norm that was decomposed still shows in its buffers.
	if slices.ContainsFunc(method.Values, isRunningMean) {
		mode.Fixed = batchNorm
	}
	return mode
}

func fixedStep(name string, step Step, readsUniformNoise bool) string {
	bound := step.Arg(1).Tensor
	comparesWithNumber := slices.Contains([]string{"lt", "le", "gt", "ge"}, name) && (bound == nil || bound.Count() == 1)
	const runningMean, trains = 3, 5
	switch {
	case name == "bernoulli", readsUniformNoise && comparesWithNumber:
		return "draws a random mask, as dropout of whole channels or paths does"
	case strings.Contains(name, "native_batch_norm") && step.Arg(runningMean).Tensor != nil && step.Arg(trains).Literal == true:
		return batchNorm
	default:
		return ""
	}
}

func isRunningMean(value program.Value) bool {
	return value.Tensor != nil && !value.Tensor.Constant() && strings.HasSuffix(value.Tensor.Name, "running_mean")
}
