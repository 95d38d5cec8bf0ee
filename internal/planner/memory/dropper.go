package memory

import (
	"math"
	"slices"
)

const (
	// A tensor under this fraction of all that is kept is not worth dropping. That also bounds the search.
	smallShare = 2048
	// At first, repeated steps may hold this fraction of the peak at once.
	firstRemadeShare = 32
)

// dropper chooses which of the forward pass's tensors the backward pass makes again.
type dropper struct {
	*sized
	price func(d *dropper, slot int) float64
	// isKept is true of the slots that allocate and are not made again. candidates are those that could be.
	isKept     []bool
	candidates []int
	isRepeated []bool
	// stages has isKept as it was whenever the peak had been lowered, and repeated steps were then allowed more.
	stages [][]bool
	// isRestored is true of the slots inside segments.
	isRestored []bool
	// visits has, for each step, the number of the last walk to reach it. Counting walks spares clearing it.
	visits []int
	walks  int
}

func newDropper(s *sized, price func(d *dropper, slot int) float64) *dropper {
	d := &dropper{
		sized:      s,
		price:      price,
		isKept:     make([]bool, len(s.slots)),
		isRestored: make([]bool, len(s.slots)),
		isRepeated: make([]bool, len(s.steps)),
		visits:     make([]int, len(s.steps)),
	}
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

// fit lets repeated steps hold only a little at first. A residual is cheap to make again, but only with all the layer
// before it. Dropping those early would join the layers into one stretch, whose peak no later drop could lower.
func (d *dropper) fit(best Schedule, limit int64) Schedule {
	for mostRemade := 1 + best.Peak/firstRemadeShare; best.Peak > limit && mostRemade < 2*best.Peak; mostRemade *= 2 {
		if lower := d.dropSome(best, limit, mostRemade); lower.Peak < best.Peak {
			best = lower
			d.stages = append(d.stages, slices.Clone(d.isKept))
		}
	}
	return best
}

// dropSome drops the tensors that lower the peak, in one order whatever the limit: that of their prices.
// One that does not is tried again once others have.
func (d *dropper) dropSome(best Schedule, limit, mostRemade int64) Schedule {
	for isLower := true; isLower && best.Peak > limit; {
		isLower = false
		for untried := d.kept(); len(untried) > 0 && best.Peak > limit; {
			cheapest := d.cheapest(untried)
			candidate := untried[cheapest]
			untried = slices.Delete(untried, cheapest, cheapest+1)
			d.isKept[candidate] = false
			numbers := d.order()
			if tried := d.scheduleOf(d.withFrees(numbers)); tried.Peak < best.Peak && tried.remade <= mostRemade {
				best, isLower = tried, true
				d.noteRepeated(numbers)
			} else {
				d.isKept[candidate] = true
			}
		}
	}
	return best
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

// cheapest returns the position of a slot. Of equals it takes the earliest, which is out of the way for longest.
func (d *dropper) cheapest(slots []int) (position int) {
	lowest := math.Inf(1)
	for at, slot := range slots {
		if price := d.price(d, slot); price < lowest {
			position, lowest = at, price
		}
	}
	return position
}

func (d *dropper) workPerByte(slot int) float64 {
	d.walks++
	return d.addedCost(d.slots[slot].maker) / float64(d.bytes[slot])
}

func (d *dropper) smallness(slot int) float64 { return 1 / float64(d.bytes[slot]) }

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

func (d *dropper) noteRepeated(numbers []int) {
	for _, number := range numbers[d.forward:] {
		d.isRepeated[number] = number < d.forward
	}
}
