package plan

import (
	"encoding/binary"
	"math"

	"executorch_go/program"
	"executorch_go/tensor"
)

// graph is a plan under construction. Its first slots are the method's values. Until finish,
// a jump's Target is an instruction position.
type graph struct {
	Plan
	method   *program.Method
	flow     flow
	literals map[any]int
	// pinned slots are changed in place where the caller can see it, so the steps that write them are never dead.
	pinned []int
	// facts is set by simplify.
	facts []fact
}

func newGraph(method *program.Method, flow flow) *graph {
	g := &graph{method: method, flow: flow, literals: map[any]int{}}
	g.Slots = make([]Slot, len(method.Values), len(method.Values)+len(method.Instructions))
	g.Steps = make([]Step, 0, 3*len(method.Instructions)/2)
	return g
}

func (g *graph) newSlot(slot Slot) int {
	g.Slots = append(g.Slots, slot)
	return len(g.Slots) - 1
}

// like returns a new temporary that is declared as another slot is.
func (g *graph) like(slot int) int { return g.newSlot(Slot{Tensor: g.Slots[slot].Tensor}) }

type (
	intsKey  string
	floatKey uint64
)

// literal returns the one slot for a value, so that equal arguments have equal numbers.
func (g *graph) literal(value any) int {
	key := value
	switch value := value.(type) {
	case []int64:
		packed, _ := binary.Append(nil, binary.LittleEndian, value)
		key = intsKey(packed)
	case float64:
		key = floatKey(math.Float64bits(value))
	case []float64, []bool:
		return g.newSlot(Slot{Kind: Literal, Literal: value})
	}
	slot, known := g.literals[key]
	if !known {
		slot = g.newSlot(Slot{Kind: Literal, Literal: value})
		g.literals[key] = slot
	}
	return slot
}

func (g *graph) emit(step Step) {
	step.Layouts = make([]*tensor.Layout, len(step.Results))
	for i, slot := range step.Results {
		if t := g.Slots[slot].Tensor; t != nil {
			step.Layouts[i] = &t.Layout
		}
	}
	g.Steps = append(g.Steps, step)
}

// unary emits a step from one slot to another, and returns the latter.
func (g *graph) unary(kind Kind, position, from, to int) int {
	g.emit(Step{Kind: kind, Args: []int{from}, Results: []int{to}, Instruction: position})
	return to
}

// staticSizes returns a slot's shape if it is the same in every call.
func (g *graph) staticSizes(slot int) ([]int64, bool) {
	if t := g.Slots[slot].Tensor; t != nil && !t.Dynamic {
		return t.Sizes, true
	}
	return nil, false
}

// borrows reports whether a step's results may share memory with its first argument.
func (s *Step) borrows() bool { return s.Kind == Move || s.Kind == Alias || s.Kind == Reshape }
