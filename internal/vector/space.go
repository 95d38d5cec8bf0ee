package vector

import (
	"sync"

	"executorch_go/internal/foreign"
)

// Space is one thread's working memory. It is kept between kernels, so that a step makes no garbage.
type Space struct {
	memory []float32
	used   int
	// These stage what fills no whole vector, and what is loaded transposed.
	ends   [stagedRows * Lanes * halfBytes]byte
	turned [stagedRows * stagedColumns]float32
}

const (
	stagedRows    = 64
	stagedColumns = 64
)

var spaces = sync.Pool{New: func() any { return new(Space) }}

// NewSpace returns an empty space. Release it once nothing uses its rows.
func NewSpace() *Space { return spaces.Get().(*Space) }

// Release gives the space back.
func (s *Space) Release() {
	s.used = 0
	spaces.Put(s)
}

// Rows returns a matrix that starts on a cache line, and holds anything.
// It has a vector to spare, so that an operation may start in any column.
func (s *Space) Rows(rows, columns int) Rows {
	stride := Padded(columns)
	count := rows*stride + Lanes
	if s.used+count > len(s.memory) {
		// Earlier rows keep the old memory. Next time, all will fit in the new.
		s.memory = make([]float32, s.used+count+count/4+Lanes)
		s.memory = s.memory[-foreign.Address(s.memory)/floatBytes%Lanes:]
	}
	s.used += count
	return Rows{Data: s.memory[s.used-count : s.used], Stride: stride}
}

// Bytes is memory for a tensor.
func (s *Space) Bytes(count int) []byte {
	return s.Rows(1, (count+floatBytes-1)/floatBytes).asStored().Data[:count]
}

// Zeros is Rows, cleared.
func (s *Space) Zeros(rows, columns int) Rows {
	zeros := s.Rows(rows, columns)
	clear(zeros.Data)
	return zeros
}

// Number is one value, for every row of ByRow.
func (s *Space) Number(value float32) Rows {
	number := s.Zeros(0, 0)
	number.Data[0] = value
	return number
}
