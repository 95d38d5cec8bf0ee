package passes

import (
	"fmt"
	"math"
	"sort"

	"executorch_go/internal/ir"
	"executorch_go/internal/ops"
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

func (p Providers) String() string {
	if p.Few == p.Many {
		return string(p.Few)
	}
	return fmt.Sprintf("%s up to %d rows, then %s", p.Few, p.Limit, p.Many)
}

// choose is replaced by tests, whose results must not depend on the processor.
var choose = matmul.Choose

// chooseProducts gives a matrix product with a large weight to package matmul or oneDNN, where those beat ATen.
func chooseProducts(graph *ir.Graph) {
	for node := range graph.Walk() {
		if !IsLargeProduct(node) {
			continue
		}
		if settings, suits := settingsFor(node); suits {
			node.Kind = ir.Kernel
			node.Kernel = "product"
			node.Settings = settings
			readWeightAsStored(node)
		}
	}
}

// readWeightAsStored skips the widening of a 16-bit weight, which our kernels do as they read.
func readWeightAsStored(node *ir.Node) {
	position := ops.Lookup(node.Operator).Product.Left + 1
	weight := node.Args()[position]
	widening := weight.Maker(ir.Convert)
	if widening == nil || weight.Tensor.DType != tensor.Float32 || len(weight.Uses()) > 1 {
		return
	}
	stored := widening.Args()[0]
	source := stored
	for source.Viewed() != nil {
		source = source.Viewed()
	}
	// Anything but a constant may have been written to since.
	if dtype := stored.Tensor.DType; source.Origin == ir.Constant && (dtype == tensor.BFloat16 || dtype == tensor.Float16) {
		node.SetArg(position, stored)
	}
}

// IsLargeProduct reports whether a node multiplies by a matrix that is worth a special kernel.
func IsLargeProduct(node *ir.Node) bool {
	if node.Kind != ir.Operator {
		return false
	}
	product := ops.Lookup(node.Operator).Product
	if product == nil || !product.Matrix || product.Left+1 >= len(node.Args()) {
		return false
	}
	right := node.Args()[product.Left+1].Tensor
	return right != nil && right.Count() >= largeFactor
}

func settingsFor(node *ir.Node) (settings ProductSettings, suits bool) {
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
	if left.Dynamic {
		fewestRows = 1
	}
	if left.Unbounded {
		mostRows = math.MaxInt32
	}

	providersFor := func(transposed bool) Providers {
		at := func(rows int) matmul.Provider { return choose(right.DType, rows, depth, width, transposed) }
		few := at(fewestRows)
		// The choice changes at most once as the rows grow.
		firstOther := sort.Search(mostRows+1, func(rows int) bool { return rows > fewestRows && at(rows) != few })
		return Providers{Few: few, Limit: firstOther - 1, Many: at(mostRows)}
	}
	settings = ProductSettings{DType: right.DType, RowMajor: providersFor(false), Transposed: providersFor(true)}
	return settings, !settings.RowMajor.alwaysATen() || !settings.Transposed.alwaysATen()
}

func (p Providers) alwaysATen() bool { return p.Few == matmul.ATen && p.Many == matmul.ATen }
