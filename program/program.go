// Package program reads and verifies .pte and .bpte files. What it returns can be trusted:
// every index is in range, and every stored tensor lies inside its file.
package program

import (
	"strings"

	"executorch_go/fault"
	"executorch_go/loader"
	"executorch_go/tensor"
)

// Limits on one method. A 70B model's joint graph needs under a tenth of each.
const (
	MaxValues       = 4_000_000
	MaxInstructions = 1_000_000
	// MaxMemory bounds a method's arenas together, and any one tensor.
	MaxMemory = 4 << 40
	// MaxDynamicMemory takes its place for the arenas of a method with dynamic shapes, which are sized for the bounds.
	MaxDynamicMemory = 1 << 62
	// MaxName bounds, in bytes, the names that many instructions or values may repeat.
	MaxName = 1024
)

// Program is a verified .pte. It is immutable, and does not own its loader.
type Program struct {
	// File is the whole .pte, which may lie inside a bundle.
	File    loader.Range
	Methods []*Method
	// NamedData is what the .pte holds for its delegates, by key.
	NamedData map[string]loader.Range

	byName map[string]*Method
}

// Method finds a method by name.
func (p *Program) Method(name string) (*Method, error) {
	if method := p.byName[name]; method != nil {
		return method, nil
	}
	return nil, fault.InvalidArgument.Errorf("%q has no method %q", p.File.Source.Name(), name)
}

// Method is a table of values and the instructions that compute some from others.
type Method struct {
	Name            string
	Values          []Value
	Inputs, Outputs []int
	Instructions    []Instruction
	// Operators are full names, such as "aten::add.out".
	Operators []string
	// Backends has one name for each delegate, and DelegateData what its backend made of it.
	Backends     []string
	DelegateData []loader.Range
	// Blobs are what its XNNPACK delegates need from data files.
	Blobs []Blob
	// InputTree and OutputTree say how the exported module nested and named those, in the exporter's own text.
	InputTree, OutputTree string
	// ArenaBytes is the memory that the file's own memory plan asks for.
	ArenaBytes int64
	// SharedArena is the arena whose buffers all methods share, by offset. It is 0 if they share none.
	SharedArena int
	// Training is nil unless the method is a joint forward and backward graph.
	Training *Training

	arenaSizes []int64
}

// Kind says which fields of a Value are set. The numbers are the file's.
type Kind uint8

// The kinds of value.
const (
	KindNull Kind = iota + 1
	KindInt
	KindBool
	KindDouble
	KindTensor
	KindString
	KindIntList
	KindDoubleList
	KindBoolList
	KindTensorList
	KindOptionalTensorList
)

var kindNames = strings.Fields("invalid None Int Bool Double Tensor String IntList DoubleList BoolList TensorList OptionalTensorList")

func (k Kind) String() string { return kindNames[k] }

// Value is one entry of a method's table.
type Value struct {
	Kind Kind
	// Literal is an int64, bool, float64, string, []float64 or []bool.
	Literal any
	// Items are the indices of the members of an int or tensor list. NoValue stands for None.
	Items  []int
	Tensor *Tensor
}

// NoValue is an absent member of an optional tensor list.
const NoValue = -1

// Tensor is a tensor as the file declares it.
type Tensor struct {
	// Layout holds upper bounds if the tensor is Dynamic, and example sizes if it is also Unbounded.
	tensor.Layout
	Dynamic, Unbounded bool
	// Name is the fully qualified name, if the file has one.
	Name string
	// External contents come from the named data map, under Name.
	External bool
	// Stored is where the .pte holds the contents. Its Source is nil if it holds none.
	Stored  loader.Range
	Address Address
	// Device is where the exporter placed it: "cpu", or a name such as "cuda:0".
	Device string

	dataIndex int
	ambiguous bool
}

// Address is a place in the file's memory plan. Arena 0 means none.
type Address struct {
	Arena  int
	Offset int64
}

// Planned reports whether the tensor has a place in an arena.
func (t *Tensor) Planned() bool { return t.Address.Arena != 0 }

// HasContents reports whether a file supplies the tensor's first value.
func (t *Tensor) HasContents() bool { return t.External || t.Stored.Source != nil }

// Constant reports whether the tensor is read straight from a file.
func (t *Tensor) Constant() bool { return t.HasContents() && !t.Planned() }

// MemoryPlanned is ExecuTorch's is_memory_planned, which counts most constants too.
func (t *Tensor) MemoryPlanned() bool { return t.Planned() || t.dataIndex != 0 }

// Call says what an instruction does. The numbers are the file's.
type Call uint8

// The kinds of instruction, with what their Args hold.
const (
	// CallKernel takes the operator's arguments, then a return slot.
	CallKernel Call = iota + 1
	// CallDelegate takes inputs, then outputs.
	CallDelegate
	// CallMove takes the source, then the destination.
	CallMove
	// CallJumpFalse takes the condition.
	CallJumpFalse
	// CallFree takes the tensor.
	CallFree
)

// Instruction is one step of a method as the file has it.
type Instruction struct {
	Call Call
	// Operator is a kernel's full name or a delegate's backend.
	Operator string
	// Args are indices into the method's values.
	Args []int
	// Target is where a jump goes. It may be the number of instructions.
	Target int
	// Delegate is a delegate's position in the method's Backends.
	Delegate int
}
