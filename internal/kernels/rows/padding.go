package rows

import (
	"iter"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
)

// division has the ranges of rows that a run computes, in blocks, and those that it only clears.
type division struct {
	live, dead        []kernels.Range
	blocks, blockRows int
}

// divide reads the tensor only if the program skips padding.
func (j *job) divide(liveTokens kernels.Tensor) (d division, fits bool) {
	d.blockRows = j.blockRows
	if j.RowsPerToken == 0 {
		d.add(kernels.Range{End: j.rows})
		return d, true
	}
	live, fits := kernels.LiveIn(liveTokens)
	sequenceRows := live.Length * j.RowsPerToken
	if !fits || j.rows%(sequenceRows*len(live.Ranges)) != 0 {
		return d, false
	}
	for start := 0; start < j.rows; start += sequenceRows {
		own := live.Ranges[start/(j.rows/len(live.Ranges))]
		d.add(kernels.Range{First: start + own.First*j.RowsPerToken, End: start + own.End*j.RowsPerToken})
	}
	d.add(kernels.Range{First: j.rows, End: j.rows})
	return d, true
}

// add takes the live ranges in order.
func (d *division) add(next kernels.Range) {
	if len(d.live) == 0 {
		d.live = []kernels.Range{{}}
	}
	last := &d.live[len(d.live)-1]
	if last.End < next.First {
		d.dead = append(d.dead, kernels.Range{First: last.End, End: next.First})
		d.live = append(d.live, next)
		d.blocks += d.blocksOf(next)
		return
	}
	d.blocks -= d.blocksOf(*last)
	last.End = next.End
	d.blocks += d.blocksOf(*last)
}

func (d *division) blocksOf(rows kernels.Range) int {
	return generic.DivideUp(rows.Count(), d.blockRows)
}

// blocksIn gives the rows of the blocks that have some numbers.
func (d *division) blocksIn(numbers kernels.Range) iter.Seq[kernels.Range] {
	return func(visit func(kernels.Range) bool) {
		before := 0
		for _, rows := range d.live {
			for block := max(0, numbers.First-before); block < min(d.blocksOf(rows), numbers.End-before); block++ {
				first := rows.First + block*d.blockRows
				if !visit(kernels.Range{First: first, End: min(first+d.blockRows, rows.End)}) {
					return
				}
			}
			before += d.blocksOf(rows)
		}
	}
}

// share is one task's part of some things.
func share(count, task, tasks int) kernels.Range {
	return kernels.Range{First: task * count / tasks, End: (task + 1) * count / tasks}
}

func (j *job) clearResults(dead []kernels.Range) {
	for _, rows := range dead {
		for _, step := range j.Steps {
			if step.Action != Store {
				continue
			}
			for _, part := range partsOf(&j.tensors[step.Tensor], rows) {
				vector.Clear(part.Stored, part.Extent)
			}
		}
	}
}

// Zeros completes a list that says of each tensor whether it is 0 in some row. A total counts if that row adds 0.
// Anything times 0 is taken to be 0.
func (p *Program) Zeros(isZero []bool) {
	inRegister := make([]bool, 1+len(p.Registers))
	at := func(place Place) bool {
		return place.Register > 0 && inRegister[place.Register] || place.Number > 0 && p.Numbers[place.Number-1] == 0
	}
	for _, step := range p.Steps {
		a, b, gives := at(step.A), at(step.B), false
		switch step.Action {
		case Load:
			gives = isZero[step.Tensor]
		case Store:
			isZero[step.Tensor] = a
		case Outer:
			isZero[step.Tensor] = a || b
		case ByElement, ByRow:
			gives = keepsZero(vector.Binary(step.Operation), a, b)
		case Round, Sum, Product, Pick:
			gives = a
		}
		// A step that starts in a later column joins a part to the rest.
		inRegister[step.To.Register] = gives && (step.To.Column == 0 || inRegister[step.To.Register])
	}
}

func keepsZero(op vector.Binary, a, b bool) bool {
	switch op {
	case vector.Multiply:
		return a || b
	case vector.Divide:
		return a
	case vector.DivideInto, vector.Second:
		return b
	default:
		return a && b
	}
}
