package pyext

import (
	"executorch_go/datamap"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
	"executorch_go/pyext/internal/handles"
	"executorch_go/tensor"
)

// OpenData merges data files, given by their handles, into a map.
func OpenData(into int64, sources string) (string, error) {
	return answerRequest(sources, func(sources []int64) (nothing, error) {
		var parts []*datamap.Map
		for _, handle := range sources {
			part, err := datamap.OpenAny(handles.Get[*source](handle))
			if err != nil {
				return nil, err
			}
			parts = append(parts, part)
		}
		merged, err := datamap.Merge(parts...)
		if err != nil {
			return nil, err
		}
		handles.Hold(into, merged)
		return nil, nil
	})
}

type entryMessage struct {
	Key    string         `json:"key"`
	Layout *tensor.Layout `json:"layout"`
	Range  *rangeMessage  `json:"range"`
}

// DataEntries lists a map.
func DataEntries(data int64) (string, error) {
	return answer(func() ([]entryMessage, error) {
		return generic.Map(handles.Get[*datamap.Map](data).Entries(), func(entry datamap.Entry) entryMessage {
			return entryMessage{Key: entry.Key, Layout: entry.Layout, Range: describeRange(entry.Data)}
		}), nil
	})
}

// DataLoadInto fills Python's memory with the bytes of a key, which comes as JSON.
func DataLoadInto(data int64, key string, address uintptr, size int64) (string, error) {
	return answerRequest(key, func(key string) (nothing, error) {
		return nil, handles.Get[*datamap.Map](data).LoadInto(key, system.SliceAt[byte](address, size))
	})
}
