package trace

import (
	"fmt"
	"slices"
	"strconv"

	"executorch_go/program"
	"executorch_go/tensor"
)

// table builds a method's values and instructions. Equal literals and lists are one value.
type table struct {
	method *program.Method
	shared map[string]int
}

func newTable() *table { return &table{method: &program.Method{}, shared: map[string]int{}} }

func (t *table) add(value program.Value) int {
	t.method.Values = append(t.method.Values, value)
	return len(t.method.Values) - 1
}

func (t *table) literal(value program.Value) int {
	key := fmt.Sprint(value.Kind, value.Literal, value.Items)
	if _, isAdded := t.shared[key]; !isAdded {
		t.shared[key] = t.add(value)
	}
	return t.shared[key]
}

func (t *table) list(kind program.Kind, items []int) int {
	return t.literal(program.Value{Kind: kind, Items: items})
}

func (t *table) call(operator string, args ...int) {
	if !slices.Contains(t.method.Operators, operator) {
		t.method.Operators = append(t.method.Operators, operator)
	}
	t.method.Instructions = append(t.method.Instructions, program.Instruction{Call: program.CallKernel, Operator: operator, Args: args})
}

// literal reads an argument that has neither tensors nor ints.
func (a Argument) literal() (value program.Value, err error) {
	switch a.Kind {
	case BoolArgument:
		return program.Value{Kind: program.KindBool, Literal: a.Bools[0]}, nil
	case BoolList:
		return program.Value{Kind: program.KindBoolList, Literal: a.Bools}, nil
	case TextArgument:
		return program.Value{Kind: program.KindString, Literal: a.Texts[0]}, nil
	case DTypeArgument:
		var dtype tensor.DType
		err := dtype.UnmarshalText([]byte(a.Texts[0]))
		return program.Value{Kind: program.KindInt, Literal: int64(dtype)}, err
	case FloatArgument:
		number, err := strconv.ParseFloat(a.Texts[0], 64)
		return program.Value{Kind: program.KindDouble, Literal: number}, err
	case FloatList:
		numbers := make([]float64, len(a.Texts))
		for position := 0; position < len(numbers) && err == nil; position++ {
			numbers[position], err = strconv.ParseFloat(a.Texts[position], 64)
		}
		return program.Value{Kind: program.KindDoubleList, Literal: numbers}, err
	default:
		return program.Value{Kind: program.KindNull}, nil
	}
}
