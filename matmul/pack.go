package matmul

import (
	"sync"

	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
)

// tileVectors is how many vectors of the weight a kernel takes in each step.
const tileVectors = 4

// rowTile is the rows of x that one kernel call covers, interleaved in the order that it reads them.
type rowTile struct {
	first, rows int
	packed      []float32
}

// scratch keeps its buffers between products, so that a step makes no garbage.
var scratch = sync.Pool{New: func() any { return new([]float32) }}

// borrow returns count floats that start on a cache line, and a function that gives them back.
func borrow(count int) ([]float32, func()) {
	const line = 16
	buffer := scratch.Get().(*[]float32)
	if len(*buffer) < count+line {
		*buffer = make([]float32, count+line)
	}
	skip := int(-system.AddressOf(*buffer) / 4 % line)
	return (*buffer)[skip : skip+count], func() { scratch.Put(buffer) }
}

// pack splits x into tiles of nearly equal height, and interleaves each tile's rows in runs of the given length.
func (p *product) pack(into []float32, depth, run int) []rowTile {
	tiles := make([]rowTile, generic.DivideUp(p.rows, len(p.kernels)))
	for i := range tiles {
		first, end := i*p.rows/len(tiles), (i+1)*p.rows/len(tiles)
		tiles[i] = rowTile{first, end - first, into[first*depth : end*depth]}
	}
	for _, tile := range tiles {
		for row := range tile.rows {
			source, target, step := p.x[(tile.first+row)*p.depth:][:depth], row*run, tile.rows*run
			if run == 1 {
				for k, value := range source {
					tile.packed[target+k*step] = value
				}
				continue
			}
			for ; len(source) > 0; source, target = source[run:], target+step {
				copy(tile.packed[target:], source[:run])
			}
		}
	}
	return tiles
}
