package program

import (
	"errors"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/loader"
)

// Locate says where the contents of a tensor that has some are, checking an external one against the map.
func (t *Tensor) Locate(data *datamap.Map) (loader.Range, error) {
	if t.ambiguous {
		return loader.Range{}, fault.InvalidProgram.Errorf("%q does not say what buffer %q starts as: the exporter gave it "+
			"the index of both a constant and another buffer. Export without emit_mutable_buffer_names, or give the "+
			"buffer first values that no constant has", t.Stored.Source.Name(), t.Name)
	}
	if !t.External {
		return t.Stored, nil
	}
	entry, err := data.Find(t.Name)
	switch {
	case err != nil:
		return loader.Range{}, err
	case entry.Layout == nil:
		return loader.Range{}, fault.InvalidExternalData.Errorf("key %q should be %v, but is an opaque blob in %q",
			t.Name, t.Layout, entry.Data.Source.Name())
	case !entry.Layout.Equal(t.Layout):
		return loader.Range{}, fault.InvalidExternalData.Errorf("key %q should be %v, but is %v in %q",
			t.Name, t.Layout, entry.Layout, entry.Data.Source.Name())
	}
	return entry.Data, nil
}

// ExternalTensors lists what the methods need from data files. Static views, which repeat their base's
// name with another shape, are left out.
func ExternalTensors(methods ...*Method) []*Tensor {
	var tensors []*Tensor
	listed := map[string]*Tensor{}
	for _, method := range methods {
		seen := map[string]bool{}
		for _, value := range method.Values {
			if t := value.Tensor; t != nil && t.External && !seen[t.Name] {
				seen[t.Name] = true
				if first := listed[t.Name]; first == nil || !first.Equal(t.Layout) {
					tensors, listed[t.Name] = append(tensors, t), t
				}
			}
		}
	}
	return tensors
}

// CheckData reports every key that the methods need and the map lacks or holds in another layout.
func CheckData(data *datamap.Map, methods ...*Method) error {
	var problems []error
	for _, t := range ExternalTensors(methods...) {
		if _, err := t.Locate(data); err != nil {
			problems = append(problems, err)
		}
	}
	return errors.Join(append(problems, checkBlobs(data, methods)...)...)
}
