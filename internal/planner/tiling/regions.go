package tiling

import (
	"cmp"
	"maps"
	"slices"

	"executorch_go/internal/planner/ir"
)

// region is nodes that can run together. It has all that its outputs need of the values inside.
type region struct {
	*swollen
	// next is the node that it will stand in front of.
	next    *ir.Node
	has     map[*ir.Node]bool
	outputs []*ir.Value
}

// sorted lists the region's nodes in order.
func (r *region) sorted() []*ir.Node {
	return slices.SortedFunc(maps.Keys(r.has), func(a, b *ir.Node) int { return cmp.Compare(r.order[a], r.order[b]) })
}

// readsInside reports whether a node is part of some region.
func (s *swollen) readsInside(node *ir.Node) bool {
	isSwollenInside := func(value *ir.Value) bool { return s.is[value] && s.isInside[value] }
	reads := slices.ContainsFunc(node.Args(), func(arg *ir.Value) bool {
		return isSwollenInside(arg) || arg.Maker(ir.List) != nil && slices.ContainsFunc(arg.Node.Args(), isSwollenInside)
	})
	return (reads || s.leadsInside(node)) && s.labelsOf(node) != nil
}

// outputsOf lists the results of such a node that are needed outside.
func (s *swollen) outputsOf(node *ir.Node) []*ir.Value {
	return slices.DeleteFunc(slices.Clone(node.Results), func(result *ir.Value) bool {
		isOutside := func(reader *ir.Node) bool { return !s.isInside[result] || !s.readsInside(reader) }
		return !slices.ContainsFunc(readersOf(result), isOutside)
	})
}

func (s *swollen) regions() (found []*region) {
	// latest has the last region that each node is in.
	latest := map[*ir.Node]*region{}
	for _, node := range s.nodes {
		if !s.readsInside(node) || len(s.outputsOf(node)) == 0 {
			continue
		}
		own := &region{swollen: s, next: node, has: map[*ir.Node]bool{}, outputs: s.outputsOf(node)}
		operands := own.collect(node)
		joined := own
		for _, shared := range slices.Backward(own.sorted()) {
			if earlier := latest[shared]; earlier != nil {
				if s.moveBefore(earlier.next, operands...) {
					joined = earlier
				}
				break
			}
		}
		if joined == own {
			found = append(found, own)
		} else {
			maps.Copy(joined.has, own.has)
			joined.outputs = append(joined.outputs, own.outputs...)
		}
		for member := range own.has {
			latest[member] = joined
		}
	}
	return found
}

// collect adds a node and what it needs inside, and returns what those read from outside.
func (r *region) collect(node *ir.Node) (outside []*ir.Value) {
	r.has[node] = true
	for _, arg := range slices.Concat(r.labels[node].Operands, node.Args()) {
		switch {
		case r.isInside[arg] && !r.has[arg.Node]:
			outside = append(outside, r.collect(arg.Node)...)
		case !r.isInside[arg] && !isListOfTensors(arg):
			outside = append(outside, arg)
		}
	}
	return outside
}

func isListOfTensors(value *ir.Value) bool {
	return value.Maker(ir.List) != nil && value.Node.Arg(0).Tensor != nil
}

// moveBefore has some values made before a node, if that takes only a few small steps that do not need a region.
// The gradient of the loss is ready in this way before the loss itself is.
func (s *swollen) moveBefore(next *ir.Node, values ...*ir.Value) bool {
	var moved []*ir.Node
	var visit func(value *ir.Value, depth int) bool
	visit = func(value *ir.Value, depth int) bool {
		node := value.Node
		if position, isKnown := s.order[node]; !isKnown || position < s.order[next] || slices.Contains(moved, node) {
			return true
		}
		if len(moved)+depth > maxReach || !node.IsPure() || node.Inner != nil || s.readsInside(node) {
			return false
		}
		isReady := !slices.ContainsFunc(node.Args(), func(arg *ir.Value) bool { return !visit(arg, depth+1) })
		moved = append(moved, node)
		return isReady
	}
	if slices.ContainsFunc(values, func(value *ir.Value) bool { return !visit(value, 0) }) {
		return false
	}
	for _, node := range moved {
		node.InsertBefore(next)
		s.order[node] = s.order[next] - 1
	}
	return true
}
