package pytree

import (
	"fmt"
	"strings"
	"testing"

	"executorch_go/program"
)

func show(t *Tree) string {
	switch {
	case t == nil:
		return "nil"
	case t.Kind == Leaf:
		return "$"
	}
	var parts []string
	for position, child := range t.Children {
		part := show(child)
		if t.Kind == Dict {
			part = fmt.Sprintf("%#v:%s", t.Keys[position], part)
		}
		parts = append(parts, part)
	}
	return fmt.Sprintf("%s(%s)", t.Kind, strings.Join(parts, " "))
}

const leaf = `{"type": null, "context": null, "children_spec": []}`

func pair(kind, context string) string {
	return fmt.Sprintf(`[1, {"type": %q, "context": %s, "children_spec": [%s, %s]}]`, kind, context, leaf, leaf)
}

var examples = map[string]string{
	"[1, " + leaf + "]":                                             "$",
	pair("builtins.list", `"null"`):                                 "list($ $)",
	pair("builtins.dict", `"[\"a\", 7]"`):                           `dict("a":$ 7:$)`,
	pair("builtins.dict", `"[\"a\", 0.5]"`):                         "tuple($ $)",
	pair("builtins.dict", `"[\"a\"]"`):                              "tuple($ $)",
	pair("my.Fields", `"[[\"a\", \"b\"], [\"unset\"]]"`):            `dict("a":$ "b":$)`,
	pair("collections.namedtuple", `"my.Point"`):                    "tuple($ $)",
	pair("collections.defaultdict", `{"dict_context": ["a", "b"]}`): `dict("a":$ "b":$)`,
	"[2, " + leaf + "]":                                             "nil",
	"T2#2#0(T2#1#1($,$),D0())":                                      "tuple(tuple($ $) dict())",
	"D2#1#2('a,:':$,-2:L2#1#1($,$))":                                `dict("a,:":$ -2:list($ $))`,
	"D1#1($)":                                                       "nil",
	"T1#1($":                                                        "nil",
	"$$":                                                            "nil",
	"":                                                              "nil",
	strings.Repeat("L1#1(", 33) + "$" + strings.Repeat(")", 33): "nil",
}

func TestParse(t *testing.T) {
	for text, want := range examples {
		if got := show(Parse(text)); got != want {
			t.Errorf("%s gives %s, not %s", text, got, want)
		}
	}
}

func TestATreeThatDoesNotFitItsMethodGivesNoNames(t *testing.T) {
	method := &program.Method{
		Inputs:     []int{0, 1},
		Outputs:    []int{2},
		InputTree:  "T2#1#1(T1#1($),D1#1('mask':$))",
		OutputTree: "D1#1('loss':$)",
	}
	if s := SignatureOf(method); len(s.Positional) != 1 || show(s.Keywords) != `dict("mask":$)` || s.Results == nil {
		t.Errorf("got %+v", s)
	}
	method.Inputs, method.Outputs = []int{0, 1, 2}, nil
	if s := SignatureOf(method); s.Positional != nil || s.Keywords != nil || s.Results != nil {
		t.Errorf("got %+v", s)
	}
}

func FuzzParse(f *testing.F) {
	for text := range examples {
		f.Add(text)
	}
	// show fails on a dict that lacks a key for a child.
	f.Fuzz(func(_ *testing.T, text string) { show(Parse(text)) })
}
