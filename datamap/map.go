// Package datamap reads, merges and writes named data: the tensors and blobs of .ptd and safetensors files.
package datamap

import (
	"maps"
	"slices"

	"executorch_go/fault"
	"executorch_go/loader"
	"executorch_go/tensor"
)

// MaxKeys is the most keys that one file may hold.
const MaxKeys = 1_000_000

// Entry says where a key's bytes are. Several entries may name the same bytes.
// Those of a weight that `executorch-go quantize` packed are expanded as they are read.
type Entry struct {
	Key string
	// Layout is nil for an opaque blob.
	Layout *tensor.Layout
	Data   loader.Range
}

// Map finds named data. It reads data only when asked and keeps none. It does not own its loaders.
// It is safe for concurrent use, and its zero value is empty.
type Map struct {
	entries  []Entry
	byKey    map[string]int
	metadata map[string]string
}

// Merge joins maps in order. A key in two of them is an error.
func Merge(parts ...*Map) (*Map, error) {
	merged := &Map{metadata: map[string]string{}}
	for _, part := range parts {
		maps.Copy(merged.metadata, part.metadata)
		for _, entry := range part.entries {
			if first, added := merged.add(entry); !added {
				return nil, fault.InvalidArgument.Errorf("key %q is in both %q and %q",
					entry.Key, first.Data.Source.Name(), entry.Data.Source.Name())
			}
		}
	}
	return merged, nil
}

// add returns the entry that holds the key afterwards, and whether it is the new one.
func (m *Map) add(entry Entry) (Entry, bool) {
	if index, taken := m.byKey[entry.Key]; taken {
		return m.entries[index], false
	}
	if m.byKey == nil {
		m.byKey = map[string]int{}
	}
	m.byKey[entry.Key] = len(m.entries)
	m.entries = append(m.entries, entry)
	return entry, true
}

// Entries lists the entries in file order.
func (m *Map) Entries() []Entry { return slices.Clone(m.entries) }

// Keys lists the keys in file order.
func (m *Map) Keys() []string {
	keys := make([]string, len(m.entries))
	for i, entry := range m.entries {
		keys[i] = entry.Key
	}
	return keys
}

// Find returns the entry for exactly this key.
func (m *Map) Find(key string) (Entry, error) {
	index, found := m.byKey[key]
	if !found {
		return Entry{}, fault.NotFound.Errorf("key %q is in none of the data files", key)
	}
	return m.entries[index], nil
}

// Layout returns a key's layout, which is nil for a blob.
func (m *Map) Layout(key string) (*tensor.Layout, error) {
	entry, err := m.Find(key)
	return entry.Layout, err
}

// Get returns a key's bytes in a read-only buffer that the caller frees.
func (m *Map) Get(key string) (*loader.Buffer, error) {
	entry, err := m.Find(key)
	if err != nil {
		return nil, err
	}
	return entry.Data.Load()
}

// LoadInto reads a key's bytes into the start of dst. If they do not fit, it writes nothing.
func (m *Map) LoadInto(key string, dst []byte) error {
	entry, err := m.Find(key)
	if err != nil {
		return err
	}
	if int64(len(dst)) < entry.Data.Size {
		return fault.InvalidArgument.Errorf("key %q has %d bytes, but the destination holds only %d", key, entry.Data.Size, len(dst))
	}
	return entry.Data.Source.LoadInto(entry.Data.Offset, dst[:entry.Data.Size])
}
