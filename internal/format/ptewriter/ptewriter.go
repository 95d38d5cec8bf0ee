// Package ptewriter writes methods as a .pte that holds no tensor's contents, and has no delegates or branches.
package ptewriter

import (
	"slices"
	"strings"

	flatbuffers "github.com/google/flatbuffers/go"

	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/schema/pte"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
)

const (
	identifier       = "ET12"
	dynamicBound     = 1
	locationExternal = 1
)

type offset = flatbuffers.UOffsetT

// Encode takes methods whose planned tensors all lie in arena 1.
func Encode(methods ...*program.Method) []byte {
	w := writer{flatbuffers.NewBuilder(0)}
	all := w.tables(generic.Map(methods, w.method))
	// ExecuTorch reads these without asking whether they are there. The first offset stands for no constant.
	none := w.tables(nil)
	offsets := schema.Vector(w.Builder, 8, []uint64{0}, w.PrependUint64)
	pte.SubsegmentsStart(w.Builder)
	pte.SubsegmentsAddOffsets(w.Builder, offsets)
	constants := pte.SubsegmentsEnd(w.Builder)
	pte.SegmentStart(w.Builder)
	segments := w.tables([]offset{pte.SegmentEnd(w.Builder)})

	pte.ProgramStart(w.Builder)
	pte.ProgramAddMethods(w.Builder, all)
	pte.ProgramAddInlineConstants(w.Builder, none)
	pte.ProgramAddInlineDelegateData(w.Builder, none)
	pte.ProgramAddSegments(w.Builder, segments)
	pte.ProgramAddConstantSegment(w.Builder, constants)
	w.FinishWithFileIdentifier(pte.ProgramEnd(w.Builder), []byte(identifier))
	return w.FinishedBytes()
}

type writer struct{ *flatbuffers.Builder }

func (w writer) tables(items []offset) offset {
	return schema.Vector(w.Builder, flatbuffers.SizeUOffsetT, items, w.PrependUOffsetT)
}

func (w writer) indices(items []int) offset {
	return schema.Vector(w.Builder, 4, items, func(index int) { w.PrependInt32(int32(index)) })
}

func (w writer) method(method *program.Method) offset {
	isParameter := map[int]bool{}
	for _, index := range method.Parameters() {
		isParameter[index] = true
	}
	values := schema.Collect(len(method.Values), func(index int) offset { return w.value(method.Values[index], isParameter[index]) })
	arenas := []int64{0}
	if method.ArenaBytes > 0 {
		arenas = append(arenas, method.ArenaBytes)
	}

	name, pytrees := w.CreateString(method.Name), w.pytrees(method)
	valueTable, inputs, outputs := w.tables(values), w.indices(method.Inputs), w.indices(method.Outputs)
	chains, operators := w.tables([]offset{w.chain(method)}), w.tables(generic.Map(method.Operators, w.operator))
	delegates, arenaSizes := w.tables(nil), schema.Vector(w.Builder, 8, arenas, w.PrependInt64)
	pte.MethodStart(w.Builder)
	pte.MethodAddName(w.Builder, name)
	pte.MethodAddPytrees(w.Builder, pytrees)
	pte.MethodAddValues(w.Builder, valueTable)
	pte.MethodAddInputs(w.Builder, inputs)
	pte.MethodAddOutputs(w.Builder, outputs)
	pte.MethodAddChains(w.Builder, chains)
	pte.MethodAddOperators(w.Builder, operators)
	pte.MethodAddDelegates(w.Builder, delegates)
	pte.MethodAddArenaSizes(w.Builder, arenaSizes)
	return pte.MethodEnd(w.Builder)
}

func (w writer) pytrees(method *program.Method) offset {
	inputs, outputs := w.CreateString(method.InputTree), w.CreateString(method.OutputTree)
	pte.PytreesStart(w.Builder)
	pte.PytreesAddInputs(w.Builder, inputs)
	pte.PytreesAddOutputs(w.Builder, outputs)
	return pte.PytreesEnd(w.Builder)
}

func (w writer) operator(fullName string) offset {
	base, variant, _ := strings.Cut(fullName, ".")
	name, overload := w.CreateString(base), w.CreateString(variant)
	pte.OperatorStart(w.Builder)
	pte.OperatorAddName(w.Builder, name)
	pte.OperatorAddOverload(w.Builder, overload)
	return pte.OperatorEnd(w.Builder)
}

func (w writer) chain(method *program.Method) offset {
	instructions := w.tables(generic.Map(method.Instructions, func(instruction program.Instruction) offset {
		return w.kernelCall(slices.Index(method.Operators, instruction.Operator), instruction.Args)
	}))
	none := w.indices(nil)
	pte.ChainStart(w.Builder)
	pte.ChainAddInputs(w.Builder, none)
	pte.ChainAddOutputs(w.Builder, none)
	pte.ChainAddInstructions(w.Builder, instructions)
	return pte.ChainEnd(w.Builder)
}

func (w writer) kernelCall(operator int, arguments []int) offset {
	args := w.indices(arguments)
	pte.KernelCallStart(w.Builder)
	pte.KernelCallAddOperator(w.Builder, int32(operator))
	pte.KernelCallAddArgs(w.Builder, args)
	call := pte.KernelCallEnd(w.Builder)
	pte.InstructionStart(w.Builder)
	pte.InstructionAddCallType(w.Builder, pte.CallKernelCall)
	pte.InstructionAddCall(w.Builder, call)
	return pte.InstructionEnd(w.Builder)
}

func (w writer) value(value program.Value, isParameter bool) offset {
	var content offset
	if value.Tensor != nil {
		content = w.tensor(value.Tensor, isParameter)
	} else {
		content = w.plain(value)
	}
	pte.ValueStart(w.Builder)
	pte.ValueAddContentType(w.Builder, pte.Content(value.Kind))
	pte.ValueAddContent(w.Builder, content)
	return pte.ValueEnd(w.Builder)
}

// plain writes any value but a tensor. The table of each kind has one field at most.
func (w writer) plain(value program.Value) offset {
	part := w.partOf(value)
	w.StartObject(1)
	switch literal := value.Literal.(type) {
	case int64:
		pte.IntAddValue(w.Builder, literal)
	case bool:
		pte.BoolAddValue(w.Builder, literal)
	case float64:
		// DoubleAddValue would leave out -0 as the default.
		w.PrependFloat64(literal)
		w.Slot(0)
	default:
		w.PrependUOffsetTSlot(0, part, 0)
	}
	return w.EndObject()
}

// partOf writes the string or the vector that a value has. It is 0 for any other.
func (w writer) partOf(value program.Value) offset {
	switch value.Kind {
	case program.KindString:
		return w.CreateString(value.Literal.(string))
	case program.KindDoubleList:
		return schema.Vector(w.Builder, 8, value.Literal.([]float64), w.PrependFloat64)
	case program.KindBoolList:
		return schema.Vector(w.Builder, 1, value.Literal.([]bool), w.PrependBool)
	case program.KindIntList:
		return schema.Vector(w.Builder, 8, value.Items, func(index int) { w.PrependInt64(int64(index)) })
	case program.KindTensorList, program.KindOptionalTensorList:
		return w.indices(value.Items)
	default:
		return 0
	}
}

func (w writer) tensor(t *program.Tensor, isParameter bool) offset {
	sizes := schema.Vector(w.Builder, 4, t.Sizes, func(size int64) { w.PrependInt32(int32(size)) })
	order := schema.Vector(w.Builder, 1, t.DimOrder, func(dim int) { w.PrependByte(byte(dim)) })
	var allocation, extra offset
	if t.Planned() {
		pte.AllocationStart(w.Builder)
		pte.AllocationAddArena(w.Builder, uint32(t.Address.Arena))
		pte.AllocationAddOffsetLow(w.Builder, uint32(t.Address.Offset))
		pte.AllocationAddOffsetHigh(w.Builder, uint32(t.Address.Offset>>32))
		allocation = pte.AllocationEnd(w.Builder)
	}
	if t.External {
		name := w.CreateString(t.Name)
		pte.TensorExtraStart(w.Builder)
		pte.TensorExtraAddName(w.Builder, name)
		pte.TensorExtraAddLocation(w.Builder, locationExternal)
		extra = pte.TensorExtraEnd(w.Builder)
	}

	pte.TensorStart(w.Builder)
	pte.TensorAddDtype(w.Builder, int8(t.DType))
	pte.TensorAddSizes(w.Builder, sizes)
	pte.TensorAddDimOrder(w.Builder, order)
	pte.TensorAddRequiresGrad(w.Builder, isParameter)
	pte.TensorAddAllocation(w.Builder, allocation)
	pte.TensorAddExtra(w.Builder, extra)
	if t.Dynamic {
		pte.TensorAddDynamism(w.Builder, dynamicBound)
	}
	return pte.TensorEnd(w.Builder)
}
