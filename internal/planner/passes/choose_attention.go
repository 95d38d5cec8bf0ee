package passes

import (
	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/attention"
	"executorch_go/internal/planner/fuse"
	"executorch_go/internal/planner/ir"
	"executorch_go/tensor"
)

// fuseAttention also chooses the kernels' arithmetic.
func fuseAttention(graph *ir.Graph, runner Runner) {
	fuse.Attention(graph, runner.Tiles)
	for node := range graph.Walk() {
		call, _ := node.Settings.(kernels.Call)
		if kernel, isAttention := call.Kernel.(*attention.Kernel); isAttention {
			kernel.InPairs = runner.Processor.DotsBFloat16() && node.Arg(0).Tensor.DType == tensor.BFloat16
		}
	}
}
