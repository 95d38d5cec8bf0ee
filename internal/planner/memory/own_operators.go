package memory

import (
	"slices"

	"executorch_go/internal/kernels/product"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
)

// demand is what a step of ours that loops over ATen's operators takes.
type demand struct {
	operations float64
	scratch    usage
}

const (
	floatBytes = 4
	// These follow _engine/operators/recurrence.py and experts.py.
	chunkTokens, spanTokens = 64, 16 * 64
	expertRowsAtOnce        = 512
	// About how many tensors of a chunk's size are alive at once.
	forwardTensors, backwardTensors = 16, 32
)

// demandOf is nil for any other node, and for one whose shapes make no sense.
func demandOf(node *ir.Node) func(ir.Measure) demand {
	switch {
	case node.Operator == ops.Recurrence, node.Operator == ops.RecurrenceBackward:
		return recurrenceDemand(node)
	case node.Operator == ops.ExpertProduct, node.Kernel == product.ExpertsName, node.Operator == ops.ExpertWeightGradient:
		return expertDemand(node)
	default:
		return nil
	}
}

func recurrenceDemand(node *ir.Node) func(ir.Measure) demand {
	key, value := node.Arg(1).Shape(), node.Arg(2).Shape()
	if len(key) != 4 || len(value) != 4 {
		return nil
	}
	isBackward := node.Operator == ops.RecurrenceBackward
	return func(measure ir.Measure) demand {
		rows, length, heads := float64(measure(value[0])), float64(measure(value[1])), float64(measure(value[2]))
		depth, width := float64(measure(key[3])), float64(measure(value[3]))
		operations := rows * length * heads * (6*depth*width + 4*chunkTokens*(depth+width))
		states, tensors := 2.0, float64(forwardTensors)
		if isBackward {
			operations *= 4
			states, tensors = 4+min(length, spanTokens)/chunkTokens+length/spanTokens, backwardTensors
		}
		elements := heads * (states*depth*width + tensors*chunkTokens*max(depth, width, chunkTokens))
		return demand{operations: operations, scratch: usage{other: bytesOf(elements)}}
	}
}

func expertDemand(node *ir.Node) func(ir.Measure) demand {
	if len(node.Results) != 1 {
		return nil
	}
	x, choices, other := node.Arg(0), node.Arg(1), node.Results[0]
	if node.Operator == ops.ExpertWeightGradient {
		other, choices = node.Arg(1), node.Arg(2)
	}
	if slices.Min([]int{x.Rank(), choices.Rank(), other.Rank()}) < 2 {
		return nil
	}
	sumsApart := node.Operator != ops.ExpertWeightGradient && other.Rank() == 2 && other.Tensor.DType.Size() < floatBytes
	settings, _ := node.Settings.(*product.Experts)
	return func(measure ir.Measure) demand {
		last := func(value *ir.Value) int64 { return measure(value.Shape()[value.Rank()-1]) }
		tokens, depth, width := float64(measure(choices.Shape()[0])), float64(last(x)), float64(last(other))
		rows := tokens * float64(last(choices))
		// The gathered rows, the result of each block, those joined, and that in float32.
		d := demand{operations: 2 * rows * depth * width}
		d.scratch.other = bytesOf(min(tokens, expertRowsAtOnce) * (depth + 2*width))
		if sumsApart {
			d.scratch.pooled = bytesOf(tokens * width)
		}
		if settings != nil {
			d.scratch.pooled += bytesOf(min(tokens, expertRowsAtOnce) * 2 * width)
			d.scratch.pooled += settings.Products[0].Choice.Many.Scratch(expertRowsAtOnce, last(x), last(other))
		}
		return d
	}
}

func bytesOf(floats float64) int64 { return int64(min(floats*floatBytes, mostBytes)) }
