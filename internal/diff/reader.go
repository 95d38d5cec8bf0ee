package diff

import (
	"bytes"
	"context"
	"errors"
	"io"
	"iter"
	"runtime"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/system/parallel"
	"executorch_go/tensor"
)

const (
	chunkElements = 1 << 16
	// Each thread has buffers of 2 MiB at most, and more would not read faster.
	mostThreads = 8
)

// Work lets the caller stop a comparison, and see how far it is.
type Work struct {
	Context context.Context
	// Advance is told of the bytes of each weight that is done with. It may be called from any thread.
	Advance func(bytes int64)
}

// each shares numbered tasks among threads.
func (w Work) each(count int, task func(r *reader, number int) error) error {
	failures := make([]error, count)
	team := parallel.Goroutines(min(runtime.GOMAXPROCS(0), mostThreads))
	err := parallel.Share(team, count, func(own iter.Seq[int]) {
		r := &reader{context: w.Context}
		for number := range own {
			if failures[number] = task(r, number); failures[number] != nil {
				return
			}
		}
	})
	for _, failure := range failures {
		if failure != nil {
			return failure
		}
	}
	return err
}

// elements is a tensor in row-major order. A blob counts as bytes.
type elements struct {
	data  io.ReaderAt
	dtype tensor.DType
	count int64
}

// elementsOf reads a tensor of another order whole, since reordering needs random access.
func elementsOf(t *Tensor) (elements, error) {
	if t.Layout == nil {
		return elements{data: t.Data, dtype: tensor.Uint8, count: t.Size}, nil
	}
	ordered := elements{data: t.Data, dtype: t.Layout.DType, count: t.Layout.Count()}
	if t.Layout.IsContiguous() {
		return ordered, nil
	}
	stored := make([]byte, t.Layout.Bytes())
	strides := t.Layout.Strides()
	for dim := range strides {
		strides[dim] *= ordered.dtype.Size()
	}
	ordered.data = tensor.Strided{Layout: tensor.Contiguous(ordered.dtype, t.Layout.Sizes...), Memory: stored, ByteStrides: strides}
	return ordered, readFull(t.Data, stored, 0)
}

func readFull(data io.ReaderAt, dst []byte, offset int64) error {
	count, err := data.ReadAt(dst, offset)
	switch {
	case count == len(dst):
		return nil
	case errors.Is(err, io.EOF):
		return io.ErrUnexpectedEOF
	default:
		return err
	}
}

// reader belongs to one thread. It has a buffer for each side of a comparison.
type reader struct {
	context  context.Context
	old, new buffer
}

type buffer struct {
	stored []byte
	values []float64
}

// read takes up to a count of elements from a place on.
func (b *buffer) read(from elements, start, count int64) error {
	b.stored = resized(b.stored, int(min(count, from.count-start)*from.dtype.Size()))
	return readFull(from.data, b.stored, start*from.dtype.Size())
}

func (b *buffer) decode(dtype tensor.DType) []float64 {
	b.values = resized(b.values, len(b.stored)/int(dtype.Size())*numbers.Parts(dtype))
	numbers.Decode(b.values, b.stored, dtype)
	return b.values
}

func resized[Item any](items []Item, length int) []Item {
	if cap(items) < length {
		return make([]Item, length)
	}
	return items[:length]
}

// sideBySide fills both buffers with each chunk in turn, for as long as visit returns true.
func (r *reader) sideBySide(before, after elements, visit func() bool) (reachedEnd bool, err error) {
	for start := int64(0); start < before.count; start += chunkElements {
		err := errors.Join(r.context.Err(), r.old.read(before, start, chunkElements), r.new.read(after, start, chunkElements))
		if err != nil || !visit() {
			return false, err
		}
	}
	return true, nil
}

func (r *reader) sameBytes(before, after elements) (bool, error) {
	if before.dtype != after.dtype || before.count != after.count {
		return false, nil
	}
	return r.sideBySide(before, after, func() bool { return bytes.Equal(r.old.stored, r.new.stored) })
}
