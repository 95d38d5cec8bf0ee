package memory

import (
	"math"
	"slices"

	"executorch_go/internal/ir"
)

// Schedule is a way to run one call. All ways give the same results, bit for bit.
type Schedule struct {
	// Peak is the private memory that the model is expected to need, and Pooled the part of it that is the arena.
	Peak   int64 `json:"peak"`
	Pooled int64 `json:"pooled"`
	// Steps is empty for the plan's own order.
	Steps []Step `json:"steps,omitempty"`
}

const (
	// The arena is this fraction larger than its contents, for the gaps between them.
	gapShare = 16
	// A tensor under this fraction of all that is kept is not worth dropping. That also bounds the search.
	smallShare = 2048
)

// Fit returns the first schedule that stays within a limit as more is repeated, or else the lowest that it finds.
// It takes the shapes of the inputs, or nil for their bounds. A schedule for one limit fits any limit above its peak.
func (p *Planner) Fit(inputs [][]int64, threads int, limit int64) Schedule {
	if inputs == nil {
		inputs = p.bounds
	}
	s := p.sizedBy(ir.MeasureFor(inputs), threads)
	best := s.scheduleOf(s.ownOrder())
	best.Steps = nil
	if best.Peak <= limit || p.forward == 0 {
		return best
	}

	// Tensors are dropped in one order whatever the limit, the cheapest to remake for its size first.
	// One that does not lower the peak is tried again once others have.
	d := newDropper(s)
	for isLower := true; isLower && best.Peak > limit; {
		isLower = false
		for untried := d.kept(); len(untried) > 0 && best.Peak > limit; {
			cheapest := d.cheapest(untried)
			candidate := untried[cheapest]
			untried = slices.Delete(untried, cheapest, cheapest+1)
			d.isKept[candidate] = false
			numbers := d.order()
			if tried := s.scheduleOf(s.withFrees(numbers)); tried.Peak < best.Peak {
				best, isLower = tried, true
				d.noteRepeated(numbers)
			} else {
				d.isKept[candidate] = true
			}
		}
	}
	return best
}

func (s *sized) scheduleOf(order []Step) Schedule {
	peak := s.simulate(order)
	pooled := peak.pooled + peak.pooled/gapShare
	return Schedule{Peak: pooled + peak.other + s.working + s.HeldBytes + s.gradientBytes, Pooled: pooled, Steps: order}
}

// dropper chooses which of the forward pass's tensors the backward pass makes again.
type dropper struct {
	*sized
	// isKept is true of the slots that allocate and are not made again. candidates are those that could be.
	isKept     []bool
	candidates []int
	isRepeated []bool
	// visits has, for each step, the number of the last walk to reach it. Counting walks spares clearing it.
	visits []int
	walks  int
}

func newDropper(s *sized) *dropper {
	d := &dropper{sized: s, isKept: make([]bool, len(s.slots)), isRepeated: make([]bool, len(s.steps)), visits: make([]int, len(s.steps))}
	isRead := make([]bool, len(s.slots))
	for _, planned := range s.steps[s.forward:] {
		for _, arg := range planned.args {
			isRead[arg] = true
		}
	}
	var total int64
	for _, planned := range slices.Backward(s.steps[:s.forward]) {
		for _, result := range planned.results {
			for _, shown := range s.slots[result].shows {
				isRead[shown] = isRead[shown] || isRead[result]
			}
			if isRead[result] {
				total += s.bytes[result]
			}
		}
	}
	for _, planned := range s.steps[:s.forward] {
		for _, result := range planned.results {
			isDroppable := planned.isRepeatable && s.bytes[result] > total/smallShare && !slices.Contains(s.outputs, result)
			d.isKept[result] = isRead[result] || !isDroppable
			if isRead[result] && isDroppable {
				d.candidates = append(d.candidates, result)
			}
		}
	}
	return d
}

func (d *dropper) kept() []int {
	return slices.DeleteFunc(slices.Clone(d.candidates), func(slot int) bool { return !d.isKept[slot] })
}

// isMissing reports whether a slot would have to be set again for the backward pass.
func (d *dropper) isMissing(slot int) bool {
	held := &d.slots[slot]
	if held.maker == none || held.maker >= d.forward {
		return false
	}
	if held.shows != nil {
		return slices.ContainsFunc(held.shows, d.isMissing)
	}
	return !d.isKept[slot]
}

// cheapest returns the position of the slot that adds the least work for each byte. Of equals it takes the earliest,
// which is out of the way for longest.
func (d *dropper) cheapest(slots []int) (position int) {
	lowest := math.Inf(1)
	for at, slot := range slots {
		d.walks++
		if price := d.addedCost(d.slots[slot].maker) / float64(d.bytes[slot]); price < lowest {
			position, lowest = at, price
		}
	}
	return position
}

func (d *dropper) addedCost(number int) float64 {
	if d.isRepeated[number] || d.visits[number] == d.walks {
		return 0
	}
	d.visits[number] = d.walks
	cost := d.costs[number]
	for _, arg := range d.steps[number].args {
		if d.isMissing(arg) {
			cost += d.addedCost(d.slots[arg].maker)
		}
	}
	return cost
}

// order lists the steps to run. Each of the backward pass is preceded by those that make what it misses.
func (d *dropper) order() []int {
	numbers := make([]int, 0, 2*len(d.steps))
	d.walks++
	var add func(number int)
	add = func(number int) {
		d.visits[number] = d.walks
		for _, arg := range d.steps[number].args {
			if maker := d.slots[arg].maker; d.isMissing(arg) && d.visits[maker] != d.walks {
				add(maker)
			}
		}
		numbers = append(numbers, number)
	}
	for number := range d.steps {
		if number < d.forward {
			numbers = append(numbers, number)
		} else {
			add(number)
		}
	}
	return numbers
}

func (d *dropper) noteRepeated(numbers []int) {
	for _, number := range numbers[d.forward:] {
		d.isRepeated[number] = number < d.forward
	}
}
