package outline

import (
	"fmt"
	"strings"

	"executorch_go/internal/format/pytree"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
)

// signatureOf leaves out the shapes of gradients, which are those of the parameters.
func signatureOf(method *program.Method) (facts []Fact) {
	for position, index := range method.Inputs {
		value := method.Values[index]
		text := typeOf(value)
		if value.Literal != nil {
			text += " " + ir.LiteralText(value.Literal)
		}
		facts = append(facts, Fact{What: fmt.Sprint("input ", position), Text: text})
	}
	for position, index := range method.Outputs[:len(method.Outputs)-2*len(method.Parameters())] {
		facts = append(facts, Fact{What: fmt.Sprint("output ", position), Text: typeOf(method.Values[index])})
	}
	names := pytree.SignatureOf(method)
	if names.Keywords != nil {
		facts = append(facts, Fact{What: "the naming of the inputs", Text: treeText(names.Keywords)})
	}
	if names.Results != nil {
		facts = append(facts, Fact{What: "the naming of the outputs", Text: treeText(names.Results)})
	}
	for position := range method.Parameters() {
		facts = append(facts, Fact{What: system.Quote(method.Training.Parameters[position]), Text: "a trained parameter"})
	}
	return facts
}

func typeOf(value program.Value) string {
	switch t := value.Tensor; {
	case t == nil:
		return value.Kind.String()
	case t.Dynamic:
		return t.String() + " at most"
	default:
		return t.String()
	}
}

func treeText(tree *pytree.Tree) string {
	if tree.Kind == pytree.Leaf {
		return "_"
	}
	members := generic.Map(tree.Children, treeText)
	for position, key := range tree.Keys {
		members[position] = strings.TrimSuffix(fmt.Sprint(key, "=", members[position]), "=_")
	}
	return "(" + strings.Join(members, ", ") + ")"
}
