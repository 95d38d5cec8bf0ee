package trace

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/planner/ops"
	"executorch_go/loader"
	"executorch_go/program"
	"executorch_go/tensor"
)

// model stands for one that fills a vector of some size, and compares some difference with 0.
type model struct{ size, difference func(Shape) int64 }

func tokens(s Shape) int64 { return s.Rows * s.Length }

func (m model) record(sample Sample) *Recording {
	floats := func(sizes ...int64) []Result { return []Result{{DType: tensor.Float32, Sizes: sizes}} }
	operand, size := Argument{Kind: TensorArgument}, m.size(sample.Shape)
	r := &Recording{
		Modules: []string{"", "layer"},
		Operations: []Operation{
			{Role: Input, Name: "ids", Results: floats(sample.Shape.Rows, sample.Shape.Length)},
			{Role: Parameter, Name: "gain", Results: floats()},
			{Role: Computed, Name: ops.Full, Results: floats(size), Arguments: []Argument{
				{Kind: IntList, Ints: []int64{size}},
				{Kind: FloatArgument, Texts: []string{"-inf"}},
			}},
			{Role: Computed, Name: "aten::max.unary_out", Arguments: []Argument{operand}, Results: floats()},
			{Role: Computed, Name: ops.Neg, Arguments: []Argument{operand}, Results: floats()},
		},
		Calls: []Step{{Operation: 2, Module: 1}},
	}
	if m.difference != nil {
		r.Comparisons = []Comparison{{Site: "here", Module: 1, Difference: m.difference(sample.Shape)}}
	}
	if sample.WithGraph {
		unused := Step{Operation: 4, Reads: []int{3}}
		r.Graph = []Step{{Operation: 0}, {Operation: 1}, r.Calls[0], {Operation: 3, Reads: []int{2}}, {Operation: 4, Reads: []int{1}}, unused}
		r.Results, r.ResultNames, r.Gradients = []int{3}, []string{"loss"}, []int{4}
	}
	return r
}

func (m model) trace(bounds Shape, thresholds ...int64) (t *Tracer, asked []Shape, err error) {
	t = NewTracer(bounds, thresholds)
	for sample := t.Next(); sample != nil && err == nil; sample = t.Next() {
		asked = append(asked, sample.Shape)
		err = t.Add(m.record(*sample))
	}
	return t, asked, err
}

// sizeIn runs a method's arithmetic, and gives the size that it fills.
func sizeIn(method *program.Method, shape Shape) int64 {
	numbers := make([]int64, len(method.Values))
	for index, value := range method.Values {
		numbers[index], _ = value.Literal.(int64)
	}
	for _, instruction := range method.Instructions {
		switch args := instruction.Args; instruction.Operator {
		case ops.SizeAt:
			numbers[args[2]] = []int64{shape.Rows, shape.Length}[numbers[args[1]]]
		case ops.AddNumbers:
			numbers[args[2]] = numbers[args[0]] + numbers[args[1]]
		case ops.MultiplyNumbers:
			numbers[args[2]] = numbers[args[0]] * numbers[args[1]]
		case ops.Full:
			return numbers[method.Values[args[0]].Items[0]]
		}
	}
	return -1
}

func TestAWrittenProgramComputesAnyPolynomial(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var k [6]int64
		for position := range k {
			k[position] = max(0, random.Int64N(7)-3)
		}
		size := func(s Shape) int64 {
			r, l := s.Rows, s.Length
			return 1 + k[0] + k[1]*(l-1) + k[2]*l*l + k[3]*r + k[4]*r*l + k[5]*r*l*(l-1)
		}
		bounds := Shape{Rows: 1 + random.Int64N(3), Length: 50}
		tracer, _, err := model{size: size}.trace(bounds)
		fixtures.Must(0, err)
		written := fixtures.Must(program.Open(loader.FromBytes("test", fixtures.Must(tracer.Program()))))
		method := written.Methods[0]
		for _, shape := range []Shape{{Rows: 1, Length: 1}, {Rows: bounds.Rows, Length: 17}, bounds} {
			if got := sizeIn(method, shape); got != size(shape) {
				t.Fatalf("factors %v at %v: got %d, want %d", k, shape, got, size(shape))
			}
		}
		last := method.Instructions[len(method.Instructions)-1]
		if !slices.Equal(method.Training.Parameters, []string{"gain"}) || last.Args[0] != method.Parameter(0) {
			t.Fatalf("the parameters are %v, and the last instruction %v", method.Training.Parameters, last)
		}
	}
}

func TestASizeThatIsNoPolynomialIsRefused(t *testing.T) {
	for name, size := range map[string]func(Shape) int64{
		"a window":      func(s Shape) int64 { return min(s.Length, 49) },
		"a half":        func(s Shape) int64 { return s.Length / 2 },
		"a triangle":    func(s Shape) int64 { return s.Length * (s.Length + 1) / 2 },
		"squared rows":  func(s Shape) int64 { return s.Rows * s.Rows },
		"the first row": func(s Shape) int64 { return max(s.Rows, 2) },
		"a threshold":   func(s Shape) int64 { return min(1, (s.Length-21)*(s.Length-21)) },
	} {
		_, _, err := model{size: size}.trace(Shape{Rows: 8, Length: 50}, 20)
		if err == nil || !strings.Contains(err.Error(), "its module 'layer' has a size") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestEachOutcomeOfAComparisonIsRecorded(t *testing.T) {
	for _, bounds := range []Shape{{Rows: 8, Length: 50}, {Rows: 256, Length: 131072}} {
		difference := func(s Shape) int64 { return tokens(s) - 7*bounds.Length/2 }
		_, asked, err := model{size: tokens, difference: difference}.trace(bounds)
		if err != nil || !slices.ContainsFunc(asked, func(s Shape) bool { return difference(s) == 0 }) {
			t.Errorf("within %v, it asked for %v: %v", bounds, asked, err)
		}
	}
}

func TestTensorsInUseAtOnceShareNoMemory(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	table, viewed := newTable(), map[int]int{}
	declare := func(count int64) int {
		return table.add(program.Value{Kind: program.KindTensor, Tensor: &program.Tensor{Layout: tensor.Contiguous(tensor.Int8, count)}})
	}
	method, total := table.method, int64(0)
	method.Inputs = []int{declare(5)}
	for range 300 {
		operand := max(0, len(method.Values)-1-random.IntN(10))
		count := 1 + random.Int64N(100)
		if random.IntN(3) == 0 {
			count = method.Values[operand].Tensor.Count()
			viewed[len(method.Values)] = operand
		}
		table.call(ops.Neg, operand, declare(count))
		total += count
	}
	method.Outputs = []int{7, 150}
	fixtures.Must(0, planMemory(method, viewed))
	if method.ArenaBytes > total/4 {
		t.Errorf("the arena has %d bytes, of %d in all", method.ArenaBytes, total)
	}

	// Each tensor's bytes are marked with its owner when it is written, and must be so when it is read.
	memory, owners := make([]int, method.ArenaBytes), map[int]int{}
	bytesOf := func(index int) []int {
		return memory[method.Values[index].Tensor.Address.Offset:][:method.Values[index].Tensor.Bytes()]
	}
	read := func(index int) {
		if slices.ContainsFunc(bytesOf(index), func(owner int) bool { return owner != owners[index] }) {
			t.Fatalf("value %d was overwritten", index)
		}
	}
	for _, instruction := range method.Instructions {
		operand, result := instruction.Args[0], instruction.Args[1]
		owners[result] = result
		if _, isView := viewed[result]; isView {
			owners[result] = owners[operand]
		}
		copy(bytesOf(result), slices.Repeat([]int{owners[result]}, 100))
		read(operand)
	}
	for _, index := range method.Outputs {
		read(index)
	}
}
