package memory

import "slices"

// A trim is due when steps have asked the allocator for this fraction of the peak.
const trimShare = 8

// Between two trims, the allocator gains about this fraction of the peak. A peak of only 85 MiB was seen to gain 28.
const (
	betweenTrimsShare      = 15
	leastBetweenTrimsBytes = 32 << 20
)

// A trim takes milliseconds, so it is not worth less than this.
const leastTrimmedBytes = 16 << 20

// untrimmedBytes is about the most that the allocator holds beyond the peak, if it is never trimmed.
func (s Schedule) untrimmedBytes() int64 { return min(2*s.other, s.Peak/2) }

// leaveRoomForAllocator has each peak from now on include the allocator's slack.
// If that is too little for a trim, runtimeBytes covers it.
func (s *sized) leaveRoomForAllocator(own Schedule) {
	if own.untrimmedBytes() >= leastTrimmedBytes {
		s.mostSlack = own.untrimmedBytes()
	}
}

// slackAt is about what the allocator holds beyond a peak, just before a trim.
func (s *sized) slackAt(peak int64) int64 {
	return min(max(peak/betweenTrimsShare, leastBetweenTrimsBytes), s.mostSlack)
}

// trimmed adds the trims that are due. It leaves no steps if they are then just the plan's own.
func (s *sized) trimmed(schedule Schedule) Schedule {
	s.markTrims(schedule)
	repeats := len(schedule.Steps) > len(s.steps)
	if !repeats && !slices.ContainsFunc(schedule.Steps, func(next Step) bool { return next.Trims }) {
		schedule.Steps = nil
	}
	return schedule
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
