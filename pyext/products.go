package pyext

import (
	"executorch_go/internal/system"
	"executorch_go/matmul"
	"executorch_go/pyext/internal/openmp"
)

// InstructionSet names the matrix kernels of this processor, if it has any.
func InstructionSet() (string, error) {
	return answer(func() (string, error) { return matmul.InstructionSet(), nil })
}

// Multiply sets float32 y, rows × width, to float32 x, rows × depth, times a weight that is stored
// as depth × width or transposed. It takes no message, since every step may call it many times.
func Multiply(y, x, weight uintptr, dtype string, rows, depth, width int, transposed bool, openmpEntry uintptr, threads int) (string, error) {
	return answer(func() (nothing, error) {
		w := matmul.Weight{Rows: depth, Columns: width}
		if err := w.DType.UnmarshalText([]byte(dtype)); err != nil {
			return nil, err
		}
		w.Data = system.SliceAt[byte](weight, int64(depth*width)*w.DType.Size())
		multiply := matmul.Multiply
		if transposed {
			w.Rows, w.Columns = width, depth
			multiply = matmul.MultiplyTransposed
		}
		result := system.SliceAt[float32](y, int64(rows*width))
		left := system.SliceAt[float32](x, int64(rows*depth))
		return nil, multiply(result, left, rows, w, openmp.Team(openmpEntry, threads))
	})
}
