package matmul

import "executorch_go/tensor"

// Provider is who should compute a product.
type Provider string

// The providers.
const (
	Ours   Provider = "ours"
	OneDNN Provider = "onednn"
	ATen   Provider = "aten"
)

// processor holds what the choice depends on.
type processor struct {
	kernels bool
	// nativeBFloat16 and nativeFloat16 mean that oneDNN multiplies these types without widening them.
	nativeBFloat16, nativeFloat16 bool
	// beatsMKL means that our kernels win even where arithmetic is the limit.
	beatsMKL bool
}

// The thresholds come from benchmarks/products.py.
const (
	// Narrower weights are mostly edge, which has no vector kernel.
	narrowest = 64
	// Smaller weights stay in cache, where the stock kernels do as well.
	uncachedElements = 1 << 20
	memoryBoundRows  = 64
	// Native 16-bit arithmetic is several times faster, so memory stops being its limit sooner.
	nativeMemoryBoundRows = 16
)

// Choose picks a provider for rows × depth by depth × width, from shapes and the processor alone.
func Choose(dtype tensor.DType, rows, depth, width int, transposed bool) Provider {
	return thisProcessor().choose(dtype, rows, depth, width, transposed)
}

func (p processor) choose(dtype tensor.DType, rows, depth, width int, transposed bool) Provider {
	if !p.kernels || rows == 0 || min(depth, width) < narrowest {
		return ATen
	}
	large := depth*width >= uncachedElements
	switch {
	case dtype == tensor.BFloat16 && p.nativeBFloat16, dtype == tensor.Float16 && p.nativeFloat16:
		if large && rows <= nativeMemoryBoundRows {
			return Ours
		}
	case dtype == tensor.BFloat16, dtype == tensor.Float16:
		return Ours
	case dtype != tensor.Float32 || !large:
	case rows > memoryBoundRows && transposed:
		return OneDNN
	case rows <= memoryBoundRows || p.beatsMKL:
		return Ours
	}
	return ATen
}
