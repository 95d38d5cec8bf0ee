package plan

import (
	"slices"
	"strings"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/fixtures/methods"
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

func TestWhatIsNeverFolded(t *testing.T) {
	var b methods.Builder
	w := b.Weight("w", 4, 6)
	turned := b.Call("aten::permute_copy.out", b.Tensor(6, 4), w, b.Ints(1, 0))
	b.Outputs = []int{
		b.Call("aten::rand.out", b.Tensor(3), b.Ints(3)),
		b.Call("aten::neg.out", b.Tensor(4, 6), w),
		b.Call("aten::view_copy.out", b.Tensor(24), turned, b.Ints(24)),
		b.Call("aten::ones.out", b.Tensor(4096, 4096), b.Ints(4096, 4096)),
	}
	if p := fixtures.Must(Lower(&b.Method, Options{})); len(p.Setup) != 1 || p.Setup[0].Operator != "aten::permute_copy.out" {
		t.Errorf("folded %+v", p.Setup)
	}
}

func TestViewsMergeAndDeadStepsGo(t *testing.T) {
	var b methods.Builder
	x := b.Tensor(2, 3, 4)
	b.Call("aten::sin.out", b.Tensor(2, 3, 4), x)
	turned := b.Call("aten::permute_copy.out", b.Tensor(3, 4, 2), x, b.Ints(1, 2, 0))
	back := b.Call("aten::permute_copy.out", b.Tensor(2, 3, 4), turned, b.Ints(-1, 0, 1))
	flat := b.Call("aten::view_copy.out", b.Tensor(6, 4), b.Call("aten::view_copy.out", b.Tensor(24), back, b.Ints(24)), b.Ints(6, 4))
	b.Inputs, b.Outputs = []int{x}, []int{b.Call("aten::cos.out", b.Tensor(6, 4), flat)}
	var kinds []Kind
	for _, step := range fixtures.Must(Lower(&b.Method, Options{})).Steps {
		kinds = append(kinds, step.Kind)
	}
	if !slices.Equal(kinds, []Kind{Reshape, Operator, Dense}) {
		t.Errorf("steps %v", kinds)
	}
}

func TestPermutingRankZeroChangesNothing(t *testing.T) {
	var b methods.Builder
	x := b.Tensor()
	b.Inputs, b.Outputs = []int{x}, []int{b.Call("aten::permute_copy.out", b.Tensor(), x, b.Ints())}
	if p := fixtures.Must(Lower(&b.Method, Options{})); len(p.Steps) != 1 || p.Steps[0].Kind != Copy {
		t.Errorf("steps %+v", p.Steps)
	}
}

func TestAPlanThatReadsOnTheHostIsNotStatic(t *testing.T) {
	for operator, static := range map[string]bool{
		"aten::sin.out": true, "aten::nonzero.out": false, "aten::masked_fill.Tensor_out": false, "mine::op.out": false,
		"aten::max_pool2d_with_indices_backward.grad_input": false, "quantized_decomposed::quantize_per_tensor.Tensor_out": false,
	} {
		var b methods.Builder
		b.Inputs = []int{b.Tensor(2)}
		b.Outputs = []int{b.Call(operator, b.Tensor(2), b.Inputs[0])}
		if got := fixtures.Must(Lower(&b.Method, Options{})).Static; got != static {
			t.Errorf("%s: static is %v", operator, got)
		}
	}
	for dtype, static := range map[tensor.DType]bool{tensor.Int64: true, tensor.Bool: false} {
		var b methods.Builder
		x, index := b.Tensor(2), b.Tensor(2)
		b.Values[index].Tensor.DType = dtype
		indices := b.Add(program.Value{Kind: program.KindOptionalTensorList, Items: []int{index}})
		b.Inputs, b.Outputs = []int{x, index}, []int{b.Call("aten::index.Tensor_out", b.Tensor(2), x, indices)}
		if got := fixtures.Must(Lower(&b.Method, Options{})).Static; got != static {
			t.Errorf("an index of %v: static is %v", dtype, got)
		}
	}
	if !fixtures.Must(Lower(forward(t, "phi3_lora_split"), Options{})).Static {
		t.Error("the phi-3 graph is not static")
	}
}

func TestAResultsSlotLeadsBackToTheFile(t *testing.T) {
	method := forward(t, "train_dynamic_batch")
	p := fixtures.Must(Lower(method, Options{}))
	for _, step := range p.Steps {
		if step.Kind != Operator && step.Kind != Scalar {
			continue
		}
		args := method.Instructions[step.Instruction].Args
		if got := p.Slots[step.Results[0]].Value; got != args[len(args)-1] {
			t.Errorf("instruction %d sets value %d, not %d", step.Instruction, args[len(args)-1], got)
		}
	}
}

func TestRefusals(t *testing.T) {
	var runaway methods.Builder
	runaway.Outputs = []int{runaway.Call("aten::ones.out", runaway.Tensor(2), runaway.Ints(1<<40))}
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
