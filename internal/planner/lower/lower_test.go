package lower

import (
	"strings"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/fixtures/methods"
	"executorch_go/internal/planner/ops"
	"executorch_go/program"
	"executorch_go/tensor"
)

// expectBody compares the body of a method's graph, in which weights and inputs are numbered first.
func expectBody(t *testing.T, b *methods.Builder, want string) {
	t.Helper()
	graph := fixtures.Must(Method(&b.Method, Options{}))
	if err := graph.Validate(); err != nil {
		t.Fatal(err)
	}
	_, body, _ := strings.Cut(graph.Print(), "body\n")
	body = strings.NewReplacer(": float32[2]", "", ": float32[2, 2]", "", "aten::", "").Replace(body)
	if strings.Join(strings.Fields(body), " ") != strings.Join(strings.Fields(want), " ") {
		t.Errorf("got\n%swant%s", body, want)
	}
}

func expectRefusal(t *testing.T, b *methods.Builder, part string) {
	t.Helper()
	if _, err := Method(&b.Method, Options{}); err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v, want %q", err, part)
	}
}

func TestCopiesBecomeViewsAndOutputsCopies(t *testing.T) {
	var b methods.Builder
	w := b.Weight("w", 2, 2)
	turned := b.Call("aten::t_copy.out", b.Tensor(2, 2), b.Call("aten::clone.out", b.Tensor(2, 2), w))
	b.Outputs = []int{turned, turned}
	expectBody(t, &b, `
		%1 = view t_copy.out(%0)
		%2 = copy(%1)
		%3 = copy(%1)
		return(%2, %3)`)
}

func TestAViewOfWhatIsWrittenLaterIsASnapshot(t *testing.T) {
	var b methods.Builder
	cache := b.Buffer("cache", 2, 2)
	b.Input(b.Tensor(2))
	before := b.Call("aten::t_copy.out", b.Tensor(2, 2), cache)
	b.Increment(cache)
	b.Outputs = []int{b.Call("aten::sub.out", b.Tensor(2, 2), b.Call("aten::t_copy.out", b.Tensor(2, 2), cache), before)}
	expectBody(t, &b, `
		%2 = view t_copy.out(%1)
		%3 = copy(%2)
		add_.Scalar(%1 -> %4, 1, 1)
		%5 = view t_copy.out(%4)
		%6 = sub.out(%5, %3)
		%7 = copy(%6)
		return(%7, %4)`)
}

func TestAWriteNeverReachesAWeightOrAPlannedInput(t *testing.T) {
	var b methods.Builder
	w, x := b.Weight("w", 2), b.Input(b.Tensor(2))
	b.Increment(b.Call("aten::clone.out", b.Tensor(2), w))
	b.Increment(x)
	expectBody(t, &b, `
		%2 = copy(%1)
		add_.Scalar(%2 -> %3, 1, 1)
		%4 = copy(%0)
		add_.Scalar(%4 -> %5, 1, 1)
		return()`)
}

func TestAnUnplannedInputIsWrittenDirectly(t *testing.T) {
	var b methods.Builder
	x := b.Input(b.Tensor(2))
	b.Declared(x).Address = program.Address{}
	b.Increment(x)
	expectBody(t, &b, `
		add_.Scalar(%0 -> %1, 1, 1)
		return(%1)`)
}

func TestAStaticViewThatPrecedesAWriteKeepsTheOldValue(t *testing.T) {
	var b methods.Builder
	y := b.Call("aten::sin.out", b.Tensor(2), b.Input(b.Tensor(2)))
	view := b.StaticView(y, 1, 2)
	b.Increment(y)
	b.Call("aten::cos.out", b.Tensor(1, 2), view)
	expectBody(t, &b, `
		%1 = sin.out(%0)
		%2: float32[1, 2] = reshape(%1, [1, 2])
		%3: float32[1, 2] = copy(%2)
		add_.Scalar(%1 -> %4, 1, 1)
		%5: float32[1, 2] = cos.out(%3)
		return()`)
}

func TestBuffersThatSwapAreCopiedAndCommittedLast(t *testing.T) {
	var b methods.Builder
	first, second := b.Buffer("first", 2), b.Buffer("second", 2)
	b.Assign(first, second)
	b.Assign(second, first)
	expectBody(t, &b, `
		%2 = copy(%1)
		%3 = reshape(%0, [2])
		%4 = copy(%3)
		commit(%0 -> %5, %1 -> %6, %2, %4)
		return()`)
}

func TestAKernelsResultIsCommittedWithoutACopy(t *testing.T) {
	var b methods.Builder
	total := b.Buffer("total", 2)
	b.Assign(total, b.Call("aten::sin.out", b.Tensor(2), b.Input(b.Tensor(2))))
	b.Outputs = []int{total}
	expectBody(t, &b, `
		%2 = sin.out(%0)
		commit(%1 -> %3, %2)
		return(%3)`)
}

func TestKernelsGetTheOperandsThatTheyNeed(t *testing.T) {
	var b methods.Builder
	x, whole := b.Input(b.Tensor(2)), b.Input(b.Tensor(2))
	b.Declared(whole).DType = tensor.Int64
	b.Call("aten::as_strided_copy.out", b.Tensor(2), x, b.Ints(2), b.Ints(1))
	b.Call("aten::slice_scatter.out", b.Tensor(2), x, x)
	b.Call("aten::sqrt.out", b.Tensor(2), whole)
	b.Call("mine::op.out", b.Tensor(2), x, b.List(program.KindTensorList, x))
	expectBody(t, &b, `
		%2 = copy(%0)
		%3 = view as_strided_copy.out(%2, [2], [1])
		%4 = dense(%0)
		%5 = slice_scatter.out(%4, %0)
		%6 = convert(%1)
		%7 = sqrt.out(%6)
		%8 = dense(%0)
		%9 = dense(%0)
		%10 = list(%9)
		%11 = mine::op.out(%8, %10)
		return()`)
}

func TestWritesComeFromTheTableOrElseTheSchema(t *testing.T) {
	var b methods.Builder
	mean, variance, cache := b.Buffer("mean", 2), b.Buffer("variance", 2), b.Buffer("cache", 2)
	x := b.Input(b.Tensor(2, 2))
	b.Call("aten::native_batch_norm.out", b.Tensor(2, 2), x, x, x, mean, variance)
	b.Call("mine::push.out", b.Tensor(2, 2), x, cache)
	schemas := map[string][]int{"aten::native_batch_norm.out": {}, "mine::push.out": {1}}
	for _, state := range fixtures.Must(State(&b.Method, schemas)) {
		if !state.Kept.Written {
			t.Errorf("%s is not written", state.Kept.Name)
		}
	}
}

func TestBranchesAndLoopsBecomeRegions(t *testing.T) {
	var b methods.Builder
	x, flag := b.Input(b.Tensor(2)), b.Input(b.Tensor())
	result := b.Tensor(2)
	b.Cond(flag, func() { b.Move(result, x) }, func() { b.Move(result, b.Call("aten::sin.out", b.Tensor(2), x)) })
	b.Repeat(3, func(int) { b.Assign(result, b.Call("aten::cos.out", b.Tensor(2), result)) })
	b.Outputs = []int{result}
	expectBody(t, &b, `
		%2 = if(%1)
			yield(%0)
		else
			%3 = sin.out(%0)
			yield(%3)
		%4, %5 = loop(%6 = %2, %7 = 0)
			%8 = cos.out(%6)
			%9 = executorch_prim::add.Scalar(%7, 1)
			%10 = executorch_prim::eq.Scalar(%9, 3)
			yield(%8, %9, %10)
		%11 = copy(%4)
		return(%11)`)
}

func TestALoopIsBoundedByWhatItWalks(t *testing.T) {
	var b methods.Builder
	rows := b.Input(b.Tensor(5, 2))
	b.Repeat(5, func(counter int) { b.Call(ops.Select, b.Tensor(2), rows, b.Int(0), counter) })
	for node := range fixtures.Must(Method(&b.Method, Options{})).Body.Nodes() {
		if len(node.Regions) > 0 && node.Limit != 5 {
			t.Errorf("the limit is %d", node.Limit)
		}
	}
}

func TestRefusals(t *testing.T) {
	for part, build := range map[string]func(b *methods.Builder, x int){
		"it has no base": func(b *methods.Builder, _ int) { b.Outputs = []int{b.Tensor(2)} },
		"it is read before it is computed": func(b *methods.Builder, _ int) {
			y := b.Tensor(2)
			b.Call("aten::sin.out", y, y)
		},
		"or is overwritten": func(b *methods.Builder, x int) {
			y := b.Call("aten::sin.out", b.Tensor(2), x)
			b.Outputs = []int{b.StaticView(y, 1, 2)}
			b.Call("aten::ones.out", b.StaticView(y, 3), b.Ints(3))
		},
		"belongs to another branch": func(b *methods.Builder, x int) {
			var y int
			b.Cond(x, func() { y = b.Call("aten::sin.out", b.Tensor(2), x) }, func() {})
			b.Outputs = []int{b.StaticView(y, 1, 2)}
		},
		"its result is an input": func(b *methods.Builder, x int) { b.Call("aten::ones.out", x, b.Ints(2)) },
		"far past the shapes":    func(b *methods.Builder, _ int) { b.Call("aten::ones.out", b.Tensor(2), b.Ints(1<<40)) },
		"do not form nested": func(b *methods.Builder, x int) {
			b.Jump(x, 3)
			b.Jump(x, 4)
			b.Increment(x)
			b.Increment(x)
		},
		"nest past the limit": func(b *methods.Builder, x int) {
			for range MaxNesting + 1 {
				b.Jump(x, MaxNesting+2)
			}
			b.Increment(x)
		},
	} {
		var b methods.Builder
		build(&b, b.Input(b.Tensor(2)))
		expectRefusal(t, &b, part)
	}

	var b methods.Builder
	b.Outputs = []int{b.Tensor(2)}
	expectRefusal(t, &b, "no name, no contents and no writer")
}
