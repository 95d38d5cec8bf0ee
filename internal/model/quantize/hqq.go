package quantize

import (
	"math"

	"executorch_go/internal/format/packed"
)

const (
	mostRounds = 20
	leastScale = 0x1p-23
	// The rounds end, for a whole matrix at once, when no scale has moved by this share.
	settled = 1e-5
)

// hqq computes in float32.
type hqq struct {
	packed.Encoding
	grid
	rounds int
	// moved has a bit for each round in which some scale so far was not settled.
	moved             uint32
	products, squares []float32
}

func newHQQ(encoding packed.Encoding, rounds int) *hqq {
	return &hqq{
		Encoding: encoding,
		grid:     gridOf(encoding.Bits),
		rounds:   rounds,
		products: make([]float32, encoding.Group),
		squares:  make([]float32, encoding.Group),
	}
}

func (h *hqq) chooseScales(scales, weights []float32) {
	for group := range scales {
		scales[group] = h.fit(h.GroupIn(weights, group))
	}
}

func (h *hqq) fit(weights []float32) float32 {
	scale := max(largestMagnitude(weights)/-h.lowest, leastScale)
	products, squares := h.products[:len(weights)], h.squares[:len(weights)]
	for round := range h.rounds {
		for i, weight := range weights {
			level := h.nearest(weight / scale)
			products[i], squares[i] = weight*level, level*level
		}
		next := scale
		if norm := sumAsATen(squares); norm > 0 {
			next = max(sumAsATen(products)/norm, leastScale)
		}
		if next == scale {
			break
		}
		if float32(math.Abs(float64(next-scale)))/scale >= settled {
			h.moved |= 1 << round
		}
		scale = next
	}
	return scale
}

func (h *hqq) setLevels(levels, weights, scales []float32) {
	for group, scale := range scales {
		own := h.GroupIn(levels, group)
		for i, weight := range h.GroupIn(weights, group) {
			own[i] = h.nearest(weight / scale)
		}
	}
}

// roundsSoFar is how many a matrix of the rows that were seen would get.
func (h *hqq) roundsSoFar() int {
	rounds := 1
	for rounds < mostRounds && h.moved&(1<<(rounds-1)) != 0 {
		rounds++
	}
	return rounds
}

// ATen's sum on x86-64 keeps some vectors of running sums, and sets each aside after a run of terms.
const sumLanes, sumVectors, sumRun = 8, 4, 16

// sumAsATen adds in that order, which decides the last bit.
func sumAsATen(terms []float32) (total float32) {
	lanes := sumLanes
	if len(terms) < sumLanes {
		lanes = 1
	}
	width := lanes * sumVectors
	steps, vectors := len(terms)/width, len(terms)/lanes
	for _, term := range terms[vectors*lanes:] {
		total += term
	}
	for lane := range lanes {
		sum := sumInRuns(terms, lane, width, steps)
		for vector := steps * sumVectors; vector < vectors; vector++ {
			sum += terms[vector*lanes+lane]
		}
		for vector := 1; vector < sumVectors; vector++ {
			sum += sumInRuns(terms, vector*lanes+lane, width, steps)
		}
		total += sum
	}
	return total
}

// sumInRuns adds count terms that lie a stride apart: runs of terms, then runs of those sums, and so on.
func sumInRuns(terms []float32, first, stride, count int) float32 {
	if count == 1 {
		return terms[first]
	}
	var sums [4]float32
	for step := range count {
		sums[0] += terms[first+step*stride]
		for depth, run := 1, sumRun; depth < len(sums) && (step+1)%run == 0; depth, run = depth+1, run*sumRun {
			sums[depth] += sums[depth-1]
			sums[depth-1] = 0
		}
	}
	return sums[0] + sums[1] + sums[2] + sums[3]
}
