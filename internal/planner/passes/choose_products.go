package passes

import (
	"fmt"
	"math"
	"sort"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/product"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
	"executorch_go/matmul"
	"executorch_go/tensor"
)

// largeFactor is the size in elements from which a product's weight no longer sits in a fast cache.
const largeFactor = 1 << 17

// ProductSettings tells the kernel "product" who computes it. Only the number of rows and the strides of the right
// factor are left to be seen in a call.
type ProductSettings struct {
	DType tensor.DType `json:"dtype"`
	// RowMajor is for a right factor that is stored as it is multiplied, and Transposed for one stored the other way.
	RowMajor   Providers `json:"row_major"`
	Transposed Providers `json:"transposed"`
}

// Providers says who computes a product of up to Limit rows, and who one of more.
type Providers struct {
	Few   matmul.Provider `json:"few"`
	Limit int             `json:"limit"`
	Many  matmul.Provider `json:"many"`
}

func (s ProductSettings) String() string {
	return fmt.Sprintf("row-major: %v; transposed: %v", s.RowMajor, s.Transposed)
}

// Working is the memory that the product may need beside its result.
func (s ProductSettings) Working() kernels.Effort {
	if s.RowMajor.Many == Panels || s.Transposed.Many == Panels {
		return kernels.Effort{ThreadBytes: product.ThreadBytes}
	}
	return kernels.Effort{}
}

func (p Providers) String() string {
	if p.Few == p.Many {
		return string(p.Few)
	}
	return fmt.Sprintf("%s up to %d rows, then %s", p.Few, p.Limit, p.Many)
}

// choose is replaced by tests, whose results must not depend on the processor.
var choose = matmul.Choose

// Panels is the provider of products with many rows: package kernels/product.
const Panels matmul.Provider = product.Name

// manyRows is the most that package matmul takes, and fewestColumns the narrowest factor that any of ours does.
const manyRows, fewestColumns = 64, 64

// chooseProducts gives a matrix product with a large weight to our kernels, where those beat ATen.
// One with a large result becomes a kernel in any case, to have that in the runner's arena.
func chooseProducts(graph *ir.Graph, largeBytes int64) {
	for node := range graph.Walk() {
		if !isMatrixProduct(node) {
			continue
		}
		hasLargeResult := node.Results[0].Tensor.Bytes() >= largeBytes
		settings, isValid := settingsFor(node)
		beatsATen := !settings.RowMajor.alwaysATen() || !settings.Transposed.alwaysATen()
		if isValid && (hasLargeResult || beatsATen && IsLargeProduct(node)) {
			node.Kind = ir.Kernel
			node.Kernel = "product"
			node.Settings = settings
			if stored := storedWeight(node); stored != nil {
				node.SetArg(ops.Lookup(node.Operator).Product.Left+1, stored)
			}
		}
	}
}

// multiplication is what the choice of a provider depends on.
type multiplication struct {
	dtype              tensor.DType
	rows, depth, width int
	transposed         bool
	// widens means that the weight is stored in 16 bits for a product in float32. ATen would need a copy of it all.
	widens bool
}

func (m multiplication) provider() matmul.Provider {
	if m.rows <= manyRows || min(m.depth, m.width) < fewestColumns {
		return choose(m.dtype, m.rows, m.depth, m.width, m.transposed)
	}
	// With many rows the limit is arithmetic, so the size and the order of the weight do not matter.
	const large = 4096
	hasKernels := choose(m.dtype, 1, large, large, false) == matmul.Ours
	if m.widens && hasKernels || choose(m.dtype, m.rows, large, large, false) == matmul.Ours {
		return Panels
	}
	return matmul.ATen
}

// storedWeight returns the 16-bit weight that a product reads widened, or nil. Our kernels widen it as they read.
func storedWeight(node *ir.Node) *ir.Value {
	weight := node.Args()[ops.Lookup(node.Operator).Product.Left+1]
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
	if !isMatrixProduct(node) {
		return false
	}
	return node.Arg(ops.Lookup(node.Operator).Product.Left+1).Tensor.Count() >= largeFactor
}

func isMatrixProduct(node *ir.Node) bool {
	if node.Kind != ir.Operator || len(node.Results) != 1 || node.Results[0].Tensor == nil {
		return false
	}
	product := ops.Lookup(node.Operator).Product
	return product != nil && product.Matrix && node.Arg(product.Left+1).Tensor != nil
}

func settingsFor(node *ir.Node) (settings ProductSettings, isValid bool) {
	product := ops.Lookup(node.Operator).Product
	left, right := node.Args()[product.Left].Tensor, node.Args()[product.Left+1].Tensor
	if left == nil || left.DType != right.DType || len(left.Sizes) == 0 || len(right.Sizes) != 2 || len(node.Writes) > 0 {
		return settings, false
	}
	depth, width := int(right.Sizes[0]), int(right.Sizes[1])
	if product.Transposed {
		depth, width = width, depth
	}
	mostRows := int(min(tensor.Contiguous(left.DType, left.Sizes[:len(left.Sizes)-1]...).Count(), math.MaxInt32))
	fewestRows := mostRows
	// A tile may have fewer rows too.
	if left.Dynamic || mostRows > manyRows {
		fewestRows = 1
	}
	if left.Unbounded {
		mostRows = math.MaxInt32
	}

	providersFor := func(transposed bool) Providers {
		m := multiplication{dtype: right.DType, depth: depth, width: width, transposed: transposed, widens: storedWeight(node) != nil}
		at := func(rows int) matmul.Provider {
			m.rows = rows
			return m.provider()
		}
		few := at(fewestRows)
		// The choice changes at most once as the rows grow.
		firstOther := sort.Search(mostRows+1, func(rows int) bool { return rows > fewestRows && at(rows) != few })
		return Providers{Few: few, Limit: firstOther - 1, Many: at(mostRows)}
	}
	settings = ProductSettings{DType: right.DType, RowMajor: providersFor(false), Transposed: providersFor(true)}
	return settings, true
}

func (p Providers) alwaysATen() bool { return p.Few == matmul.ATen && p.Many == matmul.ATen }
