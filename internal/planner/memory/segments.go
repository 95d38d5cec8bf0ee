package memory

import (
	"math"
	"slices"
	"sort"
)

// What the dropper keeps at last is about a residual for each layer. Below that, the forward pass is cut into
// segments, of which only the first residual is kept. The backward pass runs each segment again to restore the
// others, and then each layer as usual. So n layers hold about the root of 2n residuals, and a step runs up to three times.

// inSegments starts from each of the dropper's stages. The last ones have joined layers, which then hold the peak.
func (d *dropper) inSegments(best Schedule, limit int64) Schedule {
	for _, isKept := range slices.Backward(d.stages) {
		d.resume(isKept)
		restorable := d.restorable()
		with := func(count int) Schedule {
			copy(d.isKept, isKept)
			clear(d.isRestored)
			for _, slot := range restorable[:count] {
				d.isKept[slot], d.isRestored[slot] = false, true
			}
			return d.scheduleOf(d.withFrees(d.order()))
		}
		lowest := with(len(restorable))
		if lowest.Peak <= limit {
			return with(sort.Search(len(restorable), func(count int) bool { return with(count).Peak <= limit }))
		}
		if lowest.Peak < best.Peak {
			best = lowest
		}
	}
	return best
}

// resume returns to a stage. A result that is made again along with another only seems to be kept, and is dropped.
func (d *dropper) resume(isKept []bool) {
	copy(d.isKept, isKept)
	clear(d.isRestored)
	for _, step := range d.withFrees(d.order())[:d.forward] {
		for _, freed := range step.Free {
			isKept[freed] = isKept[freed] && !slices.Contains(d.candidates, freed)
		}
	}
	copy(d.isKept, isKept)
}

// restorable lists the kept tensors that lie inside segments, from the earliest. Each segment is shorter than the one
// before, since the starts of those wait beside it.
func (d *dropper) restorable() (inside []int) {
	kept := d.kept()
	var total int64
	for _, slot := range kept {
		total += d.bytes[slot]
	}
	room := int64(float64(total) * math.Sqrt(2/float64(max(1, len(kept)))))
	var starts, segment int64
	for _, slot := range kept {
		if segment += d.bytes[slot]; starts+segment <= room {
			inside = append(inside, slot)
		} else {
			starts, segment = starts+d.bytes[slot], 0
		}
	}
	return inside
}
