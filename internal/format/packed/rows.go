package packed

import (
	"iter"
	"runtime"
	"sync/atomic"

	"executorch_go/internal/system/generic"
	"executorch_go/internal/system/parallel"
)

// bytesPerThread is enough work to be worth one more.
const bytesPerThread = 64 << 10

// RowMaker works out one row.
type RowMaker func(dst []byte, row int) error

// Rows reads rows that are worked out on demand, on all cores.
type Rows struct {
	// Length is that of a row, in bytes.
	Length int
	// NewMaker is called for each thread, so a maker may have buffers.
	NewMaker func() RowMaker
}

// ReadAt implements io.ReaderAt, for a caller that stays within the rows that there are.
func (r Rows) ReadAt(dst []byte, offset int64) (int, error) {
	first := int(offset) / r.Length
	count := generic.DivideUp(int(offset)+len(dst), r.Length) - first
	threads := min(runtime.GOMAXPROCS(0), 1+len(dst)/bytesPerThread)
	var failure atomic.Pointer[error]
	err := parallel.Share(parallel.Goroutines(threads), count, func(own iter.Seq[int]) {
		makeRow, made := r.NewMaker(), make([]byte, r.Length)
		for task := range own {
			if err := makeRow(made, first+task); err != nil {
				failure.Store(&err)
				return
			}
			start := (first+task)*r.Length - int(offset)
			copy(dst[max(start, 0):], made[max(-start, 0):])
		}
	})
	if failed := failure.Load(); failed != nil {
		err = *failed
	}
	if err != nil {
		return 0, err
	}
	return len(dst), nil
}
