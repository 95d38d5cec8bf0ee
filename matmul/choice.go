package matmul

import "executorch_go/tensor"

// Suits reports whether this package beats PyTorch's own kernels on a product.
func Suits(dtype tensor.DType, rows, depth, width int, transposed bool) bool {
	return active != nil && active.dot[dtype] != nil && rows > 0 && min(depth, width) >= 64
}
