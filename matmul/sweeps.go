package matmul

import (
	"slices"

	"executorch_go/internal/system/generic"
)

// sweepBlocks sizes the tasks of x·w.
type sweepBlocks struct {
	// depth rows of the weight are swept at once, across strip columns, for tiles of x.
	depth, strip, tiles int
	// slab rows of the weight go into one partial sum.
	slab int
}

var (
	// With few rows, memory is the limit: long runs of each row are read, and threads take slabs of the depth.
	fewRowBlocks  = sweepBlocks{depth: 16, strip: 4096, tiles: 12, slab: 512}
	manyRowBlocks = sweepBlocks{depth: 64, strip: 512, tiles: 24, slab: 1 << 31}
)

const (
	fewRows  = 24
	maxSlabs = 16
)

// sweeps computes x·w, in which every row of the weight is scaled and added to the results.
func (p *product) sweeps() error {
	blocks := manyRowBlocks
	if p.rows <= fewRows {
		blocks = fewRowBlocks
	}
	slab := max(blocks.slab, generic.DivideUp(p.depth, maxSlabs))
	slabs, strips := generic.DivideUp(p.depth, slab), generic.DivideUp(p.width, blocks.strip)

	memory, giveBack := borrow((slabs-1)*len(p.y) + len(p.x))
	defer giveBack()
	partial := append([][]float32{p.y}, slices.Collect(slices.Chunk(memory[:(slabs-1)*len(p.y)], len(p.y)))...)
	clear(memory[:(slabs-1)*len(p.y)])
	groups := slices.Collect(slices.Chunk(p.pack(memory[(slabs-1)*len(p.y):], p.depth, 1), blocks.tiles))

	err := p.parallel(slabs*strips*len(groups), func(task int) {
		group, strip, part := groups[task%len(groups)], task/len(groups)%strips, task/len(groups)/strips
		first, end := strip*blocks.strip, min((strip+1)*blocks.strip, p.width)
		for k, last := part*slab, min((part+1)*slab, p.depth); k < last; k += blocks.depth {
			p.sweepBlock(partial[part], group, first, end, k, min(blocks.depth, last-k))
		}
	})
	for _, sums := range partial[1:] {
		for i, sum := range sums[:len(p.y)] {
			p.y[i] += sum
		}
	}
	return err
}

// sweepBlock passes tiles of x over a block of the weight, and prefetches the block below it.
func (p *product) sweepBlock(y []float32, group []rowTile, first, end, k, depth int) {
	stride, columns := p.w.stride(), tileVectors*p.lanes
	count := (end - first) / columns
	for pass, tile := range group {
		// Each pass prefetches its own share of the columns, so that memory is busy all the time.
		from, to := pass*count/len(group), (pass+1)*count/len(group)
		for _, run := range [][3]int{{0, from, 0}, {from, to, depth * stride}, {to, count, 0}} {
			if column := first + run[0]*columns; run[1] > run[0] {
				p.kernels[tile.rows-1](&tile.packed[k*tile.rows], &p.w.Data[p.w.offset(k, column)], stride, depth,
					&y[tile.first*p.width+column], 4*p.width, uintptr(run[1]-run[0]), uintptr(run[2]))
			}
		}
	}
	top, last := group[0].first, group[len(group)-1]
	for column := first + count*columns; column < end; column++ {
		for step := k; step < k+depth; step++ {
			weight := p.w.at(step, column)
			for row := top; row < last.first+last.rows; row++ {
				y[row*p.width+column] += p.x[row*p.depth+step] * weight
			}
		}
	}
}
