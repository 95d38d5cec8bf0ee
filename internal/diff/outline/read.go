package outline

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/lower"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/system/generic"
	"executorch_go/loader"
	"executorch_go/program"
	"executorch_go/tensor"
)

// Holder keeps the contents of what outlines refer to, and gives the Index of each.
type Holder interface {
	// HoldTensor gets a name if the file gives the tensor one anywhere.
	HoldTensor(name string, declared *program.Tensor) int
	HoldBlob(data loader.Range) int
}

type reader struct {
	method *program.Method
	flow   *lower.Dataflow
	holder Holder
	// sources says what each of the file's values holds at this point, once that is known.
	sources map[int]Operand
	steps   []Step
	err     error
}

// Read reads no contents, except those of single numbers.
func Read(method *program.Method, holder Holder) (*Method, error) {
	flow, err := lower.DataflowOf(method)
	if err != nil {
		return nil, err
	}
	r := reader{method: method, flow: flow, holder: holder, sources: map[int]Operand{}}
	for position, index := range method.Inputs {
		r.sources[index] = Operand{Kind: Input, Index: position}
	}
	for position, index := range method.Parameters() {
		r.sources[index] = r.weight(method.Training.Parameters[position], index)
	}
	for position, call := range flow.Calls {
		r.add(position, call)
	}
	r.steps = append(r.steps, Step{Instruction: len(flow.Calls), Operator: Return, Operands: r.operands(method.Outputs)})
	return &Method{Name: method.Name, Signature: signatureOf(method), Steps: r.steps}, r.err
}

func (r *reader) add(position int, call lower.Call) {
	instruction := r.method.Instructions[position]
	if len(call.Args)+len(call.Results) == 0 {
		return
	}
	step := Step{Instruction: position, Operator: instruction.Operator, Operands: r.operands(call.Args)}
	step.Results = strings.Join(generic.Map(call.Results, func(index int) string { return typeOf(r.method.Values[index]) }), ", ")
	switch instruction.Call {
	case program.CallMove:
		step.Operator = Move
	case program.CallJumpFalse:
		step.Operator = Jump
		step.Operands = append(step.Operands, literal(fmt.Sprintf("%+d", instruction.Target-position)))
	case program.CallDelegate:
		blob := r.holder.HoldBlob(r.method.DelegateData[instruction.Delegate])
		step.Operands = append(step.Operands, Operand{Kind: Weight, Index: blob})
	}
	if r.convertsNumber(step, call) {
		r.sources[call.Results[0]] = step.Operands[0]
		return
	}
	isAssignment := step.Operator == Move || ops.Lookup(step.Operator).Form == ops.Assign
	if isAssignment && r.lasts(call.Results[0]) {
		step.Operands = append(step.Operands, r.source(call.Results[0]))
	}
	for number, index := range slices.Concat(call.Results, call.Written) {
		if base, isView := r.flow.Bases[index]; isView {
			index = base
		}
		r.sources[index] = Operand{Kind: Computed, Index: len(r.steps), Result: number}
	}
	r.steps = append(r.steps, step)
}

// convertsNumber lets a number count as an operand of the step that uses it.
func (r *reader) convertsNumber(step Step, call lower.Call) bool {
	isConversion := ops.Lookup(step.Operator).Form == ops.Identity && len(call.Results) == 1
	return isConversion && len(step.Operands) > 0 && step.Operands[0].Kind == Literal
}

// lasts is true of state, and of what another branch has assigned.
func (r *reader) lasts(index int) bool {
	_, isKnown := r.sources[index]
	t := r.method.Values[index].Tensor
	return isKnown || t != nil && t.Name != ""
}

func (r *reader) operands(indices []int) (operands []Operand) {
	for _, index := range indices {
		switch value := r.method.Values[index]; value.Kind {
		case program.KindTensorList, program.KindOptionalTensorList:
			operands = append(operands, generic.Map(value.Items, r.source)...)
		case program.KindIntList:
			operands = append(operands, r.sizes(value.Items)...)
		default:
			operands = append(operands, r.source(index))
		}
	}
	return operands
}

// sizes gives one literal with a mark for each number that is computed, and then those.
func (r *reader) sizes(items []int) []Operand {
	var computed []Operand
	texts := generic.Map(items, func(index int) string {
		item := r.source(index)
		if item.Kind == Literal {
			return item.Text
		}
		computed = append(computed, item)
		return "?"
	})
	return append([]Operand{literal("[" + strings.Join(texts, ", ") + "]")}, computed...)
}

func (r *reader) source(index int) Operand {
	if index == program.NoValue {
		return literal(ir.LiteralText(nil))
	}
	value := r.method.Values[index]
	if base, isView := r.flow.Bases[index]; isView {
		view := r.source(base)
		view.ViewedAs = typeOf(value)
		return view
	}
	if known, isKnown := r.sources[index]; isKnown {
		return known
	}
	switch t := value.Tensor; {
	case t == nil:
		return literal(ir.LiteralText(value.Literal))
	case t.Name == "" && t.Count() == 0:
		return literal(t.String())
	case t.Name == "" && t.Count() == 1 && t.Constant():
		r.sources[index] = literal(r.numberIn(t))
	default:
		r.sources[index] = r.weight(t.Name, index)
	}
	return r.sources[index]
}

func (r *reader) weight(name string, index int) Operand {
	return Operand{Kind: Weight, Index: r.holder.HoldTensor(name, r.method.Values[index].Tensor), Text: name}
}

// numberIn gives the shortest text that tells a number from its neighbours.
func (r *reader) numberIn(t *program.Tensor) string {
	stored := make([]byte, t.DType.Size())
	if _, err := t.Stored.ReadAt(stored, 0); err != nil {
		r.err = err
	}
	parts := make([]float64, numbers.Parts(t.DType))
	numbers.Decode(parts, stored, t.DType)
	switch {
	case t.DType == tensor.Int64:
		return strconv.FormatInt(int64(binary.LittleEndian.Uint64(stored)), 10)
	case len(parts) > 1:
		return ir.LiteralText(parts)
	case numbers.FitsFloat32(t.DType):
		return strconv.FormatFloat(parts[0], 'g', -1, 32)
	default:
		return ir.LiteralText(parts[0])
	}
}

func literal(text string) Operand { return Operand{Kind: Literal, Text: text} }
