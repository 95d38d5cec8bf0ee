package pyext

import (
	"executorch_go/datamap"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
	"executorch_go/pyext/internal/handles"
	"executorch_go/tensor"
)

// OpenData merges data files, given by their handles, into a map.
func (api) OpenData(into handle, sources []handle) error {
	var parts []*datamap.Map
	for _, number := range sources {
		part, err := datamap.OpenAny(handles.Get[*source](int64(number)))
		if err != nil {
			return err
		}
		parts = append(parts, part)
	}
	merged, err := datamap.Merge(parts...)
	if err != nil {
		return err
	}
	into.hold(merged)
	return nil
}

type entryMessage struct {
	Key    string         `json:"key"`
	Layout *tensor.Layout `json:"layout"`
	Range  rangeMessage   `json:"range"`
}

// DataEntries lists a map.
func (api) DataEntries(data *datamap.Map) []entryMessage {
	return generic.Map(data.Entries(), func(entry datamap.Entry) entryMessage {
		return entryMessage{Key: entry.Key, Layout: entry.Layout, Range: *describeRange(entry.Data)}
	})
}

// DataLoadInto fills Python's memory with the bytes of a key.
func (api) DataLoadInto(data *datamap.Map, key string, address uintptr, size int64) error {
	return data.LoadInto(key, system.SliceAt[byte](address, size))
}
