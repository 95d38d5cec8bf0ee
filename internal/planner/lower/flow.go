package lower

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"executorch_go/program"
)

// Limits on control flow.
const (
	MaxNesting    = 64
	MaxLoopPasses = 10_000_000
)

var errTangledJumps = errors.New("its jumps do not form nested branches and loops")

// span is the instructions of a branch or a loop, from start up to end.
type span struct {
	start, end int
	isLoop     bool
	parent     *span
}

// flow gives each instruction's innermost span, or nil.
type flow []*span

func readFlow(instructions []program.Instruction) (flow, error) {
	spans := spansOf(instructions)
	result := make(flow, len(instructions))
	var current *span
	depth := 0
	for position := range result {
		for current != nil && current.end <= position {
			current = current.parent
			depth--
		}
		for len(spans) > 0 && spans[0].start == position {
			inner := spans[0]
			spans = spans[1:]
			if current != nil && inner.end > current.end {
				return nil, errTangledJumps
			}
			inner.parent = current
			current = inner
			depth++
		}
		if depth > MaxNesting {
			return nil, fmt.Errorf("its branches and loops nest past the limit of %d", MaxNesting)
		}
		result[position] = current
	}
	return result, nil
}

// spansOf lists the spans by their starts, outer ones first.
func spansOf(instructions []program.Instruction) []*span {
	var spans []*span
	for position, instruction := range instructions {
		switch {
		case instruction.Call != program.CallJumpFalse:
		case instruction.Target <= position:
			spans = append(spans, &span{start: instruction.Target, end: position + 1, isLoop: true})
		case instruction.Target > position+1:
			spans = append(spans, &span{start: position + 1, end: instruction.Target})
		}
	}
	slices.SortStableFunc(spans, func(a, b *span) int { return cmp.Or(a.start-b.start, b.end-a.end) })
	return spans
}

func (f flow) at(position int) *span {
	if position < 0 || position >= len(f) {
		return nil
	}
	return f[position]
}

// reaches reports whether a later position lies in the same branch or loop as an earlier one, or deeper.
func (f flow) reaches(earlier, later int) bool {
	around := f.at(earlier)
	return around == nil || later < around.end
}

// mayFollow reports whether the instruction at other can run after the one at position.
func (f flow) mayFollow(position, other int) bool {
	earliest := position + 1
	for around := f.at(position); around != nil; around = around.parent {
		if around.isLoop {
			earliest = around.start
		}
	}
	return other >= earliest
}

// loopAt returns the outermost loop that starts at a position and ends by another, or nil.
func (f flow) loopAt(position, end int) *span {
	var loop *span
	for around := f.at(position); around != nil && around.start == position; around = around.parent {
		if around.isLoop && around.end <= end {
			loop = around
		}
	}
	return loop
}
