package plan

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"executorch_go/fault"
	"executorch_go/internal/fixtures"
	"executorch_go/loader"
	"executorch_go/program"
	"executorch_go/tensor"
)

func forward(t *testing.T, name string) *program.Method {
	t.Helper()
	p := fixtures.Must(program.Open(loader.FromBytes(name, fixtures.Read(t, "programs/"+name+"/model.pte"))))
	return fixtures.Must(p.Method("forward"))
}

func count(steps []Step, operator string) (total int) {
	for _, step := range steps {
		if step.Operator == operator {
			total++
		}
	}
	return total
}

func TestFrozenWeightsAreOnlyViewed(t *testing.T) {
	p := fixtures.Must(Lower(forward(t, "phi3_lora_split"), Options{}))
	products := 0
	for _, step := range slices.Concat(p.Setup, p.Steps) {
		for _, slot := range step.Args {
			if name := p.Slots[slot].Weight; !strings.HasSuffix(name, "proj.weight") && !strings.Contains(name, "base_layer") {
				continue
			}
			if step.Operator == "aten::mm.out" {
				products++
			} else if step.Kind != Alias {
				t.Errorf("%+v reads %s", step, p.Slots[slot].Weight)
			}
		}
	}
	// Eight weights are used forwards and backwards, but nothing needs the gradient before the first.
	if products != 15 {
		t.Errorf("%d products read a frozen weight", products)
	}
}

func TestMasksAndRotaryTablesAreComputedOnce(t *testing.T) {
	p := fixtures.Must(Lower(forward(t, "phi3_lora_split"), Options{}))
	for _, operator := range []string{"aten::cos.out", "aten::arange.start_out", "aten::le.Tensor_out", "aten::full.out"} {
		if count(p.Setup, operator) == 0 || count(p.Steps, operator) != 0 {
			t.Errorf("%s is not folded", operator)
		}
	}
	live := map[string]bool{"model.base_model.model.model.rotary_emb.inv_freq": true}
	if p := fixtures.Must(Lower(forward(t, "phi3_lora_split"), Options{Live: live})); count(p.Setup, "aten::cos.out") != 0 {
		t.Error("what depends on a live weight is folded")
	}
}

func TestUserOutputsNeedNoBackwardPass(t *testing.T) {
	p := fixtures.Must(Lower(forward(t, "phi3_lora"), Options{UserOutputsOnly: true}))
	// Each layer has four frozen products and four of LoRA, and then comes the head.
	if products := count(p.Steps, "aten::mm.out"); len(p.Outputs) != 1 || products != 17 {
		t.Errorf("%d outputs, %d products", len(p.Outputs), products)
	}
}

// builder makes methods by hand, for what no small export shows.
type builder struct{ program.Method }

func (b *builder) add(value program.Value) int {
	b.Values = append(b.Values, value)
	return len(b.Values) - 1
}

func (b *builder) tensor(sizes ...int64) int {
	address := program.Address{Arena: 1, Offset: int64(len(b.Values)) << 32}
	return b.add(program.Value{Kind: program.KindTensor, Tensor: &program.Tensor{Layout: tensor.Contiguous(tensor.Float32, sizes...), Address: address}})
}

func (b *builder) weight(sizes ...int64) int {
	index := b.tensor(sizes...)
	*b.Values[index].Tensor = program.Tensor{Layout: b.Values[index].Tensor.Layout, Name: "w", External: true}
	return index
}

func (b *builder) ints(numbers ...int64) int {
	list := program.Value{Kind: program.KindIntList, Items: []int{}}
	for _, number := range numbers {
		list.Items = append(list.Items, b.add(program.Value{Kind: program.KindInt, Literal: number}))
	}
	return b.add(list)
}

func (b *builder) call(operator string, out int, args ...int) int {
	b.Instructions = append(b.Instructions, program.Instruction{Call: program.CallKernel, Operator: operator, Args: append(args, out, out)})
	return out
}

func TestWhatIsNeverFolded(t *testing.T) {
	var b builder
	w := b.weight(4, 6)
	turned := b.call(opPermute, b.tensor(6, 4), w, b.ints(1, 0))
	b.Outputs = []int{
		b.call("aten::rand.out", b.tensor(3), b.ints(3)),
		b.call("aten::neg.out", b.tensor(4, 6), w),
		b.call(opViewCopy, b.tensor(24), turned, b.ints(24)),
		b.call("aten::ones.out", b.tensor(4096, 4096), b.ints(4096, 4096)),
	}
	if p := fixtures.Must(Lower(&b.Method, Options{})); len(p.Setup) != 1 || p.Setup[0].Operator != opPermute {
		t.Errorf("folded %+v", p.Setup)
	}
}

func TestViewsMergeAndDeadStepsGo(t *testing.T) {
	var b builder
	x := b.tensor(2, 3, 4)
	b.call("aten::sin.out", b.tensor(2, 3, 4), x)
	turned := b.call(opPermute, b.tensor(3, 4, 2), x, b.ints(1, 2, 0))
	back := b.call(opPermute, b.tensor(2, 3, 4), turned, b.ints(-1, 0, 1))
	flat := b.call(opViewCopy, b.tensor(6, 4), b.call(opViewCopy, b.tensor(24), back, b.ints(24)), b.ints(6, 4))
	b.Inputs, b.Outputs = []int{x}, []int{b.call("aten::cos.out", b.tensor(6, 4), flat)}
	var kinds []Kind
	for _, step := range fixtures.Must(Lower(&b.Method, Options{})).Steps {
		kinds = append(kinds, step.Kind)
	}
	if !slices.Equal(kinds, []Kind{Reshape, Operator, Dense}) {
		t.Errorf("steps %v", kinds)
	}
}

func TestPermutingRankZeroChangesNothing(t *testing.T) {
	var b builder
	x := b.tensor()
	b.Inputs, b.Outputs = []int{x}, []int{b.call(opPermute, b.tensor(), x, b.ints())}
	if p := fixtures.Must(Lower(&b.Method, Options{})); len(p.Steps) != 1 || p.Steps[0].Kind != Copy {
		t.Errorf("steps %+v", p.Steps)
	}
}

func TestAPlanThatReadsOnTheHostIsNotStatic(t *testing.T) {
	for operator, static := range map[string]bool{
		"aten::sin.out": true, "aten::nonzero.out": false, "aten::masked_fill.Tensor_out": false, "mine::op.out": false,
		"aten::max_pool2d_with_indices_backward.grad_input": false, "quantized_decomposed::quantize_per_tensor.Tensor_out": false,
	} {
		var b builder
		b.Inputs = []int{b.tensor(2)}
		b.Outputs = []int{b.call(operator, b.tensor(2), b.Inputs[0])}
		if got := fixtures.Must(Lower(&b.Method, Options{})).Static; got != static {
			t.Errorf("%s: static is %v", operator, got)
		}
	}
	for dtype, static := range map[tensor.DType]bool{tensor.Int64: true, tensor.Bool: false} {
		var b builder
		x, index := b.tensor(2), b.tensor(2)
		b.Values[index].Tensor.DType = dtype
		indices := b.add(program.Value{Kind: program.KindOptionalTensorList, Items: []int{index}})
		b.Inputs, b.Outputs = []int{x, index}, []int{b.call("aten::index.Tensor_out", b.tensor(2), x, indices)}
		if got := fixtures.Must(Lower(&b.Method, Options{})).Static; got != static {
			t.Errorf("an index of %v: static is %v", dtype, got)
		}
	}
	if !fixtures.Must(Lower(forward(t, "phi3_lora_split"), Options{})).Static {
		t.Error("the phi-3 graph is not static")
	}
}

func TestRefusals(t *testing.T) {
	var runaway builder
	runaway.Outputs = []int{runaway.call("aten::ones.out", runaway.tensor(2), runaway.ints(1<<40))}
	for part, method := range map[string]*program.Method{
		"nothing wrote": forward(t, "view_of_map_operand"), "XnnpackBackend": forward(t, "delegated_xnnpack"), "far past": &runaway.Method,
	} {
		if _, err := Lower(method, Options{}); err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want %q", err, part)
		}
	}
}

func TestEveryTemporaryIsFreedAfterItsLastUse(t *testing.T) {
	fixtures.Each(t, "programs/*/model.pte", func(name string, data []byte) {
		p, err := Lower(fixtures.Must(program.Open(loader.FromBytes(name, data))).Methods[0], Options{})
		if refused := name == "view_of_map_operand" || name == "delegated_xnnpack"; refused != (err != nil) {
			t.Fatalf("%s: got %v, but refused should be %v", name, err, refused)
		}
		if err != nil {
			return
		}
		held, freed := map[int]bool{}, map[int]bool{}
		for position, step := range p.Steps {
			for _, slot := range slices.Concat(step.Args, step.Results) {
				if freed[slot] {
					t.Errorf("%s: step %d uses slot %d, which is freed", name, position, slot)
				}
			}
			for _, slot := range step.Results {
				held[slot] = p.Slots[slot].Kind == Temporary
			}
			for _, slot := range step.Free {
				held[slot], freed[slot] = false, true
			}
		}
		for slot, kept := range held {
			if kept != slices.ContainsFunc(p.Outputs, func(output Output) bool { return output.Slot == slot }) {
				t.Errorf("%s: slot %d is kept: %v", name, slot, kept)
			}
		}
	})
}

func FuzzLower(f *testing.F) {
	fixtures.Seed(f, "programs/*/model.pte")
	fixtures.SeedTransformer(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		opened, err := program.Open(loader.FromBytes("fuzz", data))
		if err != nil {
			return
		}
		for _, method := range opened.Methods {
			for _, userOutputsOnly := range []bool{false, true} {
				p, err := Lower(method, Options{UserOutputsOnly: userOutputsOnly})
				if errors.Is(err, fault.InvalidProgram) || errors.Is(err, fault.NotSupported) {
					continue
				}
				for _, step := range slices.Concat(p.Setup, p.Steps) {
					if slices.Max(slices.Concat([]int{-1}, step.Args, step.Results, step.Free)) >= len(p.Slots) || step.Target > len(p.Steps) {
						t.Fatalf("%+v points outside the plan", step)
					}
				}
			}
		}
	})
}
