// Package etdump encodes profiles in the ETDump format that ExecuTorch's Inspector reads.
package etdump

import (
	flatbuffers "github.com/google/flatbuffers/go"

	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/schema/etdp"
	"executorch_go/tensor"
)

const kindTensor = 5

// Run is one call of a method.
type Run struct {
	Timings []Timing `json:"timings"`
	Tensors []Tensor `json:"tensors"`
}

// Timing is a span in nanoseconds. Instruction is -1 for the whole call.
type Timing struct {
	Name        string `json:"name"`
	Instruction int32  `json:"instruction"`
	Start       uint64 `json:"start"`
	End         uint64 `json:"end"`
}

// Tensor is a row-major result at an offset in the debug buffer. Instruction is -1 for a method's output.
type Tensor struct {
	Instruction int32        `json:"instruction"`
	DType       tensor.DType `json:"dtype"`
	Sizes       []int64      `json:"sizes"`
	Offset      int64        `json:"offset"`
}

// Encode returns a size-prefixed FlatBuffer, as ExecuTorch's runtime writes it.
func Encode(runs []Run) []byte {
	b := flatbuffers.NewBuilder(1 << 12)
	tables := schema.Collect(len(runs), func(i int) flatbuffers.UOffsetT { return encodeRun(b, runs[i]) })
	vector := schema.Vector(b, 4, tables, b.PrependUOffsetT)
	etdp.DumpStart(b)
	etdp.DumpAddRuns(b, vector)
	etdp.FinishSizePrefixedDumpBuffer(b, etdp.DumpEnd(b))
	return b.FinishedBytes()
}

func encodeRun(b *flatbuffers.Builder, run Run) flatbuffers.UOffsetT {
	var events []flatbuffers.UOffsetT
	event := func(add func(*flatbuffers.Builder, flatbuffers.UOffsetT), content flatbuffers.UOffsetT) {
		etdp.EventStart(b)
		add(b, content)
		events = append(events, etdp.EventEnd(b))
	}
	for _, timing := range run.Timings {
		event(etdp.EventAddTiming, encodeTiming(b, timing))
	}
	for _, result := range run.Tensors {
		event(etdp.EventAddDebug, encodeTensor(b, result))
	}
	name, vector := b.CreateSharedString("Execute"), schema.Vector(b, 4, events, b.PrependUOffsetT)
	etdp.RunStart(b)
	etdp.RunAddName(b, name)
	etdp.RunAddEvents(b, vector)
	return etdp.RunEnd(b)
}

func encodeTiming(b *flatbuffers.Builder, timing Timing) flatbuffers.UOffsetT {
	name := b.CreateSharedString(timing.Name)
	etdp.TimingStart(b)
	etdp.TimingAddName(b, name)
	etdp.TimingAddChain(b, min(timing.Instruction, 0))
	etdp.TimingAddInstruction(b, timing.Instruction)
	etdp.TimingAddStart(b, timing.Start)
	etdp.TimingAddEnd(b, timing.End)
	return etdp.TimingEnd(b)
}

func encodeTensor(b *flatbuffers.Builder, result Tensor) flatbuffers.UOffsetT {
	sizes := schema.Vector(b, 8, result.Sizes, b.PrependInt64)
	strides := schema.Vector(b, 8, tensor.Contiguous(result.DType, result.Sizes...).Strides(), b.PrependInt64)
	etdp.TensorStart(b)
	etdp.TensorAddDtype(b, int8(result.DType))
	etdp.TensorAddSizes(b, sizes)
	etdp.TensorAddStrides(b, strides)
	etdp.TensorAddOffset(b, result.Offset)
	table := etdp.TensorEnd(b)

	etdp.FlagStart(b)
	etdp.FlagAddValue(b, result.Instruction < 0)
	isOutput := etdp.FlagEnd(b)

	etdp.ValueStart(b)
	etdp.ValueAddKind(b, kindTensor)
	etdp.ValueAddTensor(b, table)
	etdp.ValueAddIsOutput(b, isOutput)
	value := etdp.ValueEnd(b)

	etdp.DebugStart(b)
	etdp.DebugAddInstruction(b, result.Instruction)
	etdp.DebugAddValue(b, value)
	return etdp.DebugEnd(b)
}
