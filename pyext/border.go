// Package pyext is the private border with Python, and the only package that gopy binds. It is not a Go API.
//
// Every function takes numbers and text, and returns JSON or an error that reads "code|message".
// Objects stay behind integer handles, because gopy's wrapper classes enter Go from their finalizers,
// which hangs in a forked child.
package pyext

import (
	"encoding/json"
	"fmt"
	"strings"
	"sync"

	"executorch_go/fault"
	"executorch_go/internal/guard"
)

var handles = struct {
	sync.Mutex
	objects map[int64]any
	last    int64
}{objects: map[int64]any{}}

func hold(object any) int64 {
	handles.Lock()
	defer handles.Unlock()
	handles.last++
	handles.objects[handles.last] = object
	return handles.last
}

// held panics on a bad handle, which only a fault in the Python layer can supply. answer recovers.
func held[T any](handle int64) T {
	handles.Lock()
	defer handles.Unlock()
	return handles.objects[handle].(T)
}

// answer runs one call from Python. No panic leaves it.
func answer(work func() (any, error)) (string, error) {
	text, err := guard.Value(func() ([]byte, error) {
		result, err := work()
		if err != nil {
			return nil, err
		}
		return json.Marshal(result)
	})
	if err != nil {
		return "", fmt.Errorf("%d|%s", int(fault.CodeOf(err)), strings.ToValidUTF8(err.Error(), "\uFFFD"))
	}
	return string(text), nil
}

// answerRequest is answer for a call whose arguments come as JSON, in which a path is base64.
func answerRequest[T any](text string, work func(request T) (any, error)) (string, error) {
	return answer(func() (any, error) {
		var request T
		if err := json.Unmarshal([]byte(text), &request); err != nil {
			return nil, fault.InvalidArgument.Errorf("%w", err)
		}
		return work(request)
	})
}

// Release frees the object behind a handle.
func Release(handle int64) (string, error) {
	return answer(func() (any, error) {
		handles.Lock()
		object := handles.objects[handle]
		delete(handles.objects, handle)
		handles.Unlock()
		switch object := object.(type) {
		case interface{ Free() }:
			object.Free()
		case interface{ Close() error }:
			return nil, object.Close()
		}
		return nil, nil
	})
}

// HandleCount is the number of live handles.
func HandleCount() (string, error) {
	return answer(func() (any, error) {
		handles.Lock()
		defer handles.Unlock()
		return len(handles.objects), nil
	})
}
