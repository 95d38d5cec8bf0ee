package plan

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

// region is a branch or a loop body: the instructions from start up to end.
type region struct {
	start, end int
	loop       bool
	parent     *region
}

// flow gives each instruction's innermost region, or nil.
type flow []*region

func readFlow(instructions []program.Instruction) (flow, error) {
	var regions []*region
	for position, instruction := range instructions {
		switch {
		case instruction.Call != program.CallJumpFalse:
		case instruction.Target <= position:
			regions = append(regions, &region{start: instruction.Target, end: position + 1, loop: true})
		case instruction.Target > position+1:
			regions = append(regions, &region{start: position + 1, end: instruction.Target})
		}
	}
	slices.SortStableFunc(regions, func(a, b *region) int { return cmp.Or(a.start-b.start, b.end-a.end) })

	result, depth := make(flow, len(instructions)), 0
	var current *region
	for position := range result {
		for current != nil && current.end <= position {
			current, depth = current.parent, depth-1
		}
		for ; len(regions) > 0 && regions[0].start == position; regions = regions[1:] {
			if current != nil && regions[0].end > current.end {
				return nil, errors.New("its jumps do not form nested branches and loops")
			}
			if depth++; depth > MaxNesting {
				return nil, fmt.Errorf("its branches and loops nest past the limit of %d", MaxNesting)
			}
			regions[0].parent, current = current, regions[0]
		}
		result[position] = current
	}
	return result, nil
}

func (f flow) at(position int) *region {
	if position < 0 || position >= len(f) {
		return nil
	}
	return f[position]
}

// reaches reports whether a later position lies in the same branch or loop as an earlier one, or deeper.
func (f flow) reaches(earlier, later int) bool {
	r := f.at(earlier)
	return r == nil || later < r.end
}

// outerLoop is the outermost loop around a position that starts after another position, or nil.
func (f flow) outerLoop(position, after int) (outer *region) {
	for r := f.at(position); r != nil && r.start > after; r = r.parent {
		if r.loop {
			outer = r
		}
	}
	return outer
}

// mayFollow reports whether the instruction at last can run after the one at position.
func (f flow) mayFollow(position, last int) bool {
	loop := f.outerLoop(position, never)
	return last > position || loop != nil && last >= loop.start
}
