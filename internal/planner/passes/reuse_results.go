package passes

import (
	"encoding/binary"

	"executorch_go/internal/planner/ir"
)

// reuseResults replaces a view, a size or an invariant by an equal one that was made before it.
// Reusing any other result would keep it alive for longer, at a cost in memory.
func reuseResults(graph *ir.Graph) {
	r := reuser{invariants: newInvariants(graph), earlier: map[string]*ir.Node{}}
	r.region(graph.Body)
}

type reuser struct {
	invariants invariants
	// earlier holds the nodes that have certainly run by now, by their keys.
	earlier map[string]*ir.Node
	key     []byte
}

func (r *reuser) region(region *ir.Region) {
	var added []string
	for node := range region.Nodes() {
		for _, inner := range node.Regions {
			r.region(inner)
		}
		isInvariant := r.invariants.visit(node)
		if !isInvariant && !node.IsView() && node.Instruction != ir.NoInstruction {
			continue
		}
		r.setKey(node)
		if twin := r.earlier[string(r.key)]; twin != nil {
			for position, result := range node.Results {
				result.ReplaceWith(twin.Results[position])
			}
			node.Remove()
			continue
		}
		key := string(r.key)
		r.earlier[key] = node
		added = append(added, key)
	}
	for _, key := range added {
		delete(r.earlier, key)
	}
}

// setKey writes down all that a node's results depend on.
func (r *reuser) setKey(node *ir.Node) {
	key := r.key[:0]
	key = append(key, node.Kind...)
	key = binary.AppendUvarint(key, uint64(len(node.Operator)))
	key = append(key, node.Operator...)
	key = binary.AppendVarint(key, node.Limit)
	key = binary.AppendUvarint(key, uint64(len(node.Args())))
	for _, arg := range node.Args() {
		key = binary.AppendUvarint(key, uint64(arg.ID))
	}
	for _, result := range node.Results {
		key = append(key, '=')
		if result.Tensor != nil {
			key = append(key, byte(result.Tensor.DType), byte(len(result.Tensor.DimOrder)))
			for _, dim := range result.Tensor.DimOrder {
				key = append(key, byte(dim))
			}
		}
	}
	r.key = key
}
