// Package pyext is the private border with Python, and the only package that gopy binds. It is not a Go API.
//
// Every function takes numbers and text, and returns JSON or an error that reads "code|message".
// Objects stay behind integer handles, because gopy's wrapper classes enter Go from their finalizers,
// which hangs in a forked child. A function that makes an object puts it behind the handle `into`.
package pyext

import (
	"encoding/json"
	"fmt"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/guard"
	"executorch_go/pyext/internal/handles"
	_ "executorch_go/pyext/internal/startup" // for its init
)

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

// Finalizer returns the address of the C function that releases a handle.
func Finalizer() (string, error) {
	return answer(func() (any, error) { return handles.Finalizer(), nil })
}

// HandleCount is the number of objects behind handles.
func HandleCount() (string, error) {
	return answer(func() (any, error) { return handles.Count(), nil })
}
