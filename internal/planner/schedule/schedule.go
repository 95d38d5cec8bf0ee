// Package schedule turns a graph into steps over numbered slots: branches and loops become jumps,
// and each slot is cleared after its last use.
package schedule

import (
	"errors"
	"fmt"
	"slices"

	"executorch_go/fault"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/lower"
	"executorch_go/internal/planner/passes"
	"executorch_go/internal/system/guard"
	"executorch_go/program"
)

// Plan holds no tensor, so one serves every copy of a model. A runner fills the slots, runs Setup once,
// and runs Steps on a copy of the table for each call.
type Plan struct {
	Graph *ir.Graph
	Slots []Slot
	// Inputs and Outputs are slots. A scalar input has NoSlot.
	Inputs, Outputs []int
	Setup, Steps    []Step
	// Static plans run the same kernels on the same shapes in every call, and read no tensor on the host.
	Static bool
}

// NoSlot marks an input that the plan does not read.
const NoSlot = -1

// Slot holds one value, and then whatever writes in place make of it.
type Slot struct {
	Value *ir.Value
	// Weight names the constant, parameter or buffer that the value is or views, where the file names it.
	Weight string
	// IsHandedOut means that the caller may get the value's memory, as an output or under one.
	IsHandedOut bool
}

// IsTemporary is true of a slot that is empty until a call sets it.
func (s Slot) IsTemporary() bool { return s.Value.Node != nil || s.Value.Origin == ir.Input }

// Steps have the kinds of nodes, except that these two stand in for branches and loops.
const (
	// Move sets its result to its argument.
	Move ir.Kind = "move"
	// Jump goes to Target if its argument is false or has a false element. A loop's jump goes backwards,
	// at most Limit times in a row, and frees its slots only when it falls through.
	Jump ir.Kind = "jump"
)

// Step reads the slots in Args, sets those in Results, and then clears those in Free.
type Step struct {
	Kind ir.Kind
	// Node is what the step carries out, or for a move or a jump is a part of.
	Node                *ir.Node
	Args, Results, Free []int
	Target              int
	// Inner is the plan of the node's inner graph, if it has one.
	Inner *Plan
}

// Limit is the node's limit, where that applies to this step.
func (s Step) Limit() int64 {
	if s.Kind == Move {
		return 0
	}
	return s.Node.Limit
}

// Options adjust planning.
type Options struct {
	lower.Options
	Runner passes.Runner
	// Plain leaves out the optional passes. Such a plan is the oracle for them.
	Plain bool
	// WithoutDropout is for a call in evaluation mode. See passes.SkipDropout.
	WithoutDropout bool
}

// Method takes a method through every stage: lowering, the passes and scheduling.
func Method(method *program.Method, options Options) (*Plan, error) {
	return guard.Value(func() (*Plan, error) { return planned(method, options) })
}

func planned(method *program.Method, options Options) (*Plan, error) {
	graph, err := lower.Method(method, options.Options)
	if err != nil {
		return nil, err
	}
	if options.WithoutDropout {
		passes.SkipDropout(graph)
	}
	for _, pass := range passes.For(options.Runner) {
		if options.Plain && !pass.IsRequired {
			continue
		}
		if err := run(pass, graph); err != nil {
			return nil, fmt.Errorf("method %q cannot be planned: %w", method.Name, err)
		}
	}
	return Of(graph), nil
}

// run names a pass that panics.
func run(pass passes.Pass, graph *ir.Graph) error {
	err := guard.Run(func() error {
		pass.Run(graph)
		return nil
	})
	switch {
	case !errors.Is(err, fault.Internal):
		return err
	case pass.IsRequired:
		return fmt.Errorf("the pass %s failed: %w", pass.Name, err)
	default:
		return fmt.Errorf("the pass %s failed: %w. Set EXECUTORCH_GO_PASSES=0 to load without it", pass.Name, err)
	}
}

// Of schedules a graph, keeping the order of its nodes.
func Of(graph *ir.Graph) *Plan {
	plan := of(graph, nil)
	for _, output := range plan.Outputs {
		plan.Slots[output].IsHandedOut = true
	}
	for _, step := range slices.Backward(plan.Steps) {
		mayShow := step.Kind == ir.Dense || step.Kind == Move || step.Node.IsView()
		if mayShow && slices.ContainsFunc(step.Results, func(slot int) bool { return plan.Slots[slot].IsHandedOut }) {
			plan.Slots[step.Args[0]].IsHandedOut = true
		}
	}
	return plan
}

// of takes the names of the weights that the inputs of an inner graph are.
func of(graph *ir.Graph, inputWeights []string) *Plan {
	e := newEmitter(graph)
	// State keeps its order and stays even if unused, so that all plans of one method agree on it.
	e.slotsOf(graph.State)
	for _, input := range graph.Inputs {
		slot := NoSlot
		if input != nil {
			slot = e.slotOf(input)
		}
		e.plan.Inputs = append(e.plan.Inputs, slot)
	}
	plan := e.plan
	for position, name := range inputWeights {
		plan.Slots[plan.Inputs[position]].Weight = name
	}
	plan.Setup = e.emitAll(graph.Setup)
	plan.Steps = e.emitAll(graph.Body)
	plan.Outputs = e.slotsOf(graph.Body.Last().Args()[:len(graph.Outputs)])
	plan.setLifetimes()
	plan.Static = isStatic(graph)
	return plan
}
