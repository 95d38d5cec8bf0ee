// Package quantize packs the frozen weights that a program only multiplies by, or looks rows up in.
package quantize

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/model/weights"
	"executorch_go/internal/system"
	"executorch_go/program"
	"executorch_go/tensor"
)

// Options say how weights are packed.
type Options struct {
	Bits int `json:"bits"`
	// Group is the number of columns that share a scale, or 0 for a whole row.
	Group     int       `json:"group"`
	Algorithm Algorithm `json:"algorithm" py:"str"`
	// Keep has patterns for the keys that are to be copied as they are.
	Keep []string `json:"keep"`
}

func (o Options) check() error {
	switch {
	case o.Bits != 4 && o.Bits != 8:
		return fault.InvalidArgument.Errorf("the bits must be 4 or 8, not %d", o.Bits)
	case o.Group < 0:
		return fault.InvalidArgument.Errorf("the group size must be positive, or 0 for whole rows, not %d", o.Group)
	case o.Algorithm != Affine && o.Algorithm != HQQ:
		return fault.InvalidArgument.Errorf("the algorithm must be '%s' or '%s', not %s", Affine, HQQ, system.Quote(string(o.Algorithm)))
	default:
		return nil
	}
}

func (o Options) encodingOf(layout tensor.Layout) packed.Encoding {
	columns := int(layout.Sizes[len(layout.Sizes)-1])
	encoding := packed.Encoding{Bits: o.Bits, DType: layout.DType, Rows: int(layout.Count()) / columns, Columns: columns, Group: columns}
	if len(layout.Sizes) == 3 {
		encoding.Stacked = int(layout.Sizes[0])
	}
	if o.Group > 0 {
		encoding.Group = min(o.Group, columns)
	}
	return encoding
}

// Job packs weights while it saves them.
type Job struct {
	store   *datamap.Store
	weights []*weight
	// Report has the errors only once the job is saved.
	Report Report
}

// Report says what a job does.
type Report struct {
	PackedKeys  int   `json:"packed_keys"`
	CopiedKeys  int   `json:"copied_keys"`
	BytesBefore int64 `json:"bytes_before"`
	BytesAfter  int64 `json:"bytes_after"`
	// WorstError is the largest, over the packed weights, of the norm of the change over that of the weight.
	WorstError float64 `json:"worst_error"`
	WorstKey   string  `json:"worst_key"`
}

// Plan takes every key of some data, which need not be all that the program reads.
func Plan(p *program.Program, data *datamap.Map, options Options) (*Job, error) {
	isChosen, err := chosenKeys(p, data, options)
	if err != nil {
		return nil, err
	}
	job, err := PlanKeys(data, isChosen, options)
	if errors.Is(err, errNothingToPack) {
		return nil, nothingToPack(p)
	}
	return job, err
}

var errNothingToPack = fault.InvalidArgument.Errorf("there is nothing to pack")

func nothingToPack(p *program.Program) error {
	return fmt.Errorf("%w: no key is a frozen matrix that %s only multiplies by or looks rows up in, other than those that "+
		"are kept or packed already. Weights inside a .pte cannot be packed; export it with external_constants",
		errNothingToPack, system.Quote(p.File.Source.Name()))
}

// PlanKeys packs those of the chosen keys that are matrices of floats or stacks of those, and copies all others.
func PlanKeys(data *datamap.Map, isChosen map[string]bool, options Options) (_ *Job, err error) {
	if err := options.check(); err != nil {
		return nil, err
	}
	job := &Job{}
	if job.store, err = datamap.NewStore(datamap.DefaultAlignment); err != nil {
		return nil, err
	}
	for _, entry := range data.Entries() {
		if err := job.add(entry, isChosen[entry.Key], options); err != nil {
			return nil, err
		}
	}
	if len(job.weights) == 0 {
		return nil, errNothingToPack
	}
	job.Report.PackedKeys, job.Report.CopiedKeys = len(job.weights), len(data.Keys())-len(job.weights)
	return job, nil
}

func chosenKeys(p *program.Program, data *datamap.Map, options Options) (map[string]bool, error) {
	if err := options.check(); err != nil {
		return nil, err
	}
	if weights.IsDelegated(p) {
		return nil, fault.NotSupported.Errorf("%s has delegates, so ExecuTorch's runtime runs it, and that reads no packed "+
			"weights", system.Quote(p.File.Source.Name()))
	}
	if err := requireMatches(options.Keep, data.Keys()); err != nil {
		return nil, err
	}
	isPackable, err := packableKeys(p, options)
	if err != nil {
		return nil, err
	}
	isChosen := map[string]bool{}
	for _, declared := range program.ExternalTensors(p.Methods...) {
		key := declared.Name
		_, absent := data.Find(key)
		if absent != nil || !isPackable[key] || slices.ContainsFunc(options.Keep, func(pattern string) bool { return names(pattern, key) }) {
			continue
		}
		if _, err := declared.Locate(data); err != nil {
			return nil, weights.InFile(p, err)
		}
		isChosen[key] = true
	}
	return isChosen, nil
}

func (j *Job) add(entry datamap.Entry, isChosen bool, options Options) error {
	item, before := entry.Item(), entry.Data.Size
	if already := packed.At(entry.Data); already != nil {
		item = datamap.Item{Key: packed.KeyPrefix + entry.Key, Data: already.Blob, Size: already.Blob.Size}
		before = item.Size
	} else if isChosen && entry.Layout != nil && isMatrixOrStack(*entry.Layout) {
		w, err := newWeight(entry, options)
		if err != nil {
			return err
		}
		j.weights = append(j.weights, w)
		item = w.item()
	}
	j.Report.BytesBefore += before
	j.Report.BytesAfter += item.Size
	return j.store.Add(item)
}

// Save writes a .ptd.
func (j *Job) Save(ctx context.Context, path string, progress datamap.Progress) error {
	if err := j.store.SavePTD(ctx, path, progress); err != nil {
		return err
	}
	worst := slices.MaxFunc(j.weights, func(a, b *weight) int { return cmp.Compare(a.relativeError(), b.relativeError()) })
	j.Report.WorstError, j.Report.WorstKey = worst.relativeError(), worst.entry.Key
	return nil
}
