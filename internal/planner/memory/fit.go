package memory

import (
	"math"

	"executorch_go/internal/planner/ir"
)

// Schedule is a way to run one call. All ways give the same results, bit for bit.
type Schedule struct {
	// Peak is the private memory that the model is expected to need, and Pooled the part of it that is the arena.
	Peak   int64 `json:"peak"`
	Pooled int64 `json:"pooled"`
	// Steps is empty for the plan's own order with no trims.
	Steps []Step `json:"steps,omitempty"`
	// Advice is empty if the weights are too small for any.
	Advice []Advice `json:"advice,omitempty"`

	// remade is the most that repeated steps hold at once.
	remade int64
	// other is the most that PyTorch's allocator has given out.
	other int64
}

// The arena is this fraction larger than its contents, for the gaps between them.
const gapShare = 16

// Fit returns the first schedule that stays within a limit as more is repeated, or else the lowest that it finds.
// It takes the shapes of the inputs, or nil for their bounds. Near the limit, a peak includes the allocator's slack,
// and the schedule then fits any limit above that peak.
func (p *Planner) Fit(inputs [][]int64, threads int, limit int64) Schedule {
	if inputs == nil {
		inputs = p.bounds
	}
	fitted := p.sizedBy(ir.MeasureFor(inputs), threads).fit(limit)
	order := fitted.Steps
	if order == nil {
		order = p.ownOrder()
	}
	fitted.Advice = p.adviceFor(order)
	return fitted
}

func (s *sized) fit(limit int64) Schedule {
	own := s.scheduleOf(s.ownOrder())
	if s.forward == 0 || own.Peak+own.untrimmedBytes() <= limit {
		own.Steps = nil
		return own
	}

	s.leaveRoomForAllocator(own)
	best := s.scheduleOf(own.Steps)
	if best.Peak > limit {
		best = s.repeating(best, limit)
	}
	return s.trimmed(best)
}

// With less than this in activations, the search would cost more than their memory is worth.
const leastFrugalBytes = 256 << 20

// FrugalLimit is for a caller that has asked for gradient checkpointing. Half of the activations are made again at
// little cost, since they are the results of norms and the like.
func (p *Planner) FrugalLimit(inputs [][]int64, threads int) int64 {
	activations := p.Fit(inputs, threads, math.MaxInt64).Peak - p.HeldBytes
	if activations < leastFrugalBytes {
		return math.MaxInt64
	}
	return p.HeldBytes + activations/2
}

func (s *sized) repeating(own Schedule, limit int64) Schedule {
	// The first is caught out by a small, cheap tensor that is made of a large one, and then ties it down.
	droppers := []*dropper{newDropper(s, (*dropper).workPerByte), newDropper(s, (*dropper).smallness)}
	best := own
	for _, d := range droppers {
		if tried := d.fit(own, limit); tried.Peak < best.Peak {
			best = tried
		}
		if best.Peak <= limit {
			return best
		}
	}
	for _, d := range droppers {
		if best = d.inSegments(best, limit); best.Peak <= limit {
			break
		}
	}
	return best
}

func (s *sized) scheduleOf(order []Step) Schedule {
	peak := s.simulate(order)
	pooled := peak.pooled + peak.pooled/gapShare
	lasting := s.HeldBytes + s.gradientBytes + s.working + s.oneDNNBytes
	inUse := pooled + peak.other + lasting
	return Schedule{Peak: inUse + s.slackAt(inUse), Pooled: pooled, Steps: order, remade: peak.remade, other: peak.other}
}
