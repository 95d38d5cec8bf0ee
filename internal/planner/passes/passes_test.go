package passes

import (
	"flag"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/fixtures/methods"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/lower"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/tiling"
	"executorch_go/internal/system"
	"executorch_go/program"
	"executorch_go/tensor"
)

var update = flag.Bool("update", false, "rewrite the golden dumps")

// examples has a method for each pass, with what it should change and what it should leave.
var examples = map[string]func(b *methods.Builder){
	"relate_sizes": func(b *methods.Builder) {
		table, w := b.Weight("table", 50, 8), b.Weight("w", 8, 4)
		tokens, other := b.Input(b.Dynamic(2, 16)), b.Input(b.Dynamic(2, 16, 4))
		x := b.Call("aten::embedding.out", b.Dynamic(2, 16, 8), table, tokens)
		batch := b.Scalar("aten::sym_size.int", b.Int(0), tokens, b.Int(0))
		length := b.Scalar("aten::sym_size.int", b.Int(0), tokens, b.Int(1))
		rows := b.Scalar("executorch_prim::mul.Scalar", b.Int(0), batch, length)
		flat := b.Call("aten::view_copy.out", b.Dynamic(32, 8), x, b.List(program.KindIntList, rows, b.Int(8)))
		y := b.Call("aten::mm.out", b.Dynamic(32, 4), flat, w)
		y = b.Call("aten::view_copy.out", b.Dynamic(2, 16, 4), y, b.List(program.KindIntList, batch, length, b.Int(4)))
		turned := b.Call(ops.Permute, b.Dynamic(4, 2, 16), y, b.Ints(2, 0, 1))
		b.Outputs = []int{
			b.Call("aten::sum.IntList_out", b.Dynamic(4, 16), turned, b.Ints(1), b.Bool(false)),
			b.Call(ops.Mul, b.Dynamic(2, 16, 4), y, other),
		}
	},
	"share_sizes": func(b *methods.Builder) {
		x := b.Input(b.Dynamic(16, 4))
		y := b.Call("aten::sin.out", b.Dynamic(16, 4), x)
		rows := b.Scalar(ops.SizeAt, b.Int(0), y, b.Int(0))
		found := b.Call("aten::nonzero.out", b.Dynamic(64, 2), x)
		count := b.Scalar(ops.SizeAt, b.Int(0), found, b.Int(0))
		b.Outputs = []int{
			b.Call("aten::ones.out", b.Dynamic(16), b.List(program.KindIntList, rows)),
			b.Call("aten::ones.out", b.Dynamic(64), b.List(program.KindIntList, count)),
		}
	},
	"fill_by_shape": func(b *methods.Builder) {
		x := b.Input(b.Dynamic(16, 4))
		b.Outputs = []int{
			b.Call(ops.FullLike, b.Dynamic(16, 4), b.Call("aten::sin.out", b.Dynamic(16, 4), x), b.Int(1)),
			b.Call(ops.FullLike, b.Dynamic(64, 2), b.Call("aten::nonzero.out", b.Dynamic(64, 2), x), b.Int(1)),
		}
	},
	"split_dropout": func(b *methods.Builder) {
		x, quarter := b.Input(b.Tensor(4)), b.Add(program.Value{Kind: program.KindDouble, Literal: 0.25})
		for _, trains := range []bool{true, false} {
			output, mask := b.Tensor(4), b.Tensor(4)
			b.Declared(mask).DType = tensor.Bool
			b.Instruction(ops.Dropout, x, quarter, b.Bool(trains), output, mask, b.List(program.KindTensorList, output, mask))
			b.Outputs = append(b.Outputs, output, mask)
		}
	},
	"merge_conversions": func(b *methods.Builder) {
		to := func(dtype tensor.DType, x int) int {
			result := b.Tensor(4)
			b.Declared(result).DType = dtype
			return b.Call("aten::_to_copy.out", result, x)
		}
		narrow := to(tensor.BFloat16, b.Input(b.Tensor(4)))
		wide := to(tensor.Float32, narrow)
		b.Outputs = []int{to(tensor.BFloat16, wide), to(tensor.Float16, wide), wide}
	},
	"skip_empty_scatters": func(b *methods.Builder) {
		x := b.Input(b.Tensor(4))
		for _, start := range []int64{4, 3} {
			part := b.Call("aten::ones.out", b.Tensor(4-start), b.Ints(4-start))
			b.Outputs = append(b.Outputs, b.Call(ops.SliceScatter, b.Tensor(4), x, part, b.Int(0), b.Int(start), b.Int(4), b.Int(1)))
		}
	},
	"fuse_attention": func(b *methods.Builder) {
		x, mask := b.Input(b.Tensor(2, 6, 4)), b.Input(b.Tensor(6, 6))
		b.Outputs = []int{attend(b, x, mask, -1), attend(b, x, mask, -2)}
	},
	"skip_padding": func(b *methods.Builder) {
		x, mask, wanted := b.Input(b.Dynamic(2, 6, 4)), b.Input(b.Dynamic(2, 6, 6)), b.Input(b.Dynamic(2, 6, 1))
		b.Declared(wanted).DType = tensor.Bool
		x = b.Call(ops.Mul, b.Dynamic(2, 6, 4), x, b.Weight("scale", 4))
		scores := b.Call(ops.BMM, b.Dynamic(2, 6, 6), x, b.Call(ops.Permute, b.Dynamic(2, 4, 6), x, b.Ints(0, 2, 1)))
		scores = b.Call(ops.Add, b.Dynamic(2, 6, 6), scores, mask, b.Int(1))
		y := b.Call(ops.BMM, b.Dynamic(2, 6, 4), b.Call(ops.Softmax, b.Dynamic(2, 6, 6), scores, b.Int(-1), b.Bool(false)), x)
		zero := b.Call(ops.ScalarTensor, b.Tensor(), b.Int(0))
		b.Outputs = []int{b.Call(ops.Where, b.Dynamic(2, 6, 4), wanted, y, zero)}
	},
	"tile": func(b *methods.Builder) {
		head, x := b.Weight("head", 16, 4096), b.Input(b.Dynamic(1024, 16))
		logits := b.Call(ops.MM, b.Dynamic(1024, 4096), x, head)
		logarithms := b.Call(ops.LogSoftmax, b.Dynamic(1024, 4096), logits, b.Int(1), b.Bool(false))
		b.Outputs = []int{b.Call("aten::amax.out", b.Dynamic(1024), logarithms, b.Ints(1), b.Bool(false))}
	},
	"repeat_cheap_steps": func(b *methods.Builder) {
		x := b.Input(b.Tensor(1024, 256))
		y := b.Call("aten::sin.out", b.Tensor(1024, 256), x)
		gate := b.Call("aten::sigmoid.out", b.Tensor(1024, 256), y)
		loss := b.Call(ops.Sum, b.Tensor(), gate, b.Ints(0, 1), b.Bool(false))
		b.Outputs = []int{loss, b.Call(ops.Mul, b.Tensor(1024, 256), gate, y)}
	},
	"fuse_rows": func(b *methods.Builder) {
		down, x := b.Weight("down", 32, 4), b.Input(b.Tensor(8, 32))
		mean := b.Call("aten::mean.out", b.Tensor(8, 1), b.Call(ops.Mul, b.Tensor(8, 32), x, x), b.Ints(-1), b.Bool(true))
		normalized := b.Call(ops.Mul, b.Tensor(8, 32), x, b.Call("aten::rsqrt.out", b.Tensor(8, 1), mean))
		b.Outputs = []int{
			b.Call(ops.MM, b.Tensor(8, 4), normalized, down),
			b.Call(ops.Sum, b.Tensor(1, 32), normalized, b.Ints(0), b.Bool(true)),
		}
	},
	"chain_kernels": func(b *methods.Builder) {
		x, mask := b.Input(b.Tensor(2, 6, 4)), b.Input(b.Tensor(6, 6))
		attended := attend(b, x, mask, -1)
		aside := b.Call("aten::sin.out", b.Tensor(2, 6, 4), attended)
		turned := b.Call(ops.Permute, b.Tensor(6, 2, 4), attended, b.Ints(1, 0, 2))
		squares := b.Call(ops.Mul, b.Tensor(6, 2, 4), turned, turned)
		b.Outputs = []int{aside, b.Call(ops.Tanh, b.Tensor(6, 2, 4), squares)}
	},
	"merge_views": func(b *methods.Builder) {
		x := b.Input(b.Tensor(2, 3, 4))
		turned := b.Call(ops.Permute, b.Tensor(3, 4, 2), x, b.Ints(1, 2, 0))
		back := b.Call(ops.Permute, b.Tensor(2, 3, 4), turned, b.Ints(-1, 0, 1))
		flat := b.Call("aten::view_copy.out", b.Tensor(24), back, b.Ints(24))
		b.Outputs = []int{
			b.Call("aten::view_copy.out", b.Tensor(6, 4), flat, b.Ints(6, 4)),
			b.Call(ops.Permute, b.Tensor(4, 3, 2), turned, b.Ints(1, 0, 2)),
			b.Call("aten::view_copy.out", b.Tensor(24), turned, b.Ints(24)),
		}
	},
	"reuse_results": func(b *methods.Builder) {
		x := b.Input(b.Tensor(2, 2))
		turn := func() int { return b.Call("aten::t_copy.out", b.Tensor(2, 2), x) }
		b.Cond(x, func() { turn() }, func() {})
		var made []int
		for range 2 {
			written := b.Call("aten::zeros.out", b.Tensor(2), b.Ints(2))
			b.Increment(written)
			ones, random := b.Call("aten::ones.out", b.Tensor(2), b.Ints(2)), b.Call("aten::rand.out", b.Tensor(2), b.Ints(2))
			made = append(made, turn(), ones, random, written)
		}
		b.Outputs = []int{b.Call("aten::cat.out", b.Tensor(20), b.List(program.KindTensorList, made...))}
	},
	"read_packed": func(b *methods.Builder) {
		stored, levels, scales := b.Weight("packed", 6, 64), b.Weight("levels", 6, 2, 32), b.Weight("scales", 6, 2, 1)
		b.Declared(levels).DType = tensor.Int8
		tokens := b.Input(b.Dynamic(5))
		x := b.Call(ops.Embedding, b.Dynamic(5, 64), stored, tokens)
		y := b.Call(ops.MM, b.Dynamic(5, 6), x, b.Call(ops.Permute, b.Tensor(64, 6), stored, b.Ints(1, 0)))
		scaled := b.Call(ops.Mul, b.Tensor(6, 2, 32), b.Call("aten::_to_copy.out", b.Tensor(6, 2, 32), levels), scales)
		weight := b.Call("aten::view_copy.out", b.Tensor(6, 64), scaled, b.Ints(6, 64))
		b.Outputs = []int{
			b.Call(ops.MM, b.Dynamic(5, 64), y, weight),
			b.Call(ops.MM, b.Dynamic(5, 64), y, b.Call(ops.Mul, b.Tensor(6, 64), weight, stored)),
		}
	},
	"convert_at_use": func(b *methods.Builder) {
		table, short := b.Weight("table", 300, 4), b.Weight("short", 4)
		b.Declared(table).DType = tensor.BFloat16
		b.Declared(short).DType = tensor.BFloat16
		widened := func(weight int) int {
			return b.Call("aten::_to_copy.out", b.Tensor(b.Declared(weight).Sizes...), weight)
		}
		tokens := b.Input(b.Dynamic(6))
		wide, written := widened(table), widened(table)
		b.Increment(written)
		x := b.Call(ops.Mul, b.Dynamic(6, 4), b.Call(ops.Embedding, b.Dynamic(6, 4), wide, tokens), widened(short))
		y := b.Call("aten::mm.out", b.Dynamic(6, 300), x, b.Call(ops.Permute, b.Tensor(4, 300), wide, b.Ints(1, 0)))
		b.Outputs = []int{b.Call("aten::mm.out", b.Dynamic(6, 4), y, wide), written}
	},
	"widen_gradients": func(b *methods.Builder) {
		half := func(index int) int {
			b.Declared(index).DType = tensor.Float16
			return index
		}
		w, x := half(b.Weight("w", 4, 4)), half(b.Input(b.Tensor(2, 4)))
		y := b.Call(ops.Tanh, half(b.Tensor(2, 4)), b.Call(ops.MM, half(b.Tensor(2, 4)), x, w))
		loss := b.Call(ops.Sum, half(b.Tensor()), y, b.Ints(0, 1), b.Bool(false))
		gradient := b.Call(ops.Mul, half(b.Tensor(2, 4)), b.Call(ops.FullLike, half(b.Tensor()), loss, b.Int(1)), y)
		gradient = b.Call(ops.MM, half(b.Tensor(2, 4)), gradient, b.Call(ops.Permute, half(b.Tensor(4, 4)), w, b.Ints(1, 0)))
		b.Outputs = []int{loss, b.Call("aten::_to_copy.out", b.Tensor(2, 4), gradient), gradient}
	},
	"choose_products": func(b *methods.Builder) {
		large, small, double := b.Weight("large", 1024, 1024), b.Weight("small", 1024, 8), b.Weight("double", 1024, 512)
		few, some := b.Input(b.Tensor(4, 1024)), b.Input(b.Dynamic(2, 100, 1024))
		b.Declared(double).DType = tensor.Float64
		narrow := b.Weight("narrow", 1024, 512)
		b.Declared(narrow).DType = tensor.BFloat16
		b.Outputs = []int{
			b.Call("aten::mm.out", b.Tensor(4, 1024), few, large),
			b.Call("aten::linear.out", b.Dynamic(2, 100, 1024), some, large, b.Add(program.Value{Kind: program.KindNull})),
			b.Call("aten::mm.out", b.Tensor(4, 8), few, small),
			b.Call("aten::mm.out", b.Tensor(4, 512), few, double),
			b.Call("aten::mm.out", b.Tensor(100, 512), b.Input(b.Tensor(100, 1024)), b.Call("aten::_to_copy.out", b.Tensor(1024, 512), narrow)),
		}
	},
	"drop_dead_nodes": func(b *methods.Builder) {
		cache := b.Buffer("cache", 2)
		x := b.Input(b.Tensor(2))
		b.Increment(b.Call("aten::sin.out", b.Tensor(2), x))
		b.Increment(cache)
		b.Instruction("aten::_assert_async.msg", x, b.Add(program.Value{Kind: program.KindNull}))
		used, unused := b.Tensor(2), b.Tensor(2)
		b.Assign(used, x)
		b.Assign(unused, x)
		b.Repeat(3, func(int) {
			b.Assign(used, b.Call("aten::cos.out", b.Tensor(2), used))
			b.Assign(unused, b.Call("aten::tan.out", b.Tensor(2), unused))
		})
		b.Outputs = []int{used}
	},
	"move_to_setup": func(b *methods.Builder) {
		w, frequencies, trained := b.Weight("w", 4, 6), b.Weight("frequencies", 4), b.Weight("trained", 4)
		flag := b.Input(b.Tensor())
		turned := b.Call(ops.Permute, b.Tensor(6, 4), w, b.Ints(1, 0))
		chosen := b.Tensor(4)
		b.Cond(flag, func() { b.Move(chosen, b.Call("aten::sin.out", b.Tensor(4), frequencies)) }, func() { b.Move(chosen, trained) })
		b.Outputs = []int{
			chosen,
			b.Call("aten::cos.out", b.Tensor(4), frequencies),
			b.Call("aten::cos.out", b.Tensor(4), trained),
			b.Call("aten::rand.out", b.Tensor(3), b.Ints(3)),
			b.Call("aten::neg.out", b.Tensor(4, 6), w),
			b.Call("aten::view_copy.out", b.Tensor(24), turned, b.Ints(24)),
			b.Call("aten::ones.out", b.Tensor(4096, 4096), b.Ints(4096, 4096)),
		}
	},
	"hand_over_outputs": func(b *methods.Builder) {
		x := b.Input(b.Tensor(2, 3))
		y, z := b.Call("aten::sin.out", b.Tensor(2, 3), x), b.Call("aten::cos.out", b.Tensor(2, 3), x)
		b.Outputs = []int{
			b.Call(ops.Permute, b.Tensor(3, 2), y, b.Ints(1, 0)),
			y,
			b.Call(ops.Select, b.Tensor(3), z, b.Int(0), b.Int(0)),
			x,
			b.Call("aten::ones.out", b.Tensor(2), b.Ints(2)),
		}
	},
	"tile_tables": func(b *methods.Builder) {
		const words, width = 1 << 14, 64
		table, square := b.Weight("table", words, width), b.Weight("square", 1024, 1024)
		tokens := b.Input(b.Tensor(2, 40))
		b.Declared(tokens).DType = tensor.Int64
		x := b.Call("aten::view_copy.out", b.Tensor(80, width), b.Call(ops.Embedding, b.Tensor(2, 40, width), table, tokens), b.Ints(80, width))
		logits := b.Call(ops.AddMM, b.Tensor(80, words), b.Weight("bias", words), x, b.Call(ops.Permute, b.Tensor(width, words), table, b.Ints(1, 0)), b.Int(1), b.Int(1))
		b.Outputs = []int{
			b.Call(ops.MM, b.Tensor(80, width), logits, table),
			b.Call(ops.MM, b.Tensor(4, 1024), b.Input(b.Tensor(4, 1024)), square),
		}
	},
	"read_experts": func(b *methods.Builder) {
		x, choices := b.Input(b.Tensor(3, 64)), b.Input(b.Tensor(3, 1))
		b.Declared(choices).DType = tensor.Int64
		parts := b.List(program.KindTensorList, b.Weight("packed", 6, 64), b.Weight("plain", 6, 64))
		stack := b.Call("aten::view_copy.out", b.Tensor(2, 6, 64), b.Call(ops.Cat, b.Tensor(12, 64), parts, b.Int(0)), b.Ints(2, 6, 64))
		b.Outputs = []int{b.Call(ops.ExpertProduct, b.Tensor(3, 6), x, choices, stack, b.Bool(true), b.Bool(true))}
	},
}

// attend is self-attention, if its softmax is over the last dimension.
func attend(b *methods.Builder, x, mask int, dim int64) int {
	scores := b.Call(ops.BMM, b.Tensor(2, 6, 6), x, b.Call(ops.Permute, b.Tensor(2, 4, 6), x, b.Ints(0, 2, 1)))
	scores = b.Call(ops.DivScalar, b.Tensor(2, 6, 6), scores, b.Int(2))
	scores = b.Call(ops.Add, b.Tensor(2, 6, 6), scores, mask, b.Int(1))
	return b.Call(ops.BMM, b.Tensor(2, 6, 4), b.Call(ops.Softmax, b.Tensor(2, 6, 6), scores, b.Int(dim), b.Bool(false)), x)
}

func run(t *testing.T, pass Pass, graph *ir.Graph) {
	t.Helper()
	pass.Run(graph)
	if err := graph.Validate(); err != nil {
		t.Fatalf("after %s: %v", pass.Name, err)
	}
}

// runner takes a tensor of 1 MiB to be large.
var runner = Runner{
	ChecksPresumptions: true,
	RunsInner:          true,
	HasKernels:         true,
	Processor:          system.Processor{ISA: system.AVX2, RunsKernels: true},
	DrawsMasks:         true,
	Tiles:              tiling.Options{Elements: 1 << 18, ReadsOnHost: true},
	LargeBytes:         1 << 20,
	PanelElements:      1 << 18,
	TableBytes:         1 << 20,
	Packed: func(constant *ir.Value) *packed.Matrix {
		if constant.Kept.Name != "packed" {
			return nil
		}
		return &packed.Matrix{Encoding: packed.Encoding{Bits: 4, DType: tensor.Float32, Rows: 6, Columns: 64, Group: 32}}
	},
}

// Each pass gets its example as the passes before it leave that. A pass that runs again is shown once.
func TestGoldenDumps(t *testing.T) {
	all := For(runner)
	for position, pass := range all {
		if pass.Name == "tidy" || slices.ContainsFunc(all[:position], func(p Pass) bool { return p.Name == pass.Name }) {
			continue
		}
		t.Run(pass.Name, func(t *testing.T) {
			var b methods.Builder
			examples[pass.Name](&b)
			graph := fixtures.Must(lower.Method(&b.Method, lower.Options{Varying: map[string]bool{"trained": true}}))
			if pass.Name == "repeat_cheap_steps" || pass.Name == "widen_gradients" {
				for position := range graph.Outputs {
					graph.Outputs[position].IsGradient = position > 0
				}
			}
			for _, earlier := range all[:position] {
				run(t, earlier, graph)
			}
			dump := "# before\n" + graph.Print()
			run(t, pass, graph)
			dump += "\n# after\n" + graph.Print()

			path := filepath.Join("testdata", pass.Name+".txt")
			if *update {
				fixtures.Must(0, os.WriteFile(path, []byte(dump), 0o666))
			}
			if dump != string(fixtures.Must(os.ReadFile(path))) {
				t.Errorf("%s differs; if that is intended, run with -update. Got:\n%s", path, dump)
			}
		})
	}
}
