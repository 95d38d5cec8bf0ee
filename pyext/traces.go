package pyext

import "executorch_go/internal/model/trace"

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

// TracedProgram returns a tracer's joint graph as a .pte.
func (api) TracedProgram(tracer *trace.Tracer) ([]byte, error) { return tracer.Program() }
