package plan

import (
	"encoding/binary"
	"slices"
)

// A constant is a weight, and never copied into the results of Setup, unless it is a vector this short.
const maxTableLength = 1024

// fact is what simplify knows about a slot.
type fact struct {
	// stable slots are set once and never written, so they mean the same wherever they are read.
	stable bool
	// maker is the index in Steps of the step that sets a stable slot, or NoSlot.
	maker int
	// owner is the kernel result that the slot covers exactly, or NoSlot.
	owner int
	// fixed slots are the same in every call.
	fixed bool
	// weight slots view a weight, and dense ones do so in row-major order.
	weight, dense bool
	handedOver    bool
}

type simplifier struct {
	*graph
	replacement []int
	// known finds an earlier step that is the same as a new one.
	known map[string]int
	key   []byte
}

// simplify removes moves, merges chains of views, reuses equal views and fixed results, and finds the fixed slots.
func (g *graph) simplify(live map[string]bool) {
	g.findStableSlots(live)
	s := simplifier{graph: g, replacement: make([]int, len(g.Slots)), known: map[string]int{}}
	for slot := range s.replacement {
		s.replacement[slot] = slot
	}
	steps := g.Steps
	g.Steps = g.Steps[:0]
	for _, step := range steps {
		for i, slot := range step.Args {
			step.Args[i] = s.replacement[slot]
		}
		if s.settled(step.Results) && s.mergeViews(&step) {
			continue
		}
		s.keep(step)
	}
	for i, output := range g.Outputs {
		g.Outputs[i].Slot = s.replacement[output.Slot]
	}
}

func (g *graph) findStableSlots(live map[string]bool) {
	definitions := make([]int, len(g.Slots))
	for _, input := range g.Inputs {
		if input.Slot != NoSlot {
			definitions[input.Slot]++
		}
	}
	for _, step := range g.Steps {
		for _, slot := range step.Results {
			definitions[slot]++
		}
		for _, position := range step.Writes {
			if slot := step.Args[position]; g.Slots[slot].Tensor != nil {
				definitions[slot] += 2
			}
		}
	}
	g.facts = make([]fact, len(g.Slots))
	for index, slot := range g.Slots {
		f := fact{stable: definitions[index] == 1, maker: NoSlot, owner: NoSlot}
		if slot.Kind != Temporary {
			f.stable = definitions[index] == 0
			f.fixed = f.stable && slot.Kind != State && (slot.Kind != Constant || !live[slot.Weight])
		}
		if slot.Kind == Constant {
			f.weight, f.dense = len(slot.Tensor.Sizes) > 1 || slot.Tensor.Count() > maxTableLength, slot.Tensor.IsContiguous()
		}
		g.facts[index] = f
	}
}

func (s *simplifier) settled(slots []int) bool {
	return !slices.ContainsFunc(slots, func(slot int) bool { return !s.facts[slot].stable })
}

// mergeViews rewrites a view of a view as a view of the first one's source. It reports whether the step vanished.
func (s *simplifier) mergeViews(step *Step) bool {
	if !step.borrows() || !s.facts[step.Args[0]].stable || step.Spread {
		return false
	}
	var inner Step
	if maker := s.facts[step.Args[0]].maker; maker != NoSlot && s.settled(s.Steps[maker].Args) {
		inner = s.Steps[maker]
	}
	identity := step.Kind == Move
	switch {
	case step.Kind == Reshape:
		if inner.Kind == Reshape {
			step.Args[0] = inner.Args[0]
		}
		before, staticSource := s.staticSizes(step.Args[0])
		after, static := s.staticSizes(step.Results[0])
		identity = static && staticSource && slices.Equal(before, after)
	case s.permutation(step) != nil:
		order := s.permutation(step)
		if first := s.permutation(&inner); first != nil && len(first) == len(order) {
			for i, dim := range order {
				order[i] = first[dim]
			}
			step.Args = []int{inner.Args[0], s.fixedLiteral(order)}
		}
		identity = slices.IsSorted(order)
	}
	if identity {
		s.replacement[step.Results[0]] = step.Args[0]
	}
	return identity
}

// permutation returns a copy of a permute step's order, with no negative entry. It is nil for any other step.
func (s *simplifier) permutation(step *Step) []int64 {
	if step.Operator != opPermute || len(step.Args) != 2 {
		return nil
	}
	literal, _ := s.Slots[step.Args[1]].Literal.([]int64)
	order, rank := slices.Clone(literal), int64(len(literal))
	for i, dim := range order {
		if dim < -rank || dim >= rank {
			return nil
		}
		if order[i] = (dim + rank) % rank; slices.Contains(order[:i], order[i]) {
			return nil
		}
	}
	return order
}

func (s *simplifier) fixedLiteral(value any) int {
	slot := s.literal(value)
	if slot == len(s.facts) {
		s.facts = append(s.facts, fact{stable: true, fixed: true, maker: NoSlot, owner: NoSlot})
	}
	return slot
}

// keep appends a step, unless an equal one has certainly run already.
func (s *simplifier) keep(step Step) {
	pure := s.settled(step.Results) && s.settled(step.Args) && len(step.Results) > 0
	fixed := pure && s.isFixed(&step)
	// Reusing other results would keep them alive for longer, at a cost in memory.
	if fixed || pure && step.borrows() {
		key := s.keyOf(&step)
		if earlier, found := s.known[string(key)]; found && s.flow.reaches(s.Steps[earlier].Instruction, step.Instruction) {
			for i, slot := range step.Results {
				s.replacement[slot] = s.Steps[earlier].Results[i]
			}
			return
		}
		s.known[string(key)] = len(s.Steps)
	}
	for _, slot := range step.Results {
		f := &s.facts[slot]
		if f.fixed = fixed; f.stable {
			f.maker = len(s.Steps)
			s.describe(slot, &step)
		}
	}
	s.Steps = append(s.Steps, step)
}

// describe passes on what a result inherits from its step's arguments.
func (s *simplifier) describe(slot int, step *Step) {
	f := &s.facts[slot]
	switch {
	case step.borrows():
		source := s.facts[step.Args[0]]
		f.weight, f.dense = source.weight, source.dense && step.Kind != Alias
		s.Slots[slot].Weight = s.Slots[step.Args[0]].Weight
		if step.Kind != Alias || step.Operator == opPermute {
			f.owner = source.owner
		}
	case step.Kind == List:
		f.weight = slices.ContainsFunc(step.Args, func(item int) bool { return s.facts[item].weight })
	case step.Kind == Operator || step.Kind == Convert || step.Kind == Copy:
		f.owner = slot
	}
}

// isFixed reports whether a step gives the same result in every call, without copying a weight.
func (s *simplifier) isFixed(step *Step) bool {
	readsWeight := false
	for _, slot := range step.Args {
		if !s.facts[slot].fixed {
			return false
		}
		readsWeight = readsWeight || s.facts[slot].weight
	}
	switch step.Kind {
	case Move, Alias, List:
		return true
	case Reshape:
		return !readsWeight || s.facts[step.Args[0]].dense
	case Convert, Copy, Dense:
		return !readsWeight
	case Operator:
		return !readsWeight && repeatable[baseName(step.Operator)]
	default:
		return false
	}
}

func (s *simplifier) keyOf(step *Step) []byte {
	key := append(append(s.key[:0], step.Kind...), step.Operator...)
	for _, slot := range step.Args {
		key = binary.AppendUvarint(append(key, 0), uint64(slot))
	}
	for _, layout := range step.Layouts {
		if key = append(key, 1); layout != nil {
			key = append(key, byte(layout.DType))
			for _, dim := range layout.DimOrder {
				key = append(key, byte(dim))
			}
		}
	}
	s.key = key
	return key
}
