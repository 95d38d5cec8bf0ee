package tiling

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/labels"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
)

// How many times larger than its operands a result must be, to count as swollen.
const (
	// Under a softmax, a product is scores or logits, whatever its factors.
	softmaxRatio   = 2
	productRatio   = 4
	broadcastRatio = 16
)

// maxReach bounds the walks from one node to others.
const maxReach = 64

// These bound the walk from a weight with LoRA's update back to its factors.
const deepestUpdate, maxUpdateArguments = 8, 3

// swollen knows which values are, and the smaller ones that are worked out between them.
type swollen struct {
	graph *ir.Graph
	nodes []*ir.Node
	// labels has the body's own nodes that can be tiled.
	labels map[*ir.Node]*labels.Labels
	// order has even numbers, which leave room for the nodes that are moved.
	order map[*ir.Node]int
	is    map[*ir.Value]bool
	// isInside has the swollen values that can stay inside a tile, and those between them, such as the sums of rows.
	isInside map[*ir.Value]bool
}

func count(value *ir.Value) int64 {
	if value.Tensor == nil {
		return 0
	}
	return value.Tensor.Count()
}

func isProduct(node *ir.Node) bool { return node.Op().Shape == ops.Multiplied }

// isAsLarge allows for a slice.
func isAsLarge(value, other *ir.Value) bool { return count(value) > count(other)/2 }

func findSwollen(graph *ir.Graph, leastElements int64) *swollen {
	s := &swollen{
		graph:    graph,
		nodes:    slices.Collect(graph.Body.Nodes()),
		labels:   map[*ir.Node]*labels.Labels{},
		order:    map[*ir.Node]int{},
		is:       map[*ir.Value]bool{},
		isInside: map[*ir.Value]bool{},
	}
	var pending []*ir.Value
	for position, node := range s.nodes {
		s.order[node] = 2 * position
		if len(node.Results) == 1 && count(node.Results[0]) > leastElements {
			pending = append(pending, s.seedsAt(node)...)
		}
	}
	for len(pending) > 0 {
		value := pending[0]
		pending = pending[1:]
		if !s.is[value] {
			s.is[value] = true
			pending = append(pending, s.neighbours(value)...)
		}
	}
	s.findInside()
	return s
}

func (s *swollen) labelsOf(node *ir.Node) *labels.Labels {
	if node == nil || node.Region() != s.graph.Body {
		return nil
	}
	if _, isKnown := s.labels[node]; !isKnown {
		s.labels[node] = nil
		if len(node.Results) > 0 && s.graph.CanCompute(node.Results[0].Shape()...) {
			s.labels[node] = labels.Of(node, s.graph.Sizes)
		}
	}
	return s.labels[node]
}

// swelling is how many times larger a node's result is than any operand but a weight.
func (s *swollen) swelling(node *ir.Node) (ratio int64, readsWeight bool) {
	largest := int64(1)
	for _, operand := range s.labelsOf(node).Operands {
		if match.IsWeight(operand) || isProduct(node) && isMadeOfWeights(operand, deepestUpdate) {
			readsWeight = true
		} else {
			largest = max(largest, count(operand))
		}
	}
	return count(node.Results[0]) / largest, readsWeight
}

// isMadeOfWeights is true of a weight to which LoRA's update is added, as a router's is.
func isMadeOfWeights(value *ir.Value, depth int) bool {
	if value.Tensor == nil || match.IsWeight(value) {
		return true
	}
	isOther := func(arg *ir.Value) bool { return !isMadeOfWeights(arg, depth-1) }
	isComputed := value.Origin == ir.Result && !value.IsDynamic() && value.Node.Arg(0).Tensor != nil
	return depth > 0 && isComputed && len(value.Node.Args()) <= maxUpdateArguments && !slices.ContainsFunc(value.Node.Args(), isOther)
}

func (s *swollen) seedsAt(node *ir.Node) []*ir.Value {
	l := s.labelsOf(node)
	if l == nil {
		return nil
	}
	ratio, readsWeight := s.swelling(node)
	isFloating := !node.Results[0].Tensor.DType.IsIntegral()
	switch {
	case s.isSoftmax(node):
		return s.productUnder(node.Results[0])
	case readsWeight || !isFloating:
		return nil
	case isProduct(node) && ratio >= productRatio, len(l.Operands) == 2 && ratio >= broadcastRatio:
		return node.Results
	default:
		return nil
	}
}

// isSoftmax also knows one that is written out, by the sum of its exponentials.
func (s *swollen) isSoftmax(node *ir.Node) bool {
	isSum := func(reader *ir.Node) bool { return reader.Operator == ops.Sum }
	isWrittenOut := node.Operator == "aten::exp.out" && slices.ContainsFunc(readersOf(node.Results[0]), isSum)
	return isWrittenOut || node.Operator == ops.Softmax || node.Operator == ops.LogSoftmax
}

// productUnder finds one that a value is made of. Any others are its neighbours.
func (s *swollen) productUnder(value *ir.Value) []*ir.Value {
	pending := []*ir.Value{value}
	for next := 0; next < min(len(pending), maxReach); next++ {
		node := pending[next].Node
		l := s.labelsOf(node)
		switch {
		case l == nil || !isAsLarge(pending[next], value):
		case !isProduct(node):
			pending = append(pending, l.Operands...)
		default:
			if ratio, _ := s.swelling(node); ratio >= softmaxRatio {
				return node.Results
			}
		}
	}
	return nil
}

// neighbours lists the values of about the same size that a swollen one is made of, or meets. A product ends that.
func (s *swollen) neighbours(value *ir.Value) (found []*ir.Value) {
	for _, node := range append(readersOf(value), value.Node) {
		l := s.labelsOf(node)
		if l == nil || isProduct(node) {
			continue
		}
		for _, other := range slices.Concat(l.Operands, node.Results) {
			if isAsLarge(other, value) && s.labelsOf(other.Node) != nil && !match.IsWeight(other) {
				found = append(found, other)
			}
		}
	}
	return found
}

// readersOf looks through lists.
func readersOf(value *ir.Value) (readers []*ir.Node) {
	for _, use := range value.Uses() {
		if use.Node.Kind == ir.List {
			readers = append(readers, readersOf(use.Node.Results[0])...)
		} else {
			readers = append(readers, use.Node)
		}
	}
	return readers
}

func (s *swollen) findInside() {
	// A node that cannot be tiled needs all of its operand, which then stands outside, with its views.
	isWhole := map[*ir.Value]bool{}
	for value := range s.is {
		needsAll := func(reader *ir.Node) bool {
			isOutput := (reader.Kind == ir.Copy || reader.Kind == ir.Dense) && reader.Results[0].Escapes()
			return isOutput || s.labelsOf(reader) == nil
		}
		if slices.ContainsFunc(readersOf(value), needsAll) {
			for ; value != nil; value = value.Viewed() {
				isWhole[value] = true
			}
		}
	}
	// A reduction over one dimension, and what follows from it, may lead back to a swollen value.
	rowsOf := map[*ir.Value]int64{}
	for _, node := range s.nodes {
		for _, value := range node.Results {
			isWhole[value] = isWhole[value] || isWhole[value.Viewed()]
			switch {
			case s.is[value]:
				s.isInside[value] = !isWhole[value]
				rowsOf[value] = count(value) / max(1, slices.Max(append([]int64{1}, value.Tensor.Sizes...)))
			case len(rowsOf) > 0 && !isProduct(node):
				s.followRows(value, rowsOf)
			}
		}
	}
	for _, node := range slices.Backward(s.nodes) {
		for _, value := range node.Results {
			if rowsOf[value] > 0 && !s.is[value] {
				s.isInside[value] = slices.ContainsFunc(readersOf(value), s.leadsInside)
			}
		}
	}
}

func (s *swollen) followRows(value *ir.Value, rowsOf map[*ir.Value]int64) {
	for _, arg := range value.Node.Args() {
		isOutside := s.is[arg] && !s.isInside[arg]
		if rowsOf[arg] > 0 && !isOutside && count(value) >= rowsOf[arg] && s.labelsOf(value.Node) != nil {
			rowsOf[value] = rowsOf[arg]
		}
	}
}

func (s *swollen) leadsInside(reader *ir.Node) bool {
	return slices.ContainsFunc(reader.Results, func(result *ir.Value) bool { return s.isInside[result] })
}
