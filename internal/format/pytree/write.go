package pytree

import (
	"encoding/json"

	"executorch_go/internal/system/generic"
)

// Text writes a tree as PyTorch's treespec_dumps does.
func (t *Tree) Text() string { return marshal([]any{protocol, t.spec()}) }

func (t *Tree) spec() spec {
	node := spec{Children: generic.Map(t.Children, (*Tree).spec)}
	if t.Kind != Leaf {
		name := "builtins." + string(t.Kind)
		node.Type = &name
		node.Context = json.RawMessage(marshal(marshal(t.Keys)))
	}
	return node
}

// marshal cannot fail on the strings and numbers of a tree.
func marshal(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

// Flat is a container of leaves.
func Flat(kind Kind, leaves int) *Tree {
	tree := &Tree{Kind: kind}
	for range leaves {
		tree.Children = append(tree.Children, &Tree{Kind: Leaf})
	}
	return tree
}

// Named is a Dict of leaves.
func Named(keys ...string) *Tree {
	tree := Flat(Dict, len(keys))
	tree.Keys = generic.Map(keys, func(key string) any { return key })
	return tree
}
