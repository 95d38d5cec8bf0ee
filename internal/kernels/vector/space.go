package vector

import (
	"sync"

	"executorch_go/internal/system"
)

// Space is one thread's working memory. It is kept between kernels, so that a step makes no garbage.
type Space struct {
	memory   []float32
	used     int
	isShared bool
	// These stage what fills no whole vector, and what is loaded transposed.
	ends   [stagedRows * Lanes * halfBytes]byte
	turned [stagedRows * stagedColumns]float32
}

const (
	stagedRows    = 64
	stagedColumns = 64
)

// idle spaces are taken last in, first out, so that few of them grow large. A sync.Pool would drop and regrow them.
var idle struct {
	sync.Mutex
	spaces []*Space
}

// NewSpace returns an empty space. Release it once nothing uses its rows.
func NewSpace() *Space {
	idle.Lock()
	defer idle.Unlock()
	last := len(idle.spaces) - 1
	if last < 0 {
		return new(Space)
	}
	space := idle.spaces[last]
	idle.spaces = idle.spaces[:last]
	return space
}

var idleShared = sync.Pool{New: func() any { return &Space{isShared: true} }}

// NewSharedSpace is for what all threads of a kernel read. That grows with the operands, so it is not kept for good.
func NewSharedSpace() *Space { return idleShared.Get().(*Space) }

// Reserve makes an unused space hold that many bytes. Growing by Rows would leave as much garbage.
func (s *Space) Reserve(bytes int) {
	if count := bytes / floatBytes; count > len(s.memory) {
		s.memory = aligned(count)
	}
}

// Release gives the space back, large enough for the same work.
func (s *Space) Release() {
	if s.used > len(s.memory) {
		s.memory = aligned(s.used)
	}
	s.used = 0
	if s.isShared {
		idleShared.Put(s)
		return
	}
	idle.Lock()
	defer idle.Unlock()
	idle.spaces = append(idle.spaces, s)
}

func aligned(count int) []float32 {
	memory := make([]float32, count+Lanes)
	return memory[-system.AddressOf(memory)/floatBytes%Lanes:][:count]
}

// Rows returns a matrix that starts on a cache line, and holds anything.
// It has a vector to spare, so that an operation may start in any column.
func (s *Space) Rows(rows, columns int) Rows {
	stride := Padded(columns)
	count := rows*stride + Lanes
	s.used += count
	if s.used > len(s.memory) {
		return Rows{Data: aligned(count), Stride: stride}
	}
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
