package passes

import (
	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/attention"
	"executorch_go/internal/planner/fuse"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/system"
	"executorch_go/tensor"
)

// fuseAttention also chooses the kernels' arithmetic.
func fuseAttention(graph *ir.Graph, processor system.Processor) {
	fuse.Attention(graph)
	for node := range graph.Walk() {
		call, _ := node.Settings.(kernels.Call)
		if kernel, isAttention := call.Kernel.(*attention.Kernel); isAttention {
			kernel.InPairs = processor.DotsBFloat16() && node.Arg(0).Tensor.DType == tensor.BFloat16
		}
	}
}
