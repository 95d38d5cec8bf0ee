// Package pytree reads how a method's flat inputs and outputs were nested and named in the exported module.
package pytree

import (
	"slices"
	"strings"

	"executorch_go/program"
)

// maxDepth keeps the walks of a tree, here and in Python, within their stacks.
const maxDepth = 32

// Kind is what a tree is in Python. A class whose fields the file names is a Dict. Any other, a namedtuple too, is a Tuple.
type Kind string

// The kinds.
const (
	Leaf  Kind = "leaf"
	Tuple Kind = "tuple"
	List  Kind = "list"
	Dict  Kind = "dict"
)

// Tree is one value, or a container of trees.
type Tree struct {
	Kind Kind `json:"kind"`
	// Keys has a string or an int64 for each child of a Dict.
	Keys     []any   `json:"keys,omitempty" py:"list[str | int]"`
	Children []*Tree `json:"children,omitempty"`
}

// Leaves counts the values in a tree.
func (t *Tree) Leaves() int {
	if t.Kind == Leaf {
		return 1
	}
	count := 0
	for _, child := range t.Children {
		count += child.Leaves()
	}
	return count
}

func (t *Tree) hasNames() bool {
	return len(t.Keys) > 0 || slices.ContainsFunc(t.Children, (*Tree).hasNames)
}

// Parse returns nil for text that it does not understand. Running a method needs no tree, so that is no error.
func Parse(text string) *Tree {
	if strings.HasPrefix(text, "[") {
		return parseJSON(text)
	}
	return parseCompact(text)
}

// Signature is the names that a method has.
type Signature struct {
	// Positional has the inputs that come before the named ones, if there are such.
	Positional []*Tree `json:"positional,omitempty"`
	// Keywords is a Dict of the other inputs. It is nil if there are none.
	Keywords *Tree `json:"keywords,omitempty"`
	// Results nests the last of the user's outputs, which follow any mutated inputs. It is nil if it has no names.
	Results *Tree `json:"results,omitempty"`
}

// SignatureOf leaves out what does not fit the method.
func SignatureOf(method *program.Method) Signature {
	var signature Signature
	if call := Parse(method.InputTree); call != nil && len(call.Children) == 2 && call.Leaves() == len(method.Inputs) {
		if keywords := call.Children[1]; len(keywords.Keys) > 0 && call.Children[0].Kind != Leaf {
			signature.Positional = call.Children[0].Children
			signature.Keywords = keywords
		}
	}
	userOutputs := len(method.Outputs) - 2*len(method.Parameters())
	if results := Parse(method.OutputTree); results != nil && results.hasNames() && results.Leaves() <= userOutputs {
		signature.Results = results
	}
	return signature
}
