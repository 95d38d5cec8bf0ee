package attention

import (
	"fmt"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/parallel"
)

// ReachName is the name of Reach in a plan.
const ReachName = "live_tokens"

// Reach finds the tokens that some wanted ones depend on, through any number of layers. It takes a bool for each token,
// and then the masks of each kind of layer as Kernel does. It gives a bool for each token.
type Reach struct {
	Layers [][]Mask `json:"layers"`
}

// Skipping costs copies, so all tokens are live unless one in this many is not.
const worthSkipping = 8

func (r *Reach) String() string { return fmt.Sprintf("%d kinds of layer", len(r.Layers)) }

// Effort implements kernels.Kernel.
func (r *Reach) Effort(shapes [][]int64) kernels.Effort {
	sequences, length := float64(shapes[0][0]), float64(shapes[0][1])
	return kernels.Effort{Operations: sequences * length * length}
}

// Run implements kernels.Kernel.
func (r *Reach) Run(tensors []kernels.Tensor, _ parallel.Team) error {
	live, fits := kernels.LiveIn(tensors[0])
	if !fits {
		return kernels.ErrMisfit
	}
	space := vector.NewSpace()
	defer space.Release()
	readers, fits := r.readers(tensors[1:], live, space)
	if !fits {
		return kernels.ErrMisfit
	}

	tokens, count := len(live.Ranges)*live.Length, 0
	for sequence, wanted := range live.Ranges {
		live.Ranges[sequence] = closure(wanted, seenIn(readers, sequence, live))
		count += live.Ranges[sequence].Count()
	}
	skipsEnough := (tokens-count)*worthSkipping >= tokens
	result := tensors[len(tensors)-1].Data
	for token := range result {
		own, position := live.Ranges[token/live.Length], token%live.Length
		result[token] = 1
		if skipsEnough && (position < own.First || position >= own.End) {
			result[token] = 0
		}
	}
	return nil
}

// readers has a worker for each kind of layer, which can only read its masks.
func (r *Reach) readers(tensors []kernels.Tensor, live kernels.Live, space *vector.Space) (readers []*worker, fits bool) {
	for _, masks := range r.Layers {
		j := &job{Kernel: &Kernel{Masks: masks}, heads: len(live.Ranges), queryCount: live.Length, keyCount: live.Length}
		j.masks, tensors = tensors[:len(masks)], tensors[len(masks):]
		for number, given := range j.masks {
			j.heads = j.masks[0].CountBefore(-2)
			square := vector.Extent{Rows: live.Length, Columns: live.Length}
			if !masks[number].takes(given, j.heads, square) || j.heads%len(live.Ranges) != 0 {
				return nil, false
			}
		}
		readers = append(readers, &worker{job: j, space: space})
	}
	return readers, true
}

// seenIn gives the keys that each query of a sequence sees in any head of any layer, and the query itself.
func seenIn(readers []*worker, sequence int, live kernels.Live) []kernels.Range {
	seen := make([]kernels.Range, live.Length)
	for query := range seen {
		seen[query] = kernels.Range{First: query, End: query + 1}
	}
	for _, w := range readers {
		heads := w.heads / len(live.Ranges)
		for head := range heads {
			w.readMasks(sequence*heads + head)
			for query, s := range w.spans {
				if isHiddenEnough := s.lead >= -hiding; !isHiddenEnough {
					s.first, s.end = 0, live.Length
				}
				seen[query] = joined(seen[query], kernels.Range{First: s.first, End: s.end})
			}
		}
	}
	return seen
}

func joined(a, b kernels.Range) kernels.Range {
	return kernels.Range{First: min(a.First, b.First), End: max(a.End, b.End)}
}

// closure widens a range until its queries see nothing outside it.
func closure(live kernels.Range, seen []kernels.Range) kernels.Range {
	for done := (kernels.Range{First: live.First, End: live.First}); done != live; {
		query := done.End
		if done.End < live.End {
			done.End++
		} else {
			done.First--
			query = done.First
		}
		live = joined(live, seen[query])
	}
	return live
}

// withoutPadding clears a head's results for the tokens that are not live, and gives the job for the rest, or nil.
func (j *job) withoutPadding(p part) *job {
	if !j.SkipsPadding {
		return j
	}
	live := j.live.Ranges[p.head/(j.heads/len(j.live.Ranges))]
	narrow := *j
	results := []*kernels.Tensor{&narrow.output, &narrow.gradients.queries, &narrow.gradients.keys, &narrow.gradients.values}
	for _, result := range results {
		for _, dead := range []kernels.Range{{End: live.First}, {First: live.End, End: j.live.Length}} {
			if p.number == 0 && result.Data != nil && dead.Count() > 0 {
				vector.Clear(result.Matrix(p.head).From(dead.First, 0), vector.Extent{Rows: dead.Count(), Columns: result.Size(-1)})
			}
		}
	}
	if live.Count() == 0 {
		return nil
	}
	for _, each := range append(results, &narrow.queries, &narrow.keys, &narrow.values, &narrow.outputGradient) {
		*each = each.Narrowed(-2, live)
	}
	narrow.masks = nil
	for number, mask := range j.masks {
		if j.Masks[number].Edges == nil {
			mask = mask.Narrowed(-1, live)
		}
		narrow.masks = append(narrow.masks, mask.Narrowed(-2, live))
	}
	narrow.firstKey = live.First
	narrow.queryCount, narrow.keyCount = live.Count(), live.Count()
	return &narrow
}
