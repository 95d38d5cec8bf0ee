// Package attention computes softmax(scores)·V, or its gradients, for a block of queries at a time.
//
// A block's scores lie with a row for each key and a column for each query, so that every step of the softmax is an
// operation on whole rows. The backward pass computes the scores again, and needs nothing from the forward pass.
package attention

import (
	"fmt"
	"iter"
	"slices"
	"strings"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/generic"
	"executorch_go/internal/system/parallel"
	"executorch_go/tensor"
)

// Name is the kernel's name in a plan.
const Name = "attention"

// MaxMasks is the most masks that one kernel applies.
const MaxMasks = 2

// blockQueries is as many as the widest tile of a product has columns.
const blockQueries = 64

// Kernel takes queries, keys and values. Then come the gradient of the output if it is backward, and the masks,
// expanded to the shape of the scores. Its results are the output, or else the gradients that are asked for.
// Each tensor is a stack of matrices, one for each head, with a row for each position.
type Kernel struct {
	// A score is Scale·q·k. With a Cap, it is Cap·tanh of that.
	Scale kernels.Number `json:"scale"`
	Cap   kernels.Number `json:"cap"`
	// Masks are applied to the scores in order.
	Masks []Mask `json:"masks,omitempty"`
	// InPairs means that bfloat16 operands are multiplied as such, and the weights rounded to that.
	InPairs bool `json:"in_pairs"`
	// SkipsPadding means that a first operand says which tokens are live, as Reach gives them.
	SkipsPadding bool `json:"skips_padding"`

	// These ask for gradients, which are then the results in this order.
	Queries bool `json:"queries"`
	Keys    bool `json:"keys"`
	Values  bool `json:"values"`
	// GradientScale multiplies the gradients of the queries and the keys.
	GradientScale kernels.Number `json:"gradient_scale"`
}

// Mask is added to the scores or taken from them, unless it Selects. Then it holds bools, and a score is replaced by
// Fill, and gets no gradient, where that is HidesIf.
type Mask struct {
	Subtracts bool           `json:"subtracts"`
	Selects   bool           `json:"selects"`
	HidesIf   bool           `json:"hides_if"`
	Fill      kernels.Number `json:"fill"`
	// RoundsTo is the dtype in which the graph holds the sum of a score and an added mask.
	RoundsTo tensor.DType `json:"rounds_to,omitempty"`
	// Edges has the two values of a mask that is given by its edges, with 0 and 1 for bools. Its tensor then holds, for
	// each query, the keys at which the value changes, as rising int32s. Before those it has the first value.
	// Or else it holds int8s, with a bit for each key that chooses its value.
	Edges *[2]kernels.Number `json:"edges,omitempty"`
}

// takes reports whether a tensor is this mask, for scores of an extent in that many heads.
func (m Mask) takes(given kernels.Tensor, heads int, scores vector.Extent) bool {
	hasItsType := m.Selects && given.DType == tensor.Bool || !m.Selects && vector.Converts(given.DType)
	switch {
	case m.Edges != nil && given.DType == tensor.Int8:
		hasItsType, scores.Columns = true, generic.DivideUp(scores.Columns, 8)
	case m.Edges != nil:
		hasItsType, scores.Columns = given.DType == tensor.Int32, given.Size(-1)
	}
	return hasItsType && given.Stride(-1) == 1 && given.HasMatrices(heads, scores)
}

// IsBackward reports whether the kernel gives gradients.
func (k *Kernel) IsBackward() bool { return k.Queries || k.Keys || k.Values }

func (k *Kernel) String() string {
	parts := []string{fmt.Sprintf("scale %v", k.Scale)}
	if k.Cap != 0 {
		parts = append(parts, fmt.Sprintf("cap %v", k.Cap))
	}
	for _, mask := range k.Masks {
		parts = append(parts, map[bool]string{false: "added mask", true: "selecting mask"}[mask.Selects])
		if mask.Edges != nil {
			parts[len(parts)-1] += " by its edges"
		}
	}
	if k.IsBackward() {
		parts = append(parts, "backward")
	}
	if k.SkipsPadding {
		parts = append(parts, "live tokens")
	}
	return strings.Join(parts, ", ")
}

// Effort takes half of the scores to be hidden, if there is a mask.
func (k *Kernel) Effort(shapes [][]int64) kernels.Effort {
	if k.SkipsPadding {
		shapes = shapes[1:]
	}
	queries, keys := shapes[0], shapes[1]
	keyCount, width := keys[len(keys)-2], queries[len(queries)-1]
	products, copies := 2.0, int64(2)
	if k.IsBackward() {
		products, copies = 5, 4
	}
	if k.InPairs {
		copies += 2
	}
	operations := 2 * products * float64(tensor.Contiguous(tensor.Float32, queries...).Count()) * float64(keyCount)
	keyNumbers := copies * (width + blockQueries/2)
	if k.IsBackward() {
		// Each thread may have begun the totals of another head.
		keyNumbers += 2 * width
	}
	return kernels.Effort{
		Operations:  operations / float64(1+min(1, len(k.Masks))),
		ThreadBytes: 4 * keyCount * keyNumbers,
	}
}

// job is one run.
type job struct {
	*Kernel
	queries, keys, values, outputGradient kernels.Tensor
	masks                                 []kernels.Tensor
	output                                kernels.Tensor
	gradients                             struct{ queries, keys, values kernels.Tensor }

	heads, queryCount, keyCount, keyWidth, valueWidth int
	// firstKey is the position of key 0 among a mask's edges.
	firstKey   int
	live       kernels.Live
	arithmetic vector.Arithmetic
}

// Run implements kernels.Kernel.
func (k *Kernel) Run(tensors []kernels.Tensor, team parallel.Team) error {
	j, fits := k.jobFor(tensors)
	if !fits {
		return kernels.ErrMisfit
	}
	const worthATeam = 1 << 18
	if j.heads*j.queryCount*j.keyCount*j.keyWidth < worthATeam {
		team = parallel.Alone
	}
	// The gradients of keys are sums over the parts, so their number must not depend on the team.
	const fewestTasks, fewestBlocks = 24, 2
	parts := max(1, min(generic.DivideUp(fewestTasks, j.heads), j.queryCount/blockQueries/fewestBlocks))
	totals := make([]headTotals, j.heads)
	return parallel.Share(team, j.heads*parts, func(tasks iter.Seq[int]) {
		space := vector.NewSpace()
		defer space.Release()
		w := newWorker(j, space)
		for task := range tasks {
			p := part{head: task / parts, number: task % parts, count: parts}
			switch w.job = j.withoutPadding(p); {
			case w.job == nil:
			case j.IsBackward():
				w.backward(p, &totals[p.head])
			default:
				w.forward(p)
			}
		}
	})
}

func (k *Kernel) jobFor(tensors []kernels.Tensor) (j *job, fits bool) {
	var live kernels.Live
	if k.SkipsPadding {
		if live, fits = kernels.LiveIn(tensors[0]); !fits {
			return nil, false
		}
		tensors = tensors[1:]
	}
	j = &job{
		Kernel:     k,
		live:       live,
		heads:      tensors[0].CountBefore(-2),
		queryCount: tensors[0].Size(-2),
		keyWidth:   tensors[0].Size(-1),
		keyCount:   tensors[2].Size(-2),
		valueWidth: tensors[2].Size(-1),
	}
	isSelfAttention := j.queryCount == j.keyCount
	fits = !k.SkipsPadding || isSelfAttention && live.Length == j.keyCount && j.heads%len(live.Ranges) == 0
	take := func(isGiven bool, rows, columns int) (taken kernels.Tensor) {
		if isGiven {
			taken, tensors = tensors[0], tensors[1:]
			fits = fits && taken.HasMatrices(j.heads, vector.Extent{Rows: rows, Columns: columns})
		}
		return taken
	}
	j.queries = take(true, j.queryCount, j.keyWidth)
	j.keys = take(true, j.keyCount, j.keyWidth)
	j.values = take(true, j.keyCount, j.valueWidth)
	j.outputGradient = take(k.IsBackward(), j.queryCount, j.valueWidth)
	for _, mask := range k.Masks {
		fits = fits && mask.takes(tensors[0], j.heads, vector.Extent{Rows: j.queryCount, Columns: j.keyCount})
		j.masks, tensors = append(j.masks, tensors[0]), tensors[1:]
	}
	j.output = take(!k.IsBackward(), j.queryCount, j.valueWidth)
	j.gradients.queries = take(k.Queries, j.queryCount, j.keyWidth)
	j.gradients.keys = take(k.Keys, j.keyCount, j.keyWidth)
	j.gradients.values = take(k.Values, j.keyCount, j.valueWidth)

	operands := []kernels.Tensor{j.queries, j.keys, j.values, j.outputGradient}
	isWider := func(t kernels.Tensor) bool { return t.Data != nil && t.DType != tensor.BFloat16 }
	if k.InPairs && !slices.ContainsFunc(operands, isWider) {
		j.arithmetic = vector.BFloat16Pairs
	}
	isOdd := func(t kernels.Tensor) bool { return t.Data != nil && !vector.Converts(t.DType) }
	return j, fits && !slices.ContainsFunc(operands, isOdd)
}
