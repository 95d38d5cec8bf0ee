package memory

import "slices"

// A trim is due when steps have asked the allocator for this fraction of the peak.
const trimShare = 8

// This fraction of a limit is left for what the allocator gains between two trims.
const betweenTrimsShare = 16

// A trim takes milliseconds, so it is not worth less than this.
const leastTrimmedBytes = 16 << 20

// untrimmedBytes is about the most that the allocator holds beyond the peak, if it is never trimmed.
func (s Schedule) untrimmedBytes() int64 { return min(2*s.other, s.Peak/2) }

// trimmed adds trims to the plan's own schedule, if any is due.
func (s *sized) trimmed(own Schedule) Schedule {
	own.Steps = s.ownOrder()
	s.markTrims(own)
	if !slices.ContainsFunc(own.Steps, func(next Step) bool { return next.Trims }) {
		own.Steps = nil
	}
	return own
}

// markTrims lessens what the allocator holds beyond the predicted peak. glibc keeps the pages of freed blocks, and may
// still take new ones for the next, so a process can grow by all that it asks for after a trim.
//
// A step in tiles counts as one tile. Trims between its tiles would cost much time, and still not keep the limit.
func (s *sized) markTrims(schedule Schedule) {
	most := max(schedule.Peak/trimShare, leastTrimmedBytes)
	var sinceTrim int64
	for position, next := range schedule.Steps {
		asked := s.scratch[next.Number].other
		for _, result := range s.steps[next.Number].results {
			asked += s.usageOf(result).other
		}
		if asked > 0 && sinceTrim+asked > most {
			schedule.Steps[position].Trims = true
			sinceTrim = 0
		}
		sinceTrim += asked
	}
}
