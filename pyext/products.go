package pyext

import (
	"executorch_go/internal/foreign"
	"executorch_go/matmul"
	"executorch_go/pyext/internal/openmp"
	"executorch_go/tensor"
)

// InstructionSet names the matrix kernels of this processor, if it has any.
func InstructionSet() (string, error) {
	return answer(func() (any, error) { return matmul.InstructionSet(), nil })
}

// ChooseProvider says who should compute a product.
func ChooseProvider(dtype int, rows, depth, width int, transposed bool) (string, error) {
	return answer(func() (any, error) { return matmul.Choose(tensor.DType(dtype), rows, depth, width, transposed), nil })
}

// Multiply sets float32 y, rows × width, to float32 x, rows × depth, times a weight that is stored
// as depth × width or transposed.
func Multiply(y, x, weight uintptr, dtype int, rows, depth, width int, transposed bool, gompParallel uintptr, threads int) (string, error) {
	return answer(func() (any, error) {
		w, multiply := matmul.Weight{DType: tensor.DType(dtype), Rows: depth, Columns: width}, matmul.Multiply
		if w.Data = foreign.Slice[byte](weight, int64(depth*width)*w.DType.Size()); transposed {
			w.Rows, w.Columns, multiply = width, depth, matmul.MultiplyTransposed
		}
		return nil, multiply(foreign.Slice[float32](y, int64(rows*width)), foreign.Slice[float32](x, int64(rows*depth)), rows, w,
			openmp.Team(gompParallel, threads))
	})
}
