package diff

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

// Change is what happened to a key, a method or a step.
type Change string

// The changes.
const (
	Added   Change = "added"
	Dropped Change = "dropped"
	Changed Change = "changed"
)

// TensorChange is a key or an input that differs.
type TensorChange struct {
	// Key is empty for a weight with no name, which has a Place instead.
	Key    string `json:"key"`
	Place  *Place `json:"place"`
	Change Change `json:"change"`
	// Old and New are dtypes and shapes.
	Old string `json:"old"`
	New string `json:"new"`
	// Values is nil if they are equal, or could not be compared.
	Values *Movement `json:"values"`
	// TakenFrom is another key, which had the values that this one has now.
	TakenFrom string `json:"taken_from"`

	pair tensorPair
}

// tensorPair lacks one side if a key was added or dropped.
type tensorPair struct {
	old, new *Tensor
	place    *Place
}

// pairByName leaves out the tensors that have none.
func pairByName(before, after []*Tensor) (pairs []tensorPair) {
	positions := map[string]int{}
	for _, t := range before {
		if t.Name != "" {
			positions[t.Name] = len(pairs)
			pairs = append(pairs, tensorPair{old: t})
		}
	}
	for _, t := range after {
		if position, wasThere := positions[t.Name]; wasThere {
			pairs[position].new = t
		} else if t.Name != "" {
			pairs = append(pairs, tensorPair{new: t})
		}
	}
	return pairs
}

// compareTensors returns the changes, the greatest first.
func compareTensors(work Work, pairs []tensorPair) ([]*TensorChange, error) {
	changes := make([]*TensorChange, len(pairs))
	err := work.each(len(pairs), func(r *reader, number int) (err error) {
		pair := pairs[number]
		changes[number], err = r.compare(pair)
		if pair.new != nil {
			work.Advance(pair.new.Size)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	changes = slices.DeleteFunc(changes, func(change *TensorChange) bool { return change == nil })
	slices.SortStableFunc(changes, func(a, b *TensorChange) int { return cmp.Compare(b.rank(), a.rank()) })
	return changes, traceOrigins(work, changes)
}

// compare returns nil for equal tensors.
func (r *reader) compare(pair tensorPair) (change *TensorChange, err error) {
	change = &TensorChange{Place: pair.place, Change: Changed, Old: typeOf(pair.old), New: typeOf(pair.new), pair: pair}
	switch {
	case pair.old == nil:
		change.Key, change.Change = pair.new.Name, Added
		return change, nil
	case pair.new == nil:
		change.Key, change.Change = pair.old.Name, Dropped
		return change, nil
	}
	change.Key = cmp.Or(pair.new.Name, pair.old.Name)
	if hasSameShape(pair.old, pair.new) {
		change.Values, err = r.measure(pair.old, pair.new)
	}
	if err != nil || change.Values == nil && change.Old == change.New {
		return nil, err
	}
	return change, nil
}

// typeOf leaves out the dim order, which changes no value.
func typeOf(t *Tensor) string {
	switch {
	case t == nil:
		return ""
	case t.Layout == nil:
		return fmt.Sprintf("a blob of %d bytes", t.Size)
	default:
		layout := *t.Layout
		layout.DimOrder = slices.Sorted(slices.Values(layout.DimOrder))
		return layout.String()
	}
}

// rank puts values that are not finite first, and then the changes that cannot be measured. Keys that came or went are last.
func (c *TensorChange) rank() float64 {
	switch {
	case c.Change != Changed:
		return -1
	case c.Values != nil && c.Values.Relative != nil:
		return *c.Values.Relative
	case c.Values == nil && hasSameShape(c.pair.old, c.pair.new):
		return 0
	case c.Values.isNotFinite():
		return math.Inf(1)
	default:
		return math.MaxFloat64
	}
}

// traceOrigins finds the keys that were swapped or renamed.
func traceOrigins(work Work, changes []*TensorChange) error {
	type contents struct {
		layout, sample string
		checksum       uint32
	}
	// Each change has its old contents, and then its new ones.
	all := make([]*contents, 2*len(changes))
	err := work.each(len(all), func(r *reader, number int) error {
		pair := changes[number/2].pair
		t := []*Tensor{pair.old, pair.new}[number%2]
		if t == nil || t.Name == "" || len(changes) < 2 {
			return nil
		}
		digest, err := r.digestOf(t)
		if digest != nil {
			all[number] = &contents{layout: typeOf(t), sample: string(digest.Sample), checksum: digest.Checksum}
		}
		return err
	})
	// Contents that several keys had, as zeros, say nothing of where they came from.
	owners := map[contents][]string{}
	for number, change := range changes {
		if old := all[2*number]; old != nil {
			owners[*old] = append(owners[*old], change.pair.old.Name)
		}
	}
	for number, change := range changes {
		if now := all[2*number+1]; now != nil && len(owners[*now]) == 1 && owners[*now][0] != change.Key {
			change.TakenFrom = owners[*now][0]
		}
	}
	return err
}
