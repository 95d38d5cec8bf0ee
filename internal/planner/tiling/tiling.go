// Package tiling runs the nodes around a swollen tensor, such as attention's scores or a language model's logits,
// on a few of its rows at a time. It knows no architecture, only which dimensions each operator treats independently.
//
// Nodes that cannot run together, as in the forward and the backward pass of attention, each get their own copy of
// what leads up to them. So a swollen tensor is never kept.
package tiling

import (
	"fmt"
	"slices"

	"executorch_go/internal/planner/ir"
)

// Name is the kernel's name in a plan.
const Name = "tiles"

// The first arguments of the kernel. The inner graph gets the number of rows in its tile for the first.
const (
	rowsArgument = iota
	// rowSizeArgument is the number of elements in one row of the largest tensor.
	rowSizeArgument
	// WantedArgument is none, or has a bool for each row. The results are 0 in the rows where that is false.
	WantedArgument
)

// Whole marks an argument that each tile gets all of, and Summed a result to which each tile adds.
const (
	Whole  = -1
	Summed = -1
)

// Settings tell the runner how to call the inner graph.
type Settings struct {
	// Arguments and Results have the dimension that each is cut in. Arguments past the list are whole.
	Arguments []int `json:"arguments"`
	Results   []int `json:"results"`
	// A tile has the rows that fit in Elements, but from FewestRows to MostRows.
	Elements   int64 `json:"elements"`
	FewestRows int64 `json:"fewest_rows"`
	MostRows   int64 `json:"most_rows"`
	SkipsRows  bool  `json:"-"`
	// Releases has the positions of the arguments that are a table's. The runner may release those after each tile,
	// which then maps up to MappedBytes.
	Releases    []int `json:"releases,omitempty"`
	MappedBytes int64 `json:"-"`
	LooksUp     bool  `json:"-"`
}

func (s *Settings) String() string {
	text := fmt.Sprintf("%d to %d rows", s.FewestRows, s.MostRows)
	if s.SkipsRows {
		text += ", skipping ignored ones"
	}
	if s.Releases != nil {
		text += ", through a table"
	}
	return text
}

// Counter gives the number of tiles in a call of the kernel that skips no row.
func Counter(kernel *ir.Node) func(ir.Measure) int64 {
	settings := kernel.Settings.(*Settings)
	rowSize, _ := kernel.Arg(rowSizeArgument).AsSize()
	cut := slices.IndexFunc(settings.Arguments, func(dim int) bool { return dim != Whole })
	return settings.counter(kernel.Arg(cut).Shape()[settings.Arguments[cut]], rowSize)
}

func (s *Settings) counter(length, rowSize ir.Size) func(ir.Measure) int64 {
	return func(measure ir.Measure) int64 {
		rows := min(max(s.Elements/max(1, measure(rowSize)), s.FewestRows), s.MostRows)
		return max(1, (measure(length)+rows-1)/rows)
	}
}

// Options size the tiles.
type Options struct {
	// Elements is the size of a tile that is mostly passed over. One that multiplies by a weight is some times larger.
	// A smaller tensor is not tiled.
	Elements int64
	// ReadsOnHost means that the runner may look at a tensor's values, to skip rows.
	ReadsOnHost bool
}

// Run tiles a graph.
func Run(graph *ir.Graph, options Options) {
	if graph.HasWrites() {
		return
	}
	s := findSwollen(graph, options.Elements)
	var replacements [][2]*ir.Value
	for _, r := range s.regions() {
		if a := r.axis(); a != nil {
			replacements = append(replacements, s.build(r, a, options)...)
		}
	}
	// Only now, since regions may share nodes.
	for _, pair := range replacements {
		pair[0].ReplaceWith(pair[1])
	}
}
