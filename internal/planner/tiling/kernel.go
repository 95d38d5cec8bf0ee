package tiling

import (
	"slices"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
)

// draft is a kernel whose inner graph is being built.
type draft struct {
	settings *Settings
	kernel   *ir.Node
	inner    *ir.Graph
	// rows is the number in a tile.
	rows  ir.Size
	parts map[place]*ir.Value
}

// extent is what a kernel cuts up.
type extent struct{ length, rowSize ir.Size }

// newDraft adds a kernel in front of a node. It wants all rows.
func newDraft(graph *ir.Graph, next *ir.Node, settings *Settings, whole extent) *draft {
	none := graph.Literal(nil)
	d := &draft{settings: settings, kernel: ir.NewNode(ir.Kernel, next.Instruction, none, graph.Number(whole.rowSize), none), parts: map[place]*ir.Value{}}
	d.kernel.Kernel = Name
	d.kernel.Settings = settings
	d.kernel.Spread = true
	d.kernel.InsertBefore(next)
	d.inner = graph.AddInner(d.kernel)
	d.rows = graph.Sizes.Atom(min(settings.MostRows, whole.length.Bound()))
	tiles := settings.counter(whole.length, whole.rowSize)
	d.rows.Symbol.Guess = func(measure ir.Measure) int64 { return (measure(whole.length) + tiles(measure) - 1) / tiles(measure) }
	d.inner.Define(d.rows, d.inner.Inputs[rowsArgument])
	return d
}

// addPart gives the kernel an argument that is cut in a dimension, and returns a tile's part of it.
func (d *draft) addPart(p place) *ir.Value {
	part := d.inner.AddInput(p.value)
	part.SetType(part.Tensor.DType, d.shapeInTile(p))
	padding := slices.Repeat([]int{Whole}, len(d.inner.Inputs)-1-len(d.settings.Arguments))
	d.settings.Arguments = append(append(d.settings.Arguments, padding...), p.dim)
	return part
}

func (d *draft) shapeInTile(p place) []ir.Size {
	return slices.Replace(p.value.Shape(), p.dim, p.dim+1, d.rows)
}

// restateShape makes the sizes among a twin's arguments agree with the shape that its result has in a tile.
func (d *draft) restateShape(twin *ir.Node) {
	shape := twin.Results[0].Shape()
	switch {
	case twin.Kind == ir.Reshape, twin.Operator == ops.Expand:
		twin.SetArg(1, d.inner.Numbers(shape))
	case match.Regroups(twin):
		// Squeezing would also take a tile of one row for a dimension to drop.
		twin.Kind, twin.Operator = ir.Reshape, ""
		twin.SetArgs([]*ir.Value{twin.Arg(0), d.inner.Numbers(shape)})
	case twin.Operator == ops.Full:
		twin.SetArg(0, d.inner.Numbers(shape))
	}
}
