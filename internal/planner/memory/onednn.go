package memory

import (
	"executorch_go/internal/kernels/product"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/system"
	"executorch_go/tensor"
)

// oneDNNBytes is what oneDNN's caches hold for the 16 shapes that the runner always leaves them.
const oneDNNBytes = 12 << 20

// reachesOneDNN is true of a 16-bit product, unless our kernels take those on the processor.
func reachesOneDNN(node *ir.Node, processor system.Processor) bool {
	isProduct := node.Op().Shape == ops.Multiplied || node.Op().Shape == ops.Routed || node.Kernel == product.ExpertsName
	if !isProduct || len(node.Results) == 0 || node.Results[0].Tensor == nil {
		return false
	}
	if kernel, isOurs := node.Settings.(*product.Kernel); isOurs && kernel.Choice.Many == product.Int8ATen {
		return true
	}
	dtype := node.Results[0].Tensor.DType
	isATens := !processor.RunsKernels || product.HasNativeArithmetic(processor, dtype)
	return isATens && (dtype == tensor.BFloat16 || dtype == tensor.Float16)
}
