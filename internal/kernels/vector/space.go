package vector

import (
	"sync"
	"sync/atomic"
	"weak"

	"executorch_go/internal/system"
)

// Space is one thread's working memory. It is kept between kernels, so that a step makes no garbage.
type Space struct {
	memory []float32
	used   int
	// home is where it goes back to, or nil for a shared one.
	home *Spaces
	// These stage what fills no whole vector, and what is loaded transposed.
	ends   [stagedRows * Lanes * halfBytes]byte
	turned [stagedRows * stagedColumns]float32
}

const (
	stagedRows    = 64
	stagedColumns = 64
)

// Spaces are the idle ones for a kind of work. They are taken last in, first out, so that few of them grow large.
// A sync.Pool would drop and regrow them, and keep one for each of Go's processors.
type Spaces struct {
	mutex sync.Mutex
	idle  []*Space
}

// Take returns an empty space. Release it once nothing uses its rows.
func (s *Spaces) Take() *Space {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	last := len(s.idle) - 1
	if last < 0 {
		return &Space{home: s}
	}
	space := s.idle[last]
	s.idle = s.idle[:last]
	return space
}

func (s *Spaces) put(space *Space) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.idle = append(s.idle, space)
}

var ofThreads Spaces

// NewSpace takes one for a thread of a kernel.
func NewSpace() *Space { return ofThreads.Take() }

var lastShared atomic.Pointer[weak.Pointer[Space]]

// NewSharedSpace is for what all threads of a kernel read. That grows with the operands, so the collector may free it.
func NewSharedSpace() *Space {
	if last := lastShared.Swap(nil); last != nil {
		if space := last.Value(); space != nil {
			return space
		}
	}
	return new(Space)
}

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
	if s.home == nil {
		lastShared.Store(new(weak.Make(s)))
		return
	}
	s.home.put(s)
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
