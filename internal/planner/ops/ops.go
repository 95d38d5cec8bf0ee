// Package ops holds all that planning knows of operators. table.go has one entry for each.
package ops

import (
	"slices"
	"strings"

	"executorch_go/internal/kernels/product"
)

// Op describes an operator. The zero value suits one that computes new tensors, and of which nothing more is known.
type Op struct {
	Form Form
	// Common lists the overloads that every supported PyTorch is known to run. Their results never share memory
	// with an argument, and Writes is complete for them.
	Common []string
	// Writes gives the arguments that are changed in place. Entries state it only where the name does not.
	Writes []int
	// First is what the kernel needs of its first tensor.
	First Need
	// Repeatable operators give the same result whenever they get the same arguments. A list of those that do not
	// could never be complete, so it is set on what masks and position tables are made of.
	Repeatable bool
	// Random operators draw numbers. It is set only on common ones, so any other may too.
	Random   bool
	HostRead HostRead
	Shape    Shape
	Sizes    SizeRule
	// Product is set if the operator multiplies by a matrix, or is linear in a weight in a like way.
	Product *Product

	// Lookup fills in the rest.

	// IsCommon is true if the overload that was looked up is in Common.
	IsCommon bool
	// Foreign operators come from a user's library, and are trusted with nothing but their schema.
	Foreign bool
	// InPlace operators return their first argument.
	InPlace bool
}

// Form says how an instruction is lowered.
type Form int

// The forms.
const (
	// Compute calls a kernel, whose results are new tensors.
	Compute Form = iota
	// Identity returns its first argument, perhaps in another dtype.
	Identity
	// View copies what a view of its first argument would show.
	View
	// Regroup is a View that keeps the order of the elements.
	Regroup
	// Trim is a View that changes nothing if it keeps the shape.
	Trim
	// Reshape takes a tensor and sizes.
	Reshape
	// Scalar computes a number.
	Scalar
	// Assign gives its first argument the value of its second.
	Assign
	// AppendRow adds a row to the stacked result of a loop.
	AppendRow
)

// Need is a demand on an argument beyond its values.
type Need int

// The needs.
const (
	AnyStrides Need = iota
	// OwnStorage kernels address storage, not elements.
	OwnStorage
	// NoOverlap kernels clone the tensor with its strides, even where those make elements overlap.
	NoOverlap
	// Floating kernels turn integers into PyTorch's default float type, which the caller may have changed.
	Floating
)

// HostRead says when a kernel waits for a tensor's values, to size its result or to check an argument.
type HostRead int

// The occasions.
const (
	Never HostRead = iota
	Always
	// OnMask means when its second argument, a list of indices, holds a mask.
	OnMask
	// OnTensorValue means when its last argument, a fill value, is a tensor.
	OnTensorValue
)

// Shape is the rule for the sizes of an operator's results.
type Shape int

// The rules. Arguments are counted from 0.
const (
	UnknownShape Shape = iota
	// Broadcast joins the shapes of all tensor arguments.
	Broadcast
	// LikeFirst has the shape of argument 0, in every result.
	LikeFirst
	// LikeThird has the shape of argument 2.
	LikeThird
	// LikeEach has, in each result, the shape of the argument in that position.
	LikeEach
	// Listed has the sizes in argument 0.
	Listed
	// Counted has the length in argument 0, or in argument 1 if it counts from zero in steps of one.
	Counted
	// Expanded has the sizes in argument 1, where -1 keeps a size.
	Expanded
	// Permuted has argument 0's sizes in the order of argument 1.
	Permuted
	// Reduced loses the dimension or dimensions in argument 1, unless argument 2 keeps them. So does a second result.
	Reduced
	// Resized differs from argument 0 only in the dimension that argument 1 names.
	Resized
	// Taken has the length in argument 1 in the dimension that argument 2 names, in every result.
	Taken
	// Sliced is Resized to the start, end and step that follow.
	Sliced
	// Joined lays the tensors in argument 0 along the dimension that argument 1 names.
	Joined
	// Parted has a result for each size in argument 1, along the dimension that argument 2 names.
	Parted
	// Padded adds the pairs in argument 1 to the last dimensions, from the last one back.
	Padded
	// Indexed puts the broadcast shapes of the indices in argument 1 in place of the first dimensions.
	Indexed
	// Squeezed loses those of the dimensions in argument 1 that are 1.
	Squeezed
	// Normalized has the shape of argument 0. Its other results have 1 for the last sizes, which argument 1 lists.
	Normalized
	// Selected loses the dimension that argument 1 names.
	Selected
	// Unsqueezed gains the dimension that argument 1 names.
	Unsqueezed
	// Multiplied has the rows of its left factor, and the columns of its right one.
	Multiplied
	// Routed has a row for each choice in argument 1, or with argument 4 for each token. Argument 2 has the width.
	Routed
	// LookedUp has a row of argument 0 for each index in argument 1.
	LookedUp
	// SizeOf is the number that is argument 0's size in the dimension that argument 1 names.
	SizeOf
	// Quotient is the number that is argument 0 over argument 1, rounded down.
	Quotient
)

// SizeRule says which arguments set the size of a result, so that a damaged one is refused before it is allocated by.
// By default, those are the lists of numbers.
type SizeRule struct {
	// Unlimited operators have lists that are strides or shifts, and so may hold any number.
	Unlimited bool
	// Window operators have lists that cannot enlarge their result.
	Window bool
	// Range operators give their length only indirectly, so the runner checks it.
	Range bool
	// Counts are the arguments that are single numbers and set a size.
	Counts []int
	// Stride is where a convolution's stride, padding, dilation and transposed arguments begin.
	Stride int
}

// Product locates the factors of a product.
type Product struct {
	// Left is the position of the first factor. The second follows it.
	Left int
	// Matrix is true for the products of two matrices, which the kernel "product" can stand in for.
	Matrix bool
	// Transposed means that the second factor is given as its transpose.
	Transposed bool
	// Packed means that several tensors, which cannot be cut, stand for the second factor.
	Packed bool
}

// The operators that lowering and passes make or look for.
const (
	Add          = "aten::add.out"
	AddMM        = "aten::addmm.out"
	BMM          = "aten::bmm.out"
	Cat          = "aten::cat.out"
	Div          = "aten::div.out"
	DivScalar    = "aten::div.Scalar_out"
	Dropout      = "aten::native_dropout.out"
	Embedding    = "aten::embedding.out"
	Expand       = "aten::expand_copy.out"
	Full         = "aten::full.out"
	FullLike     = "aten::full_like.out"
	Gather       = "aten::gather.out"
	Linear       = "aten::linear.out"
	LogSoftmax   = "aten::_log_softmax.out"
	MM           = "aten::mm.out"
	Mul          = "aten::mul.out"
	MulScalar    = "aten::mul.Scalar_out"
	Neg          = "aten::neg.out"
	Permute      = "aten::permute_copy.out"
	ScalarTensor = "aten::scalar_tensor.out"
	Select       = "aten::select_copy.int_out"
	Slice        = "aten::slice_copy.Tensor_out"
	SliceScatter = "aten::slice_scatter.out"
	Softmax      = "aten::_softmax.out"
	LayerNorm    = "aten::native_layer_norm.out"
	Split        = "aten::split_with_sizes_copy.out"
	Sub          = "aten::sub.out"
	SubScalar    = "aten::sub.Scalar_out"
	Sum          = "aten::sum.IntList_out"
	Tanh         = "aten::tanh.out"
	ViewAsDType  = "aten::view_copy.dtype_out"
	Where        = "aten::where.self_out"

	DequantizePerChannel         = "quantized_decomposed::dequantize_per_channel.out"
	DequantizePerTensor          = "quantized_decomposed::dequantize_per_tensor.out"
	DequantizePerTensorByTensors = "quantized_decomposed::dequantize_per_tensor.Tensor_out"
	MixedLinear                  = "quantized_decomposed::mixed_linear.out"
	MixedMM                      = "quantized_decomposed::mixed_mm.out"

	ExpertProduct        = "executorch_go::expert_product.out"
	ExpertWeightGradient = "executorch_go::expert_weight_gradient.out"
	IncomingGradient     = "executorch_go::incoming_gradient.out"
	Recurrence           = "executorch_go::recurrence.out"
	RecurrenceBackward   = "executorch_go::recurrence_backward.out"

	AddNumbers      = "executorch_prim::add.Scalar"
	MultiplyNumbers = "executorch_prim::mul.Scalar"
	SubtractNumbers = "executorch_prim::sub.Scalar"
	SizeAt          = "aten::sym_size.int"
)

// The kernels that stand for dropout. The first gives the state of the generator, and the second a mask for that state.
const (
	RandomStateKernel = "random_state"
	NoiseKernel       = "noise"
)

// PackedRowsKernel looks rows up in a quantized matrix, as it is stored.
const PackedRowsKernel = "packed_rows"

// Kernels describes those that stand for no one operator, but that planning may treat as it does a common one.
// A product has no operator if its weight is packed.
var Kernels = map[string]Op{
	product.Name:        {IsCommon: true, Shape: Multiplied, Product: &Product{Packed: true}},
	product.ExpertsName: {IsCommon: true},
	PackedRowsKernel:    {IsCommon: true},
}

// Lookup describes an operator by its full name, such as "aten::add.out". Any name has a description.
func Lookup(name string) Op {
	base, overload, _ := strings.Cut(name, ".")
	op, found := table[name]
	if !found {
		op = table[base]
	}
	op.IsCommon = slices.Contains(op.Common, overload)

	namespace, _, _ := strings.Cut(base, "::")
	isATen := namespace == "aten" || namespace == "dim_order_ops"
	op.Foreign = !op.IsCommon && !isATen
	if namespace == "executorch_prim" && op.Form == Compute {
		op.Form = Scalar
	}
	// PyTorch's naming: add_ writes its first argument, and __lshift__ does not.
	op.InPlace = strings.HasSuffix(base, "_") && !strings.HasSuffix(base, "__")
	if op.InPlace && op.Writes == nil {
		op.Writes = []int{0}
	}
	// PyTorch has dozens of pooling operators, and keeps to this naming.
	if strings.Contains(base, "_pool") && !strings.Contains(base, "adaptive") {
		op.Sizes.Window = true
	}
	if !isATen {
		op.Sizes.Unlimited = true
	}
	return op
}

// NeedsKernel is false for the operators that lower to steps of other kinds.
func (op Op) NeedsKernel() bool {
	return op.Form != Identity && op.Form != Reshape && op.Form != Assign && op.Form != AppendRow
}

// Common lists the full names of all common overloads, sorted.
func Common() []string {
	var names []string
	for key, op := range table {
		base, _, _ := strings.Cut(key, ".")
		for _, overload := range op.Common {
			names = append(names, strings.TrimSuffix(base+"."+overload, "."))
		}
	}
	slices.Sort(names)
	return names
}

// Refused is a regular expression for the operators that reach files, the process, other processes or raw storage.
const Refused = `^(prim|prims|debugprims|profiler|inductor|inductor_prims|_?c10d\w*|_dtensor|symm_mem|fsdp|streams|export)::` +
	`|^aten::(from_file|save|_print|set|resize|_resize|as_strided_$|_reshape_alias|_unsafe_(index|masked)|_cufft` +
	`|record_stream|_backward|_test_|_nested_|_?sparse_|_?mkldnn_)`
