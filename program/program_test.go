package program

import (
	"errors"
	"slices"
	"strings"
	"testing"

	flatbuffers "github.com/google/flatbuffers/go"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/fixtures"
	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/schema/pte"
	"executorch_go/loader"
)

func forward(t *testing.T, name string) *Method {
	t.Helper()
	p := fixtures.Must(Open(loader.FromBytes(name, fixtures.Read(t, "programs/"+name+"/model.pte"))))
	return fixtures.Must(p.Method("forward"))
}

func expectRefusal(t *testing.T, data []byte, part string) {
	t.Helper()
	if _, err := Open(loader.FromBytes("bad.pte", data)); !errors.Is(err, fault.InvalidProgram) || !strings.Contains(err.Error(), part) {
		t.Errorf("got %.300v, want a refusal with %q", err, part)
	}
}

func TestTrainingLayoutIgnoresMutatedBuffers(t *testing.T) {
	method := forward(t, "train_with_mutated_buffer")
	if got := method.Training; got.UserOutputs != 1 || !slices.Equal(got.Parameters, []string{"net.weight", "net.bias"}) {
		t.Errorf("%+v", got)
	}
	if weight := method.Values[method.Parameter(0)].Tensor; weight.String() != "float32[2, 3]" || weight.Stored.Size != 24 || weight.Constant() {
		t.Errorf("%+v", weight)
	}
}

func TestCheckDataListsEveryMissingKey(t *testing.T) {
	method, maps := forward(t, "phi3_lora_split"), []*datamap.Map{}
	for _, name := range []string{"base", "adapter"} {
		maps = append(maps, fixtures.Must(datamap.Open(loader.FromBytes(name, fixtures.Read(t, "programs/phi3_lora_split/"+name+".ptd")))))
	}
	if err := CheckData(maps[0], method); !errors.Is(err, fault.NotFound) || strings.Count(err.Error(), "lora_") != 8 {
		t.Errorf("without the adapter: %v", err)
	}
	if err := CheckData(fixtures.Must(datamap.Merge(maps...)), method); err != nil {
		t.Error(err)
	}
}

func TestEveryTruncationIsRefused(t *testing.T) {
	data := fixtures.Read(t, "programs/counter_state/model.pte")
	for size := range data {
		expectRefusal(t, data[:size], "bad.pte")
	}
	expectRefusal(t, data[:1900], "should have 1928 bytes and has 1900")
}

// repeated builds a program whose one method has the same list as each of its values.
func repeated(values, listLength int) []byte {
	b := flatbuffers.NewBuilder(0)
	items := schema.Vector(b, 1, make([]bool, listLength), b.PrependBool)
	pte.BoolListStart(b)
	pte.BoolListAddItems(b, items)
	list := pte.BoolListEnd(b)
	pte.ValueStart(b)
	pte.ValueAddContentType(b, pte.ContentBoolList)
	pte.ValueAddContent(b, list)
	vector := schema.Vector(b, 4, slices.Repeat([]flatbuffers.UOffsetT{pte.ValueEnd(b)}, values), b.PrependUOffsetT)
	// Unused bytes raise the allowance for sharing.
	b.CreateByteVector(make([]byte, 3*values))
	pte.MethodStart(b)
	pte.MethodAddValues(b, vector)
	methods := schema.Vector(b, 4, []flatbuffers.UOffsetT{pte.MethodEnd(b)}, b.PrependUOffsetT)
	pte.ProgramStart(b)
	pte.ProgramAddMethods(b, methods)
	pte.FinishProgramBuffer(b, pte.ProgramEnd(b))
	return b.FinishedBytes()
}

func TestLimits(t *testing.T) {
	expectRefusal(t, repeated(100_000, 100_000), "point at the same data too often")
	expectRefusal(t, repeated(MaxValues+1, 0), "past the limit of 4000000")

	data := fixtures.Read(t, "programs/counter_state/model.pte")
	var method pte.Method
	pte.GetRootAsProgram(data, 0).Methods(&method, 0)
	method.MutateArenaSizes(1, MaxMemory+1)
	expectRefusal(t, data, "bytes of memory")
}

func TestANewerFormatIsRefusedWithBothNumbers(t *testing.T) {
	b := flatbuffers.NewBuilder(0)
	pte.ProgramStart(b)
	pte.ProgramAddVersion(b, 7)
	// A newer schema may use a slot for something that ours cannot verify.
	b.PrependUint32Slot(1, 1<<30, 0)
	pte.FinishProgramBuffer(b, pte.ProgramEnd(b))
	data := b.FinishedBytes()
	expectRefusal(t, data, "schema version 7, and the newest that this release reads is version 0")

	copy(data[4:], "BP08")
	if _, err := OpenBundle(loader.FromBytes("new.bpte", data)); err == nil || !strings.Contains(err.Error(), "reads is version 2") {
		t.Errorf("got %v", err)
	}
	copy(data[4:], "ET13")
	expectRefusal(t, data, "format ET13, and this release reads only ET12")
}

func checkStoredRanges(t *testing.T, values []Value) {
	for _, value := range values {
		if tensor := value.Tensor; tensor != nil && tensor.Stored.Source != nil {
			if buffer, err := tensor.Stored.Load(); err != nil || int64(len(buffer.Bytes())) != tensor.Bytes() {
				t.Fatalf("%v: %v", tensor, err)
			}
		}
	}
}

func checkRefusal(t *testing.T, err error) {
	if !errors.Is(err, fault.InvalidProgram) || strings.Contains(err.Error(), "internal error") {
		t.Fatal(err)
	}
}

func FuzzOpenProgram(f *testing.F) {
	fixtures.Seed(f, "programs/*/model.pte")
	fixtures.Seed(f, "formats/*.pte")
	fixtures.SeedTransformer(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		p, err := Open(loader.FromBytes("fuzz", data))
		if err != nil {
			checkRefusal(t, err)
			return
		}
		for _, method := range p.Methods {
			checkStoredRanges(t, method.Values)
		}
	})
}

func FuzzOpenBundle(f *testing.F) {
	fixtures.Seed(f, "formats/*.bpte")
	f.Fuzz(func(t *testing.T, data []byte) {
		bundle, err := OpenBundle(loader.FromBytes("fuzz", data))
		if err != nil {
			checkRefusal(t, err)
			return
		}
		for _, c := range bundle.Cases {
			checkStoredRanges(t, slices.Concat(c.Inputs, c.Expected))
		}
	})
}
