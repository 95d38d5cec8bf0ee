package matmul

import (
	"slices"

	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
)

// Block sizes for x·wᵀ. Four rows of the weight stay in the first cache while tiles of x pass from the second.
const (
	dotPanel = 64
	dotDepth = 1024
	dotTiles = 12
)

// dots computes x·wᵀ, in which every result is the dot product of two rows.
func (p *product) dots() error {
	depth := p.depth / p.lanes * p.lanes
	packed, giveBack := borrow(p.rows * depth)
	defer giveBack()
	tiles := p.pack(packed, depth, p.lanes)
	return p.parallel(generic.DivideUp(p.width, dotPanel), func(panel int) {
		first, end := panel*dotPanel, min((panel+1)*dotPanel, p.width)
		whole := first + (end-first)/tileVectors*tileVectors
		for k := 0; k < depth; k += dotDepth {
			for block := range slices.Chunk(tiles, dotTiles) {
				for column := first; column < whole; column += tileVectors {
					next := p.w.offset(column+tileVectors, k)
					if column+tileVectors == whole {
						next = p.w.offset(first, k+dotDepth)
					}
					p.dotBlock(block, column, k, min(dotDepth, depth-k), next)
				}
			}
		}
		p.dotEdge(first, whole, depth)
		p.dotEdge(whole, end, 0)
	})
}

// dotBlock passes tiles of x over four rows of the weight. The passes share out prefetching the next four.
func (p *product) dotBlock(block []rowTile, column, k, depth, next int) {
	stride, ahead := p.w.stride(), system.AddressOf(p.w.Data)+uintptr(next)
	for pass, tile := range block {
		a, b := min(2*pass, tileVectors-1), min(2*pass+1, tileVectors-1)
		if len(block) >= tileVectors {
			a, b = min(pass, tileVectors-1), min(pass, tileVectors-1)
		}
		p.kernels[tile.rows-1](&tile.packed[k*tile.rows], &p.w.Data[p.w.offset(column, k)], stride, depth/p.lanes,
			&p.y[tile.first*p.width+column], 4*p.width, ahead+uintptr(a*stride), ahead+uintptr(b*stride))
	}
}

func (p *product) dotEdge(first, end, from int) {
	for column := first; column < end; column++ {
		for k := from; k < p.depth; k++ {
			weight := p.w.at(column, k)
			for row := range p.rows {
				p.y[row*p.width+column] += p.x[row*p.depth+k] * weight
			}
		}
	}
}
