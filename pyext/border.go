// Package pyext is the private border with Python, and the only package that gopy binds. It is not a Go API.
//
// Each method of api is a call from Python. `go generate ./pyext` writes the rest: bindings.go here, and go.py and
// messages.py in python/executorch_go/_native. Numbers and bools cross as they are, and all else as JSON.
//
//   - Objects stay behind handles, because gopy's wrapper classes enter Go from their finalizers, which hangs in a
//     forked child. A parameter that is a pointer or an interface receives the object behind a handle.
//   - A struct becomes a class of the same name, capitalized and without any "Message". An embedded one is its base.
//   - A slice is a list, or a tuple if it has omitempty. A nil slice or map arrives empty.
//   - A field has a default if it has omitempty, and may be None if it is a pointer. A py tag overrides its type.
//   - A reply may be None if it is named orNil.
//   - A type with constants becomes a Literal. An interface is left as raw JSON.
//   - A path is a []byte, since it need not be UTF-8.
package pyext

//go:generate go run ./internal/generate

import (
	"encoding/json"
	"fmt"
	"runtime/debug"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/diff"
	"executorch_go/internal/format/etdump"
	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/product"
	"executorch_go/internal/model/export"
	"executorch_go/internal/model/quantize"
	"executorch_go/internal/model/trace"
	"executorch_go/internal/planner/memory"
	"executorch_go/internal/planner/tiling"
	"executorch_go/internal/system/guard"
	"executorch_go/internal/system/onednn"
	"executorch_go/pyext/internal/handles"
	_ "executorch_go/pyext/internal/startup" // for its init
)

// api has a method for each call from Python.
type api struct{}

// classes lists the types that Python needs although no call has them, and those whose own names would not do there.
//
//nolint:unused // The generator reads it.
type classes struct {
	BaseComparison     export.Comparison
	DumpedRun          etdump.Run
	DumpedTensor       etdump.Tensor
	ETDump             etdumpRequest
	ExpertSettings     product.Experts
	ExportBase         export.Base
	ExportLoRA         export.LoRA
	ExportSettings     export.Settings
	KernelCall         kernels.Call
	OneDNNControls     onednn.Controls
	PackedSettings     product.Packed
	ProductChoice      product.Choice
	ProductSettings    product.Kernel
	QuantizeOptions    quantize.Options
	QuantizeReport     quantize.Report
	RecordedArgument   trace.Argument
	RecordedComparison trace.Comparison
	RecordedOperation  trace.Operation
	RecordedResult     trace.Result
	RecordedRole       trace.Role
	RecordedStep       trace.Step
	BatchShape         trace.Shape
	Report             diff.Report
	ScheduledStep      memory.Step
	TileSettings       tiling.Settings
}

// handle is a number that Python has chosen for an object.
type handle int64

func (h handle) hold(object any) { handles.Hold(int64(h), object) }

// nothing is the result of work that has none.
type nothing *struct{}

// The work for a reply of this many bytes leaves tens of times as much garbage, which Go would hold for minutes.
const largeReply = 1 << 20

// answer runs one call from Python. No panic leaves it, and its error reads "code|message".
func answer[Reply any](work func() (Reply, error)) (string, error) {
	text, err := guard.Value(func() ([]byte, error) {
		reply, err := work()
		if err != nil {
			return nil, err
		}
		return marshal(reply)
	})
	if err != nil {
		return "", fmt.Errorf("%d|%s", int(fault.CodeOf(err)), strings.ToValidUTF8(err.Error(), "\uFFFD"))
	}
	if len(text) > largeReply {
		debug.FreeOSMemory()
	}
	return string(text), nil
}

func decode[Argument any](text string) (argument Argument, err error) {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&argument); err != nil {
		return argument, fault.InvalidArgument.Errorf("%w", err)
	}
	return argument, nil
}

// Finalizer returns the address of the C function that releases a handle.
func (api) Finalizer() uintptr { return handles.Finalizer() }

// HandleCount is the number of objects behind handles.
func (api) HandleCount() int { return handles.Count() }
