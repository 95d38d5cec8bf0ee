package outline

import (
	"slices"
	"strings"

	"executorch_go/internal/model/lora"
	"executorch_go/internal/planner/ops"
)

// Places tells a user where in a model a step is, and what its numbers are for.
type Places struct {
	steps []Step
	// before and after hold the nearest named weight among what leads to each step, and among what it leads to.
	before, after []nearby
	readers       [][]int
}

type nearby struct {
	weight   string
	distance int
}

func (n nearby) isNearerThan(other nearby) bool {
	return n.weight != "" && (other.weight == "" || n.distance < other.distance)
}

// PlacesIn looks only along the flow of values or only against it, since a mask would else join all layers.
func PlacesIn(method *Method) *Places {
	count := len(method.Steps)
	p := &Places{steps: method.Steps, before: make([]nearby, count), after: make([]nearby, count), readers: make([][]int, count)}
	for position, step := range p.steps {
		for _, operand := range step.Operands {
			if operand.Kind == Computed {
				p.readers[operand.Index] = append(p.readers[operand.Index], position)
				p.offer(&p.before[position], p.before[operand.Index], operand.Index)
			}
		}
		if own := p.weightOf(position); own != "" {
			p.before[position] = nearby{weight: own}
		}
	}
	for position := count - 2; position >= 0; position-- {
		p.after[position].weight = p.weightOf(position)
		for _, reader := range p.readers[position] {
			p.offer(&p.after[position], p.after[reader], reader)
		}
	}
	return p
}

// offer takes the weight that is near a neighbour, if none is nearer. A view adds no distance.
func (p *Places) offer(best *nearby, found nearby, neighbour int) {
	if !p.steps[neighbour].IsView() {
		found.distance++
	}
	if found.isNearerThan(*best) {
		*best = found
	}
}

// Unviewed follows an operand back through views.
func (p *Places) Unviewed(operand Operand) Operand {
	// A long chain would take quadratic time, and no exporter writes one.
	const longestChain = 32
	for range longestChain {
		if operand.Kind != Computed || !p.steps[operand.Index].IsView() {
			break
		}
		operand = p.steps[operand.Index].Operands[0]
	}
	return operand
}

// weightOf names the first named weight that a step reads. The Return is near none.
func (p *Places) weightOf(position int) string {
	for _, operand := range p.steps[position].Operands {
		if source := p.Unviewed(operand); source.Kind == Weight && source.Text != "" && position < len(p.steps)-1 {
			return source.Text
		}
	}
	return ""
}

// NearestWeight is empty if the step has to do with no named weight.
func (p *Places) NearestWeight(position int) string {
	if position == len(p.steps)-1 {
		return ""
	}
	if p.before[position].isNearerThan(p.after[position]) {
		return p.before[position].weight
	}
	return p.after[position].weight
}

// Role is what a number is for.
type Role string

// The roles that are recognised.
const (
	NoRole      Role = ""
	LoRAScale   Role = "lora_scale"
	NormEpsilon Role = "norm_epsilon"
)

// RoleOf is NoRole for any other literal among a step's operands.
func (p *Places) RoleOf(position, operand int) Role {
	step := p.steps[position]
	name, _, _ := strings.Cut(step.Operator, ".")
	switch {
	case name == "aten::mul" && slices.ContainsFunc(step.Operands, p.isLoRAProduct):
		return LoRAScale
	case name == "aten::add" && operand < 2 && slices.ContainsFunc(p.readers[position], p.takesRoot):
		return NormEpsilon
	case strings.Contains(name, "native_") && strings.Contains(name, "_norm") && !strings.HasSuffix(name, "_backward") &&
		operand == len(step.Operands)-1:
		return NormEpsilon
	default:
		return ""
	}
}

func (p *Places) isLoRAProduct(operand Operand) bool {
	source := p.Unviewed(operand)
	isProduct := source.Kind == Computed && ops.Lookup(p.steps[source.Index].Operator).Product != nil
	return isProduct && lora.IsFactor(p.weightOf(source.Index))
}

func (p *Places) takesRoot(position int) bool {
	step := p.steps[position]
	name, _, _ := strings.Cut(step.Operator, ".")
	hasRootPower := slices.Contains(step.Operands, literal("-0.5")) || slices.Contains(step.Operands, literal("0.5"))
	return name == "aten::rsqrt" || name == "aten::sqrt" || name == "aten::pow" && hasRootPower
}
