package memory

import (
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
	"executorch_go/matmul"
	"executorch_go/tensor"
)

// oneDNNBytes is what oneDNN's caches hold for the 16 shapes that the runner always leaves them.
const oneDNNBytes = 12 << 20

// choose is replaced by tests, whose results must not depend on the processor.
var choose = matmul.Choose

// reachesOneDNN is true of a 16-bit product, unless our kernels take those on this processor.
func reachesOneDNN(node *ir.Node) bool {
	isProduct := node.Op().Shape == ops.Multiplied || node.Kernel == ops.PackedProductKernel
	if !isProduct || len(node.Results) == 0 || node.Results[0].Tensor == nil {
		return false
	}
	const large = 4096
	dtype := node.Results[0].Tensor.DType
	return (dtype == tensor.BFloat16 || dtype == tensor.Float16) && choose(dtype, large, large, large, false) != matmul.Ours
}
