package pyext

import (
	"io"

	"executorch_go/internal/model/trace"
	"executorch_go/internal/system/atomicfile"
)

// NewTracer takes the largest batch, and lengths at which the model might change its ways.
func (api) NewTracer(into handle, bounds trace.Shape, thresholds []int64) {
	into.hold(trace.NewTracer(bounds, thresholds))
}

// NextSample returns nil when a tracer needs no more recordings.
func (api) NextSample(tracer *trace.Tracer) (orNil *trace.Sample) { return tracer.Next() }

// AddRecording fails if one graph cannot stand for all that a tracer has been given.
func (api) AddRecording(tracer *trace.Tracer, recording trace.Recording) error {
	return tracer.Add(&recording)
}

// WriteProgram writes a tracer's joint graph as a .pte.
func (api) WriteProgram(tracer *trace.Tracer, path []byte) error {
	contents, err := tracer.Program()
	if err != nil {
		return err
	}
	return atomicfile.Write(string(path), func(file io.Writer) error {
		_, err := file.Write(contents)
		return err
	})
}
