package plan

import "strings"

// The operators that lowering treats specially. Tables use names without the overload.
const (
	opCopyInPlace = "aten::copy_"
	opCopyIndex   = "executorch_prim::et_copy_index"
	opView        = "executorch_prim::et_view"
	opViewCopy    = "aten::view_copy.out"
	opPermute     = "aten::permute_copy.out"
	opExpand      = "aten::expand_copy.out"
)

// set takes names without a namespace to be ATen's.
func set(names string) map[string]bool {
	members := map[string]bool{}
	for name := range strings.FieldsSeq(names) {
		if !strings.Contains(name, "::") {
			name = "aten::" + name
		}
		members[name] = true
	}
	return members
}

var (
	// identities return their first argument, perhaps in another dtype.
	identities = set(`clone alias_copy detach_copy lift_fresh_copy _to_copy
		dim_order_ops::_to_dim_order_copy dim_order_ops::_clone_dim_order et_copy::_h2d_copy et_copy::_d2h_copy`)
	views = set(`permute_copy t_copy transpose_copy slice_copy select_copy narrow_copy expand_copy
		squeeze_copy unsqueeze_copy diagonal_copy unfold_copy split_copy split_with_sizes_copy unbind_copy
		view_as_real_copy as_strided_copy`)
	// regroupings keep the order of elements, so with static sizes they are reshapes.
	regroupings = set("squeeze_copy unsqueeze_copy")
	// trims change nothing when they keep the shape.
	trims = set("slice_copy narrow_copy expand_copy")
	// storageReaders address their first argument's storage, not its elements.
	storageReaders = set("as_strided_copy as_strided_scatter view_copy view_as_complex_copy")
	// strideKeepers clone their first argument with its strides, even where those make elements overlap.
	strideKeepers = set("copy slice_scatter select_scatter diagonal_scatter")
	// promoters turn integers into PyTorch's default float type, which the caller may have changed.
	promoters = set(`acos acosh add asin asinh atan atan2 atanh cos cosh div erf exp expm1 log log10 log1p log2 logit
		mul pow reciprocal rsqrt rsub sigmoid sin sinh sqrt sub tan tanh`)
	scalarReaders = set("sym_size sym_numel sym_stride _local_scalar_dense")

	// hostReaders wait for a tensor's values: for the shape of their result, or to check an argument.
	hostReaders = set(`nonzero masked_select bincount repeat_interleave _unique _unique2 unique_dim unique_consecutive
		equal is_nonzero allclose histc multinomial one_hot _linalg_check_errors _assert_async _assert_scalar
		max_pool2d_with_indices_backward max_pool3d_with_indices_backward
		adaptive_max_pool2d_backward adaptive_max_pool3d_backward`)
	// maskReaders count the true elements of an index that is a mask.
	maskReaders = set("index index_put index_put_ _index_put_impl")
	// fillReaders take the number out of a fill value that is a tensor.
	fillReaders = set("masked_fill masked_fill_ index_fill index_fill_")

	// repeatable operators give the same result whenever they get the same arguments. A list of those that
	// do not could never be complete, so this lists what masks and position tables are made of.
	repeatable = set(`abs add amax amin any arange bitwise_and bitwise_not bitwise_or bitwise_xor bmm cat
		ceil clamp constant_pad_nd copy cos cumsum div embedding eq exp fill flip floor floor_divide fmod full
		full_like gather ge gt index index_put index_select le log logical_and logical_not logical_or lt
		masked_fill maximum minimum mm mul ne neg ones ones_like pow reciprocal remainder repeat roll rsqrt rsub
		scalar_tensor scatter select_scatter sign sin slice_scatter sqrt stack sub sum tril triu where zeros zeros_like`)

	hiddenWrites = map[string][]int{"aten::_native_batch_norm_legit.out": {3, 4}}
	// rightOperand is where a matrix product takes its weight.
	rightOperand = map[string]int{"aten::mm.out": 1, "aten::addmm.out": 2, "aten::linear.out": 1}
)

// Builtin lists the operators that lower to steps of other kinds, so that a runner needs no kernel for them.
func Builtin() []string {
	return strings.Fields(`aten::copy_ aten::clone.out aten::alias_copy.out aten::detach_copy.out aten::lift_fresh_copy.out
		aten::_to_copy.out aten::view_copy.out dim_order_ops::_to_dim_order_copy.out dim_order_ops::_clone_dim_order.out
		et_copy::_h2d_copy.out et_copy::_d2h_copy.out executorch_prim::et_view.default executorch_prim::et_copy_index.tensor`)
}

func baseName(operator string) string {
	name, _, _ := strings.Cut(operator, ".")
	return name
}

func isATen(base string) bool {
	return strings.HasPrefix(base, "aten::") || strings.HasPrefix(base, "dim_order_ops::")
}

func isScalarOperator(base string) bool {
	return scalarReaders[base] || strings.HasPrefix(base, "executorch_prim::") && base != opView && base != opCopyIndex
}

// writesFirstArgument goes by PyTorch's naming: add_ does, and __lshift__ does not.
func writesFirstArgument(base string) bool {
	return strings.HasSuffix(base, "_") && !strings.HasSuffix(base, "__")
}
