package schedule

import (
	"fmt"
	"strconv"
	"strings"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/system/generic"
)

// Print shows a plan's steps, with the shapes of their results and the names of their weights.
func (p *Plan) Print() string {
	out := printer{plan: p}
	for _, slot := range p.Inputs {
		if slot != NoSlot {
			out.printf("%s = %s\n", out.typed(slot), p.Slots[slot].Value.Source())
		}
	}
	for slot, held := range p.Slots {
		if held.Value.Kept != nil && held.Value.Origin != ir.Input {
			out.printf("%s = %s\n", out.typed(slot), held.Value.Source())
		}
	}
	out.steps("once, at load", p.Setup)
	out.steps("on each call", p.Steps)
	out.printf("return %s\n%s", out.list(p.Outputs, out.name), out.types.Legend())
	return out.text.String()
}

type printer struct {
	plan  *Plan
	text  strings.Builder
	types ir.Types
}

func (p *printer) printf(format string, args ...any) { fmt.Fprintf(&p.text, format, args...) }

func (p *printer) steps(title string, steps []Step) {
	if len(steps) == 0 {
		return
	}
	p.printf("%s:\n", title)
	for position, step := range steps {
		p.printf("%4d  ", position)
		if len(step.Results) > 0 {
			p.printf("%s = ", p.list(step.Results, p.typed))
		}
		p.printf("%s", p.action(step))
		if len(step.Free) > 0 {
			p.printf("; free %s", p.list(step.Free, p.name))
		}
		p.printf("\n")
	}
}

func (p *printer) action(step Step) string {
	args := p.list(step.Args, p.withWeight)
	switch step.Kind {
	case Move:
		return args
	case Jump:
		return fmt.Sprintf("unless %s, go to %d", args, step.Target)
	}
	text := step.Node.Title() + "(" + args + ")"
	for _, write := range step.Node.Writes {
		text += "; write " + p.name(step.Args[write.Position])
	}
	return text
}

func (p *printer) list(slots []int, show func(slot int) string) string {
	return strings.Join(generic.Map(slots, show), ", ")
}

func (p *printer) name(slot int) string {
	if value := p.plan.Slots[slot].Value; value.Origin == ir.Literal {
		return ir.LiteralText(value.Literal)
	}
	return "$" + strconv.Itoa(slot)
}

func (p *printer) withWeight(slot int) string {
	if weight := p.plan.Slots[slot].Weight; weight != "" {
		return p.name(slot) + " " + strconv.Quote(weight)
	}
	return p.name(slot)
}

func (p *printer) typed(slot int) string {
	if value := p.plan.Slots[slot].Value; value.Tensor != nil {
		return p.name(slot) + ": " + p.types.Of(value)
	}
	return p.name(slot)
}
