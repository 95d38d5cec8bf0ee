package memory

import "slices"

// Step runs one of the plan's steps, and then clears some slots.
type Step struct {
	Number int   `json:"number"`
	Free   []int `json:"free,omitempty"`
	// Trims is set if the process's allocator is first to give its free pages back to the system.
	Trims bool `json:"trims,omitempty"`
}

func (p *Planner) ownOrder() []Step {
	order := make([]Step, len(p.steps))
	for number, planned := range p.steps {
		order[number] = Step{Number: number, Free: planned.free}
	}
	return order
}

// withFrees clears each slot after the last step that reads it before it is set again.
func (p *Planner) withFrees(numbers []int) []Step {
	order := make([]Step, len(numbers))
	isLive := make([]bool, len(p.slots))
	for _, output := range p.outputs {
		isLive[output] = true
	}
	var freed []int
	for position, number := range slices.Backward(numbers) {
		first := len(freed)
		for _, result := range p.steps[number].results {
			if !isLive[result] {
				freed = append(freed, result)
			}
			isLive[result] = false
		}
		for _, arg := range p.steps[number].args {
			if !isLive[arg] && p.slots[arg].maker != none {
				freed = append(freed, arg)
			}
			isLive[arg] = true
		}
		order[position] = Step{Number: number, Free: freed[first:len(freed):len(freed)]}
	}
	return order
}

// holder is what a slot refers to: an allocation, a view of one, or a list.
type holder struct {
	size       usage
	references int
	shows      []int32
}

// heap counts references as Python does. Holders are numbered from 1.
type heap struct {
	holders []holder
	inSlot  []int32
	shown   []int32
	now     usage
}

func (h *heap) set(slot int, size usage, shows []int) {
	first := len(h.shown)
	for _, source := range shows {
		if number := h.inSlot[source]; number != 0 {
			h.holders[number].references++
			h.shown = append(h.shown, number)
		}
	}
	h.holders = append(h.holders, holder{size: size, references: 1, shows: h.shown[first:]})
	h.now.pooled += size.pooled
	h.now.other += size.other
	h.now.remade += size.remade
	h.inSlot[slot] = int32(len(h.holders) - 1)
}

func (h *heap) release(number int32) {
	held := &h.holders[number]
	if held.references--; number == 0 || held.references > 0 {
		return
	}
	h.now.pooled -= held.size.pooled
	h.now.other -= held.size.other
	h.now.remade -= held.size.remade
	for _, shown := range held.shows {
		h.release(shown)
	}
}

func (s *sized) usageOf(slot int) usage {
	bytes := s.bytes[slot]
	if s.slots[slot].mayBePooled && s.options.PooledBytes > 0 && bytes >= s.options.PooledBytes {
		return usage{pooled: bytes}
	}
	return usage{other: bytes}
}

// simulate returns the peak of each kind of memory. It takes every branch, and each loop once.
func (s *sized) simulate(order []Step) (peak usage) {
	h := heap{holders: make([]holder, 1, 1+2*len(order)), inSlot: make([]int32, len(s.slots))}
	var replaced []int32
	firstUnrun := 0
	for _, next := range order {
		planned := &s.steps[next.Number]
		isRepeated := next.Number < firstUnrun
		firstUnrun = max(firstUnrun, next.Number+1)
		replaced = replaced[:0]
		for _, result := range planned.results {
			size := s.usageOf(result)
			if isRepeated {
				size.remade = s.bytes[result]
			}
			replaced = append(replaced, h.inSlot[result])
			h.set(result, size, s.slots[result].shows)
		}
		scratch := s.scratch[next.Number]
		peak.pooled = max(peak.pooled, h.now.pooled+scratch.pooled)
		peak.other = max(peak.other, h.now.other+scratch.other)
		peak.remade = max(peak.remade, h.now.remade)
		for _, number := range replaced {
			h.release(number)
		}
		for _, slot := range next.Free {
			h.release(h.inSlot[slot])
			h.inSlot[slot] = 0
		}
	}
	return peak
}
