package pyext

import (
	"executorch_go/datamap"
	"executorch_go/internal/foreign"
	"executorch_go/pyext/internal/handles"
	"executorch_go/tensor"
)

type dataRequest struct {
	Sources []int64 `json:"sources"`
	// Safetensors admits that format too.
	Safetensors bool `json:"safetensors"`
}

// OpenData merges data files.
func OpenData(into int64, request string) (string, error) {
	return answerRequest(request, func(request dataRequest) (any, error) {
		open, maps := datamap.Open, make([]*datamap.Map, len(request.Sources))
		if request.Safetensors {
			open = datamap.OpenAny
		}
		for i, handle := range request.Sources {
			var err error
			if maps[i], err = open(handles.Get[*source](handle)); err != nil {
				return nil, err
			}
		}
		merged, err := datamap.Merge(maps...)
		if err != nil {
			return nil, err
		}
		handles.Hold(into, merged)
		return nil, nil
	})
}

type wireEntry struct {
	Key    string         `json:"key"`
	Layout *tensor.Layout `json:"layout"`
	Range  *wireRange     `json:"range"`
}

// DataEntries lists a map.
func DataEntries(handle int64) (string, error) {
	return answer(func() (any, error) {
		entries := []wireEntry{}
		for _, entry := range handles.Get[*datamap.Map](handle).Entries() {
			entries = append(entries, wireEntry{entry.Key, entry.Layout, toWire(entry.Data)})
		}
		return entries, nil
	})
}

// DataLoadInto fills Python's memory with the bytes of a key, which comes as JSON.
func DataLoadInto(handle int64, key string, address uintptr, size int64) (string, error) {
	return answerRequest(key, func(key string) (any, error) {
		return nil, handles.Get[*datamap.Map](handle).LoadInto(key, foreign.Slice[byte](address, size))
	})
}
