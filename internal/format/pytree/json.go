package pytree

import "encoding/json"

// protocol is the version of the text.
const protocol = 1

// spec is a node as PyTorch's treespec_dumps writes it.
type spec struct {
	// Type is absent for a leaf.
	Type *string `json:"type"`
	// Context is, for most types, a string that holds more JSON.
	Context  json.RawMessage `json:"context"`
	Children []spec          `json:"children_spec"`
}

func parseJSON(text string) *Tree {
	var version int
	var root spec
	if json.Unmarshal([]byte(text), &[]any{&version, &root}) != nil || version != protocol {
		return nil
	}
	return root.tree(0)
}

func (s spec) tree(depth int) *Tree {
	if s.Type == nil {
		return &Tree{Kind: Leaf}
	}
	if depth == maxDepth {
		return nil
	}
	tree := &Tree{Kind: Tuple}
	for _, child := range s.Children {
		subtree := child.tree(depth + 1)
		if subtree == nil {
			return nil
		}
		tree.Children = append(tree.Children, subtree)
	}
	if keys := s.keys(); keys != nil && len(keys) == len(s.Children) {
		tree.Kind = Dict
		tree.Keys = keys
	} else if *s.Type == "builtins.list" {
		tree.Kind = List
	}
	return tree
}

// keys is nil unless the context names the children.
func (s spec) keys() []any {
	var defaultDict struct {
		Keys json.RawMessage `json:"dict_context"`
	}
	if json.Unmarshal(s.Context, &defaultDict) == nil {
		return decodeKeys(defaultDict.Keys)
	}
	var context string
	if json.Unmarshal(s.Context, &context) != nil {
		return nil
	}
	// A dataclass has two lists: the fields that are set, and those that are None.
	var fields [][]any
	if json.Unmarshal([]byte(context), &fields) == nil && len(fields) == 2 {
		return plainKeys(fields[0])
	}
	return decodeKeys([]byte(context))
}

func decodeKeys(text []byte) []any {
	var keys []any
	if json.Unmarshal(text, &keys) != nil {
		return nil
	}
	return plainKeys(keys)
}

// plainKeys is nil unless each key is a string or a whole number.
func plainKeys(keys []any) []any {
	for position, key := range keys {
		if number, isNumber := key.(float64); isNumber && number == float64(int64(number)) {
			keys[position] = int64(number)
		} else if _, isText := key.(string); !isText {
			return nil
		}
	}
	return keys
}
