package pytree

import (
	"regexp"
	"strconv"
	"strings"
)

// ExecuTorch's own pytree library writes, for example, T2#1#1($,D1#1('name':$)). The numbers count children and leaves.
var (
	compactOpening = regexp.MustCompile(`^([TNLD])\d+(?:#\d+)*\(`)
	compactKey     = regexp.MustCompile(`^(?:'([^']*)'|(-?\d{1,18})):`)
	compactKinds   = map[string]Kind{"T": Tuple, "N": Tuple, "L": List, "D": Dict}
)

func parseCompact(text string) *Tree {
	r := compactReader{rest: text}
	if tree := r.tree(0); r.rest == "" {
		return tree
	}
	return nil
}

type compactReader struct{ rest string }

func (r *compactReader) skip(prefix string) (found bool) {
	r.rest, found = strings.CutPrefix(r.rest, prefix)
	return found
}

func (r *compactReader) match(pattern *regexp.Regexp) []string {
	parts := pattern.FindStringSubmatch(r.rest)
	if parts != nil {
		r.skip(parts[0])
	}
	return parts
}

func (r *compactReader) tree(depth int) *Tree {
	if r.skip("$") {
		return &Tree{Kind: Leaf}
	}
	opening := r.match(compactOpening)
	if opening == nil || depth == maxDepth {
		return nil
	}
	tree := &Tree{Kind: compactKinds[opening[1]]}
	for !r.skip(")") {
		if len(tree.Children) > 0 && !r.skip(",") {
			return nil
		}
		if tree.Kind == Dict {
			key := r.key()
			if key == nil {
				return nil
			}
			tree.Keys = append(tree.Keys, key)
		}
		child := r.tree(depth + 1)
		if child == nil {
			return nil
		}
		tree.Children = append(tree.Children, child)
	}
	return tree
}

func (r *compactReader) key() any {
	parts := r.match(compactKey)
	if parts == nil {
		return nil
	}
	if number, err := strconv.ParseInt(parts[2], 10, 64); err == nil {
		return number
	}
	return parts[1]
}
