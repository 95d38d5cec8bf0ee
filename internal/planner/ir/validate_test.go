package ir

import (
	"strings"
	"testing"

	"executorch_go/program"
	"executorch_go/tensor"
)

// sample is y = sin(x); view = t(y); cos(view); y += 1; return y.
type sample struct {
	*Graph
	sin, view, cos, write *Node
}

func newSample() sample {
	g := New()
	declared := &program.Tensor{Layout: tensor.Contiguous(tensor.Float32, 2)}
	x := g.NewValue(Input, declared)
	x.Kept = &Kept{}
	g.Inputs = []*Value{x}
	add := func(kind Kind, operator string, arg *Value) *Node {
		node := NewNode(kind, 0, arg)
		node.Operator = operator
		g.Body.Append(node)
		return node
	}
	s := sample{Graph: g, sin: add(Operator, "sin", x)}
	y := g.AddResult(s.sin, declared)
	s.view = add(Alias, "t", y)
	s.cos = add(Operator, "cos", g.AddResult(s.view, declared))
	g.AddResult(s.cos, declared)
	s.write = add(Operator, "add_", y)
	add(Return, "", g.AddWrite(s.write, 0))
	return s
}

func TestValidateFindsWhatAPassCanBreak(t *testing.T) {
	if err := newSample().Validate(); err != nil {
		t.Fatal(err)
	}
	for part, spoil := range map[string]func(s sample){
		"not set at this point":       func(s sample) { s.cos.InsertBefore(s.sin) },
		"read after a write":          func(s sample) { s.cos.InsertBefore(s.Body.Last()) },
		"whose memory is not its own": func(s sample) { s.write.SetArg(0, s.Inputs[0]) },
		"does not list the use":       func(s sample) { s.cos.Args()[0] = s.Inputs[0] },
		"but lists 2":                 func(s sample) { NewNode(List, 0, s.Inputs[0]) },
		"another node sets":           func(s sample) { s.cos.Results[0] = s.sin.Results[0] },
		"do not fit it":               func(s sample) { s.cos.Kind = Reshape },
		"does not end in a return":    func(s sample) { s.Body.Last().Remove() },
		"it is in the setup":          func(s sample) { s.Setup.Append(s.sin) },
	} {
		s := newSample()
		spoil(s)
		if err := s.Validate(); err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want %q", err, part)
		}
	}
}

func TestADenseResultMayBeItsArgument(t *testing.T) {
	s := newSample()
	y := s.sin.Results[0]
	dense := NewNode(Dense, 0, y)
	dense.InsertBefore(s.write)
	s.write.SetArg(0, s.AddResult(dense, y.Tensor))
	if err := s.Validate(); err != nil || !y.Escapes() {
		t.Errorf("got %v, and Escapes is %v", err, y.Escapes())
	}
	s.cos.InsertBefore(s.Body.Last())
	if err := s.Validate(); err == nil || !strings.Contains(err.Error(), "read after a write") {
		t.Errorf("got %v", err)
	}
}

func TestUsesFollowEdits(t *testing.T) {
	s := newSample()
	x, view := s.Inputs[0], s.view.Results[0]
	view.ReplaceWith(x)
	s.view.Remove()
	if err := s.Validate(); err != nil || len(view.Uses()) != 0 || len(x.Uses()) != 2 || len(s.sin.Results[0].Uses()) != 1 {
		t.Errorf("%v:\n%s", err, s.Print())
	}
}
