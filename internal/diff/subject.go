// Package diff says how two programs, or two sets of tensors, differ. It holds only a few chunks of weights at a time.
package diff

import (
	"io"
	"maps"
	"slices"

	"executorch_go/datamap"
	"executorch_go/internal/diff/outline"
	"executorch_go/internal/model/weights"
	"executorch_go/loader"
	"executorch_go/program"
	"executorch_go/tensor"
)

// Subject is one side of a comparison. As JSON, it is what a golden file records.
type Subject struct {
	Methods []*outline.Method `json:"methods"`
	// Weights is what the methods' operands index, followed by any other keys.
	Weights []*Tensor `json:"weights"`
	Inputs  []*Tensor `json:"inputs"`
	// Settings are whatever else is known of it, such as what ran it.
	Settings []outline.Fact `json:"settings"`
}

// Tensor is a weight, an input or a blob.
type Tensor struct {
	// Name is empty if only its place in a graph tells it from others.
	Name string `json:"name"`
	// Layout is nil for a blob.
	Layout *tensor.Layout `json:"layout"`
	Size   int64          `json:"size"`
	// Data is nil if the contents are not at hand. Those of a record have a Digest in their place.
	Data   io.ReaderAt `json:"-"`
	Digest *Digest     `json:"digest"`
}

// TensorOf views an item.
func TensorOf(item datamap.Item) *Tensor {
	return &Tensor{Name: item.Key, Layout: item.Layout, Size: item.Size, Data: item.Data}
}

// Sources says what a subject is made of.
type Sources struct {
	// Program is nil if there is only data.
	Program *program.Program
	// Method, if set, leaves out the other methods, and the keys that it does not read.
	Method *program.Method
	Data   *datamap.Map
	// Live tensors stand in for the stored ones of their names.
	Live []datamap.Item
}

// Open reads the graphs, but no weights.
func Open(sources Sources) (*Subject, error) {
	h := &holder{data: sources.Data, numbers: map[string]int{}}
	for _, method := range sources.methods() {
		read, err := outline.Read(method, h)
		if err != nil {
			return nil, weights.InFile(sources.Program, err)
		}
		h.Methods = append(h.Methods, read)
		for _, blob := range method.Blobs {
			h.holdKey(blob.Key, nil, blob.Size)
		}
	}
	if p := sources.Program; p != nil {
		for _, key := range slices.Sorted(maps.Keys(p.NamedData)) {
			h.put(TensorOf(datamap.Entry{Key: key, Data: p.NamedData[key]}.Item()))
		}
	}
	if sources.Method == nil {
		for _, entry := range sources.Data.Entries() {
			h.holdKey(entry.Key, entry.Layout, entry.Data.Size)
		}
	}
	for _, item := range sources.Live {
		if _, isRead := h.numbers[item.Key]; isRead || sources.Program == nil {
			h.put(TensorOf(item))
		}
	}
	return &h.Subject, nil
}

func (s Sources) methods() []*program.Method {
	switch {
	case s.Method != nil:
		return []*program.Method{s.Method}
	case s.Program != nil:
		return weights.UserMethods(s.Program)
	default:
		return nil
	}
}

// holder numbers the weights of a subject.
type holder struct {
	Subject
	data    *datamap.Map
	numbers map[string]int
}

// put replaces any weight of the same name.
func (h *holder) put(t *Tensor) int {
	if number, isHeld := h.numbers[t.Name]; isHeld {
		h.Weights[number] = t
		return number
	}
	h.Weights = append(h.Weights, t)
	if t.Name != "" {
		h.numbers[t.Name] = len(h.Weights) - 1
	}
	return len(h.Weights) - 1
}

// holdKey takes the layout and the size for when no data file has the key.
func (h *holder) holdKey(key string, layout *tensor.Layout, size int64) int {
	if number, isHeld := h.numbers[key]; isHeld {
		return number
	}
	if entry, err := h.data.Find(key); err == nil {
		return h.put(TensorOf(entry.Item()))
	}
	return h.put(&Tensor{Name: key, Layout: layout, Size: size})
}

// HoldTensor implements outline.Holder.
func (h *holder) HoldTensor(name string, declared *program.Tensor) int {
	if declared.External {
		return h.holdKey(declared.Name, &declared.Layout, declared.Bytes())
	}
	held := &Tensor{Name: name, Layout: &declared.Layout, Size: declared.Bytes()}
	if declared.HasContents() {
		held.Data = declared.Stored
	}
	number, isHeld := h.numbers[name]
	if isHeld && h.Weights[number].Data == held.Data {
		return number
	}
	if isHeld {
		// Another method has a tensor of its own under this name.
		held.Name = ""
	}
	return h.put(held)
}

// HoldBlob implements outline.Holder.
func (h *holder) HoldBlob(data loader.Range) int {
	return h.put(&Tensor{Size: data.Size, Data: data})
}
