package ir

import (
	"fmt"
	"strconv"
	"strings"

	"executorch_go/internal/system/generic"
)

// Print shows a graph. Values and symbols are numbered as they appear, so equal graphs print alike.
func (g *Graph) Print() string {
	p := printer{numbers: map[*Value]int{}}
	for _, input := range g.Inputs {
		if input != nil {
			p.declare(input)
		}
	}
	for _, state := range g.State {
		p.declare(state)
	}
	for node := range g.Walk() {
		for _, arg := range node.args {
			if arg.Kept != nil {
				p.declare(arg)
			}
		}
	}
	if g.Setup.first != nil {
		p.line(0, "setup")
		p.region(g.Setup, 1)
	}
	p.line(0, "body")
	p.region(g.Body, 1)
	return p.text.String() + p.types.Legend()
}

type printer struct {
	text    strings.Builder
	numbers map[*Value]int
	types   Types
}

func (p *printer) line(depth int, text string) {
	p.text.WriteString(strings.Repeat("  ", depth) + text + "\n")
}

func (p *printer) declare(value *Value) {
	if _, declared := p.numbers[value]; !declared {
		p.line(0, p.typed(value)+" = "+value.Source())
	}
}

func (p *printer) region(region *Region, depth int) {
	for node := range region.Nodes() {
		p.line(depth, p.node(node))
		for i, inner := range node.Regions {
			if i > 0 {
				p.line(depth, "else")
			}
			p.region(inner, depth+1)
		}
		if node.Inner != nil {
			p.line(depth+1, "takes "+strings.Join(generic.Map(node.Inner.Inputs, p.name), ", "))
			p.region(node.Inner.Body, depth+1)
		}
	}
}

func (p *printer) node(node *Node) string {
	var left []string
	for _, result := range node.Results {
		left = append(left, p.typed(result))
	}
	var args []string
	for position, arg := range node.args {
		text := p.name(arg)
		if node.Kind == Loop {
			text = p.name(node.Carried[position]) + " = " + text
		}
		args = append(args, text)
	}
	for _, write := range node.Writes {
		args[write.Position] += " -> " + p.name(write.Updated)
	}
	text := node.Title() + "(" + strings.Join(args, ", ") + ")"
	if len(left) == 0 {
		return text
	}
	return strings.Join(left, ", ") + " = " + text
}

func (p *printer) name(value *Value) string {
	if value.Origin == Literal {
		return LiteralText(value.Literal)
	}
	if _, numbered := p.numbers[value]; !numbered {
		p.numbers[value] = len(p.numbers)
	}
	return "%" + strconv.Itoa(p.numbers[value])
}

func (p *printer) typed(value *Value) string {
	if value.Tensor == nil {
		return p.name(value)
	}
	return p.name(value) + ": " + p.types.Of(value)
}

// Title names what a node does.
func (n *Node) Title() string {
	switch n.Kind {
	case Operator, Scalar:
		return escaped(n.Operator)
	case Alias:
		return "view " + escaped(n.Operator)
	case Kernel:
		title := "kernel " + n.Kernel
		if n.Settings != nil {
			title += fmt.Sprintf("{%v}", n.Settings)
		}
		if n.Operator != "" {
			title += " for " + escaped(n.Operator)
		}
		return title
	default:
		return string(n.Kind)
	}
}

// escaped keeps a name from a file from acting on a terminal.
func escaped(name string) string {
	quoted := strconv.Quote(name)
	return quoted[1 : len(quoted)-1]
}

// Source describes a value that outlasts a call.
func (v *Value) Source() string {
	text := string(v.Origin)
	if v.Kept.Trainable {
		text = "parameter"
	}
	if v.Kept.Name != "" {
		text += " " + strconv.Quote(v.Kept.Name)
	}
	if v.Kept.Shared {
		text += ", shared"
	}
	if v.Kept.Written {
		text += ", written"
	}
	if v.Kept.Varies {
		text += ", varies"
	}
	return text
}

// LiteralText shows a literal.
func LiteralText(literal any) string {
	switch literal := literal.(type) {
	case nil:
		return "none"
	case string:
		return strconv.Quote(literal)
	default:
		return strings.ReplaceAll(fmt.Sprint(literal), " ", ", ")
	}
}

// Types shows the dtypes and shapes of tensors, and names their symbols. Its zero value is ready for use.
type Types struct {
	numbers map[*Symbol]int
	symbols []*Symbol
}

// Of shows a tensor, as in "float32[s0, 8]".
func (t *Types) Of(value *Value) string {
	var sizes []string
	for _, size := range value.Shape() {
		sizes = append(sizes, t.size(size))
	}
	text := value.Tensor.DType.String() + "[" + strings.Join(sizes, ", ") + "]"
	if !value.Tensor.IsContiguous() {
		text += " in order " + LiteralText(value.Tensor.DimOrder)
	}
	return text
}

func (t *Types) size(size Size) string {
	if size.Symbol == nil {
		return strconv.FormatInt(size.Fixed, 10)
	}
	if _, named := t.numbers[size.Symbol]; !named {
		if t.numbers == nil {
			t.numbers = map[*Symbol]int{}
		}
		t.numbers[size.Symbol] = len(t.symbols)
		t.symbols = append(t.symbols, size.Symbol)
	}
	return "s" + strconv.Itoa(t.numbers[size.Symbol])
}

// Legend is a line with the bounds of the symbols that were shown, or nothing if there were none.
func (t *Types) Legend() string {
	var bounds []string
	for number, symbol := range t.symbols {
		if symbol.Bound != NoBound {
			bounds = append(bounds, fmt.Sprintf("s%d <= %d", number, symbol.Bound))
		}
	}
	if len(bounds) == 0 {
		return ""
	}
	return "where " + strings.Join(bounds, ", ") + "\n"
}
