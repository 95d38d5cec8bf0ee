package ir

import (
	"errors"
	"fmt"
	"slices"
)

// Validate checks what every pass may assume, and must keep:
//
//   - A value is set once, before its uses, in their region or one around it. Its list of uses is exact.
//   - Each region ends in the one Yield or Return that fits its owner.
//   - A write in place goes to memory of the graph's own, or to state or an input that is marked as written.
//     Nothing reads the old value afterwards, not even through a view.
//   - Setup holds only what is the same in every call, and no output is set there.
func (g *Graph) Validate() error {
	v := validator{
		graph:   g,
		setIn:   map[*Value]*Region{},
		open:    map[*Region]bool{},
		uses:    map[*Value]int{},
		memory:  map[*Value][]*Value{},
		written: map[*Value]bool{},
	}
	if err := v.region(g.Setup); err != nil {
		return err
	}
	v.open[g.Setup] = true
	if err := v.region(g.Body); err != nil {
		return err
	}
	for value, count := range v.uses {
		if count != len(value.uses) {
			return fmt.Errorf("value %d has %d uses, but lists %d", value.ID, count, len(value.uses))
		}
	}
	return nil
}

type validator struct {
	graph *Graph
	setIn map[*Value]*Region
	// open holds the regions around the node that is being checked.
	open map[*Region]bool
	uses map[*Value]int
	// memory holds, for a view, a list or a Dense, the values whose memory it may show.
	memory  map[*Value][]*Value
	written map[*Value]bool
	// writeLog lists the keys of written, so that a branch's writes can be hidden from the other.
	writeLog []*Value
}

func (v *validator) region(region *Region) error {
	v.open[region] = true
	defer delete(v.open, region)
	for node := range region.Nodes() {
		if err := v.node(node, region); err != nil {
			return fmt.Errorf("%s %s of instruction %d: %w", node.Kind, node.Operator, node.Instruction, err)
		}
	}
	ending := Yield
	if region == v.graph.Body {
		ending = Return
	}
	if region != v.graph.Setup && (region.last == nil || region.last.Kind != ending) {
		return fmt.Errorf("a region does not end in a %s", ending)
	}
	return nil
}

func (v *validator) node(node *Node, region *Region) error {
	if node.region != region {
		return errors.New("it does not know its region")
	}
	for position := range node.args {
		if err := v.argument(node, position); err != nil {
			return fmt.Errorf("argument %d: %w", position, err)
		}
	}
	if err := errors.Join(v.counts(node), v.place(node), v.writes(node), v.regions(node)); err != nil {
		return err
	}
	for _, result := range node.Results {
		if err := v.set(result, node, region); err != nil {
			return err
		}
		v.noteMemory(result, node)
	}
	return nil
}

func (v *validator) argument(node *Node, position int) error {
	value := node.args[position]
	v.uses[value]++
	place := node.usePlaces[position]
	if place >= len(value.uses) || value.uses[place] != (Use{Node: node, Position: position}) {
		return errors.New("its value does not list the use")
	}
	if value.Node != nil && !v.open[v.setIn[value]] {
		return errors.New("it is not set at this point")
	}
	if slices.ContainsFunc(v.memoryOf(value), func(shown *Value) bool { return v.written[shown] }) {
		return errors.New("it is read after a write has replaced it")
	}
	return nil
}

func (v *validator) set(value *Value, node *Node, region *Region) error {
	if value.Node != node || v.setIn[value] != nil {
		return errors.New("it sets a value that another node sets")
	}
	v.setIn[value] = region
	v.uses[value] += 0
	return nil
}

func (v *validator) memoryOf(value *Value) []*Value {
	if shown, isView := v.memory[value]; isView {
		return shown
	}
	return []*Value{value}
}

func (v *validator) noteMemory(result *Value, node *Node) {
	if node.IsView() {
		v.memory[result] = v.memoryOf(node.args[0])
	}
	if node.Kind == Dense {
		v.memory[result] = append([]*Value{result}, v.memoryOf(node.args[0])...)
	}
	if node.Kind == List {
		var shown []*Value
		for _, item := range node.args {
			shown = append(shown, v.memoryOf(item)...)
		}
		v.memory[result] = shown
	}
}

// counts checks the numbers of arguments and results.
func (v *validator) counts(node *Node) error {
	args, results := len(node.args), len(node.Results)
	var fits bool
	switch node.Kind {
	case Operator, Scalar:
		fits = node.Operator != "" && (node.Spread || results <= 1)
	case Kernel:
		fits = node.Kernel != "" && (node.Spread || results <= 1)
		if inner := node.Inner; inner != nil {
			if err := inner.Validate(); err != nil {
				return fmt.Errorf("in its inner graph: %w", err)
			}
			fits = fits && len(inner.Inputs) == args && len(inner.Outputs) == results
		}
	case Alias:
		fits = args >= 1 && (node.Spread || results == 1)
	case List:
		fits = results == 1
	case Reshape:
		fits = args == 2 && results == 1
	case Convert, Copy, Dense:
		fits = args == 1 && results == 1 && node.Results[0].Tensor != nil
	case AppendRow:
		fits = args == 3 && results == 2
	case If:
		fits = args == 1 && len(node.Regions) == 2
	case Loop:
		fits = args == results && args == len(node.Carried) && len(node.Regions) == 1
	case Yield:
		owner := node.region.Owner
		fits = owner != nil && (owner.Kind == If && args == len(owner.Results) || owner.Kind == Loop && args == len(owner.Results)+1)
	case Commit:
		fits = args == 2*len(node.Writes)
	case Return:
		fits = args >= len(v.graph.Outputs)
	}
	if !fits {
		return fmt.Errorf("%d arguments and %d results do not fit it", args, results)
	}
	return nil
}

// place checks that a node may stand where it does.
func (v *validator) place(node *Node) error {
	switch {
	case (node.Kind == Yield || node.Kind == Return) && node.next != nil:
		return errors.New("it is not last")
	case node.Kind == Commit && (node.next == nil || node.next.Kind != Return):
		return errors.New("it is not just before the return")
	case node.region != v.graph.Setup:
		return nil
	case slices.ContainsFunc(node.Results, (*Value).Escapes):
		return errors.New("it is in the setup, but a result is written to or handed out")
	}
	for _, arg := range node.args {
		if arg.Origin == Input || arg.Origin == State || arg.Kept != nil && arg.Kept.Varies {
			return errors.New("it is in the setup, but reads what changes between calls")
		}
	}
	return nil
}

func (v *validator) writes(node *Node) error {
	for _, write := range node.Writes {
		target := node.args[write.Position]
		for _, memory := range v.memoryOf(target) {
			if target.Viewed() != nil || memory.Node == nil && (memory.Kept == nil || !memory.Kept.Written) {
				return fmt.Errorf("it writes to argument %d, whose memory is not its own", write.Position)
			}
			if loop := innermostLoop(node.region); loop != nil && !isWithin(v.setIn[memory], loop) {
				return fmt.Errorf("it writes to argument %d, which the next pass of its loop reads", write.Position)
			}
			v.written[memory] = true
			v.writeLog = append(v.writeLog, memory)
		}
		if err := v.set(write.Updated, node, node.region); err != nil {
			return err
		}
	}
	return nil
}

func innermostLoop(region *Region) *Region {
	for ; region.Owner != nil; region = region.Owner.region {
		if region.Owner.Kind == Loop {
			return region
		}
	}
	return nil
}

func isWithin(region, outer *Region) bool {
	for region != nil && region != outer && region.Owner != nil {
		region = region.Owner.region
	}
	return region == outer
}

func (v *validator) regions(node *Node) error {
	start := len(v.writeLog)
	for _, region := range node.Regions {
		if region.Owner != node {
			return errors.New("one of its regions does not know it")
		}
		for _, carried := range node.Carried {
			if err := v.set(carried, node, region); err != nil {
				return err
			}
		}
		if err := v.region(region); err != nil {
			return err
		}
		v.markWritten(v.writeLog[start:], false)
	}
	v.markWritten(v.writeLog[start:], len(node.Regions) > 0)
	return nil
}

func (v *validator) markWritten(values []*Value, written bool) {
	for _, value := range values {
		v.written[value] = written
	}
}
