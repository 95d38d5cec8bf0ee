package trace

import (
	"cmp"
	"maps"
	"slices"

	"executorch_go/internal/system/generic"
)

// The fit begins here, clear of the sizes 0 and 1. For those, ATen takes shortcuts that change the graph.
var firstSample = Shape{Rows: 2, Length: 4}

// smallest is the least batch with a label. The loss of a single token is 0 in any graph, and some models treat it apart.
var smallest = Shape{Rows: 1, Length: 2}

// Sample asks for a recording.
type Sample struct {
	Shape Shape `json:"shape"`
	// Without WithGraph, the recording needs no backward pass, and has no graph.
	WithGraph bool `json:"with_graph"`
}

// Tracer asks for recordings until it has a fit that holds for all shapes within its bounds.
type Tracer struct {
	bounds     Shape
	thresholds []int64
	pending    []Sample
	recorded   []*Recording
	fit        *fit
}

// NewTracer takes the largest batch, and lengths at which the model might change its ways.
func NewTracer(bounds Shape, thresholds []int64) *Tracer {
	t := &Tracer{bounds: bounds, thresholds: thresholds}
	for _, rows := range slices.Compact([]int64{t.rows(firstSample.Rows), t.rows(firstSample.Rows + 1)}) {
		for step := range int64(len(samples{}[0])) {
			t.pending = append(t.pending, Sample{Shape: Shape{Rows: rows, Length: firstSample.Length + step}, WithGraph: true})
		}
	}
	return t
}

// rows keeps a graph for one row to that.
func (t *Tracer) rows(wanted int64) int64 {
	if t.bounds.Rows == 1 {
		return 1
	}
	return wanted
}

// Next is nil when the tracer has all that it needs.
func (t *Tracer) Next() *Sample {
	if len(t.pending) == 0 {
		return nil
	}
	return &t.pending[0]
}

// Add takes the recording that Next asked for. It fails if one graph cannot stand for all so far.
func (t *Tracer) Add(recording *Recording) (err error) {
	recording.shape = t.pending[0].Shape
	recording.forms = generic.Map(recording.Operations, func(o Operation) string { return o.form() })
	t.pending = t.pending[1:]
	if t.fit != nil {
		return t.fit.check(recording)
	}
	t.recorded = append(t.recorded, recording)
	if len(t.pending) > 0 {
		return nil
	}
	var g grid
	copy(g[0][:], t.recorded)
	copy(g[1][:], t.recorded[len(t.recorded)-len(g[1]):])
	t.recorded = nil
	if t.fit, err = g.fit(); err != nil {
		return err
	}
	t.pending = t.checks()
	return nil
}

// checks lists the samples that put the fit to the test, the shortest first.
func (t *Tracer) checks() []Sample {
	shapes := []Shape{smallest, t.bounds}
	for _, threshold := range t.thresholds {
		for _, length := range []int64{threshold, threshold + 1} {
			shape := Shape{Rows: t.rows(firstSample.Rows), Length: length}
			if length >= smallest.Length && length < t.bounds.Length && !slices.Contains(shapes, shape) {
				shapes = append(shapes, shape)
			}
		}
	}
	shapes = append(shapes, t.otherOutcomes(slices.Concat(shapes, []Shape{t.fit.first.shape}))...)

	checks := generic.Map(shapes, func(shape Shape) Sample { return Sample{Shape: shape} })
	// At the bound itself, a slice of a table of positions is the whole table, which ATen then does not slice.
	large := Shape{Rows: t.rows(max(t.bounds.Rows, firstSample.Rows+2)), Length: max(t.bounds.Length-1, firstSample.Length+3)}
	checks = append(checks, Sample{Shape: large, WithGraph: true})
	slices.SortStableFunc(checks, func(a, b Sample) int { return cmp.Compare(a.Shape.Length, b.Shape.Length) })
	return checks
}

// otherOutcomes finds a shape for each way in which the model's comparisons come out at none of the given shapes.
func (t *Tracer) otherOutcomes(given []Shape) (found []Shape) {
	varying := map[formula]bool{}
	for _, difference := range t.fit.comparisons {
		varying[difference] = !difference.isConstant()
	}
	maps.DeleteFunc(varying, func(_ formula, varies bool) bool { return !varies })
	differences := slices.Collect(maps.Keys(varying))
	if len(differences) == 0 {
		return nil
	}

	seen, signs := map[string]bool{}, make([]byte, len(differences))
	isNew := func(shape Shape) bool {
		for position, difference := range differences {
			signs[position] = byte(cmp.Compare(difference.at(shape), 0))
		}
		if seen[string(signs)] {
			return false
		}
		seen[string(signs)] = true
		return true
	}
	for _, shape := range given {
		isNew(shape)
	}
	for shape := range t.searched {
		if isNew(shape) {
			found = append(found, shape)
		}
	}
	return found
}

// mostSearched bounds the search to a fraction of a second.
const mostSearched = 1 << 21

// searched yields all shapes. If those are too many, the longer ones have only the fewest and the most rows.
func (t *Tracer) searched(yield func(Shape) bool) {
	for length := smallest.Length; length <= t.bounds.Length; length++ {
		for rows := int64(1); rows <= t.bounds.Rows; rows++ {
			if rows > firstSample.Rows && length*t.bounds.Rows > mostSearched {
				rows = t.bounds.Rows
			}
			if !yield(Shape{Rows: rows, Length: length}) {
				return
			}
		}
	}
}
