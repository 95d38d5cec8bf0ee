package passes

import (
	"math"

	"executorch_go/internal/kernels/product"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

// largeFactor is the size in elements from which a product's weight no longer sits in a fast cache.
const largeFactor = 1 << 17

// chooseProducts writes into each product with a weight who computes it. One that is ATen's still becomes a kernel if
// its result is large, to have that in the runner's arena. A node keeps its operator, which runs where Go does not.
func chooseProducts(graph *ir.Graph, runner Runner) {
	for node := range graph.Walk() {
		if kernel, isPacked := node.Settings.(*product.Kernel); isPacked {
			factors := product.Factors{DType: node.Results[0].Tensor.DType, Depth: kernel.Packed.Rows, Width: kernel.Packed.Columns, IsPacked: true}
			if kernel.Packed.Transposed {
				factors.Depth, factors.Width = factors.Width, factors.Depth
			}
			runner.choose(kernel, factors, true)
			continue
		}
		if !isMatrixProduct(node) || !hasUsualFactors(node) {
			continue
		}
		kernel, left := kernelFor(node, runner), ops.Lookup(node.Operator).Product.Left
		beatsATen := kernel.Choice.Few != product.ATen || kernel.Choice.For(mostRows(node.Arg(left))) != product.ATen
		if beatsATen && IsLargeProduct(node) || node.Results[0].Tensor.Bytes() >= runner.LargeBytes {
			node.Kind = ir.Kernel
			node.Kernel = product.Name
			node.Settings = kernel
			if stored := storedWeight(node); stored != nil {
				node.SetArg(left+1, stored)
			}
		}
	}
}

func kernelFor(node *ir.Node, runner Runner) *product.Kernel {
	hasBias, isPlain := biasOf(node)
	if !isPlain {
		return &product.Kernel{Choice: product.OnlyATen}
	}
	right := rightFactor(node).Tensor
	factors := product.Factors{DType: right.DType, Depth: right.Sizes[0], Width: right.Sizes[1], IsWidened: storedWeight(node) != nil}
	if ops.Lookup(node.Operator).Product.Transposed {
		factors.Depth, factors.Width = factors.Width, factors.Depth
	}
	kernel := &product.Kernel{HasBias: hasBias}
	isFrozen := match.Rearranged(func(value *ir.Value) bool { return value.Origin == ir.Constant })
	runner.choose(kernel, factors, isFrozen(rightFactor(node)))
	return kernel
}

func (r Runner) choose(kernel *product.Kernel, factors product.Factors, isFrozen bool) {
	kernel.Choice = product.Choose(r.Processor, factors)
	if r.Int8 && isFrozen {
		kernel.Choice, kernel.SlabDepth = product.InInt8(r.Processor, factors, kernel.Choice)
		kernel.Depth = factors.Depth
	}
	if kernel.Packed != nil && kernel.Choice.Many == product.ATen && r.Processor.RunsKernels {
		kernel.Packed.WidenPanels(factors.Depth)
	}
}

// biasOf also says whether a product is no more than x·weight + bias, for x as one matrix.
func biasOf(node *ir.Node) (hasBias, isPlain bool) {
	switch node.Operator {
	case ops.AddMM:
		return true, match.IsNumber(node.Arg(3), 1) && match.IsNumber(node.Arg(4), 1)
	case ops.Linear:
		bias := node.Arg(2)
		return bias.Tensor != nil, bias.Tensor == nil || bias.Rank() <= 1
	default:
		return false, true
	}
}

func mostRows(x *ir.Value) int64 {
	if x.Tensor.Unbounded {
		return math.MaxInt64
	}
	return tensor.Contiguous(x.Tensor.DType, x.Tensor.Sizes[:x.Rank()-1]...).Count()
}

func rightFactor(node *ir.Node) *ir.Value {
	return node.Arg(ops.Lookup(node.Operator).Product.Left + 1)
}

// storedWeight returns the 16-bit weight that a product reads widened, or nil. Our kernels widen it as they read.
func storedWeight(node *ir.Node) *ir.Value {
	weight := rightFactor(node)
	widening := weight.Maker(ir.Convert)
	if widening == nil || weight.Tensor.DType != tensor.Float32 || len(weight.Uses()) > 1 {
		return nil
	}
	stored := widening.Args()[0]
	source := stored.Unviewed()
	// Anything but a constant may have been written to since.
	if dtype := stored.Tensor.DType; source.Origin == ir.Constant && (dtype == tensor.BFloat16 || dtype == tensor.Float16) {
		return stored
	}
	return nil
}

// IsLargeProduct reports whether a node multiplies by a matrix that is worth a special kernel.
func IsLargeProduct(node *ir.Node) bool {
	return isMatrixProduct(node) && rightFactor(node).Tensor.Count() >= largeFactor
}

func isMatrixProduct(node *ir.Node) bool {
	if node.Kind != ir.Operator || len(node.Results) != 1 || node.Results[0].Tensor == nil {
		return false
	}
	rule := ops.Lookup(node.Operator).Product
	return rule != nil && rule.Matrix && rightFactor(node).Tensor != nil
}

// hasUsualFactors is false of those that a damaged file may declare, which are left to ATen for its error.
func hasUsualFactors(node *ir.Node) bool {
	left, right := node.Arg(ops.Lookup(node.Operator).Product.Left), rightFactor(node)
	return hasDTypeOf(left, right) && left.Rank() > 0 && right.Rank() == 2 && len(node.Writes) == 0
}
