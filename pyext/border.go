// Package pyext is the private border with Python, and the only package that gopy binds. It is not a Go API.
//
// Every function takes numbers and text, and returns JSON or an error that reads "code|message". Each message is a
// struct here, with a twin in python/executorch_go/_native/messages.py, and each side refuses a field that it does
// not know. A path is base64, since it need not be UTF-8.
//
// Objects stay behind integer handles, because gopy's wrapper classes enter Go from their finalizers,
// which hangs in a forked child. A function that makes an object puts it behind the handle `into`.
package pyext

import (
	"encoding/json"
	"fmt"
	"runtime/debug"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/system/guard"
	"executorch_go/pyext/internal/handles"
	_ "executorch_go/pyext/internal/startup" // for its init
)

// nothing is the reply of a function that has none.
type nothing *struct{}

// The work for a reply of this many bytes leaves tens of times as much garbage, which Go would hold for minutes.
const largeReply = 1 << 20

// answer runs one call from Python. No panic leaves it.
func answer[Reply any](work func() (Reply, error)) (string, error) {
	text, err := guard.Value(func() ([]byte, error) {
		reply, err := work()
		if err != nil {
			return nil, err
		}
		return json.Marshal(reply)
	})
	if err != nil {
		return "", crossing(err)
	}
	if len(text) > largeReply {
		debug.FreeOSMemory()
	}
	return string(text), nil
}

func crossing(err error) error {
	return fmt.Errorf("%d|%s", int(fault.CodeOf(err)), strings.ToValidUTF8(err.Error(), "\uFFFD"))
}

// answerRequest is answer for a call with a message.
func answerRequest[Request, Reply any](text string, work func(Request) (Reply, error)) (string, error) {
	return answer(func() (reply Reply, err error) {
		var request Request
		decoder := json.NewDecoder(strings.NewReader(text))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(&request); err != nil {
			return reply, fault.InvalidArgument.Errorf("%w", err)
		}
		return work(request)
	})
}

// Finalizer returns the address of the C function that releases a handle.
func Finalizer() (string, error) {
	return answer(func() (uintptr, error) { return handles.Finalizer(), nil })
}

// HandleCount is the number of objects behind handles.
func HandleCount() (string, error) {
	return answer(func() (int, error) { return handles.Count(), nil })
}
