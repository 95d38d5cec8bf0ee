// Package lower turns a method of a file into a graph. It makes every decision about aliasing, copies and state,
// and reads no file.
//
// It works in two stages. The first reads what the instructions do with each of the file's values (calls.go, flow.go,
// values.go, unwritten.go). The second goes through the instructions and builds nodes (builder.go and the rest).
//
// # Reading the file
//
// An instruction is only an operator's name and a list of values. A tensor is planned if the exporter gave it an
// address in an arena. A static view is a reshape without an instruction, which just has the address of its base.
//
//   - The last argument names the results, and those before it that repeat them are the outs. Overload names are no
//     guide: topk.values is an out variant.
//   - Writes are known from package ops, from a trailing underscore, or from PyTorch's schema. One that was missed
//     would change every view of that tensor.
//   - copy_ and a move give their destination a new value, and never write into its memory, since the branches of a
//     cond share scratch space.
//   - A planned tensor that no instruction makes is a static view of the nearest earlier one with its address, dtype
//     and count. It is a reshape at each read, since reinterpreting the bytes would scramble a channels-last base.
//   - A static view that comes before a write in place keeps the old value. It was still a copy when the exporter
//     judged that write safe.
//   - The tensors before the inputs are state, unless they are constants. So is every trainable parameter, which
//     alloc_graph_input=False stores as it does a constant.
//
// # Copies
//
// Clones, reshapes and the likes of permute_copy become views, except in these cases:
//
//   - The source is written later, or in an enclosing loop. A snapshot of a cache would change.
//   - An operator writes to a view, a constant or a planned input. That would reach a weight, or the caller's tensor.
//   - State is given any value but a kernel's new result. Two buffers that swap would end up equal.
//   - as_strided or its kin reads the tensor. It addresses storage, and would see other elements.
//   - A scatter's first argument is not dense. ATen would give the result its strides, even overlapping ones.
//   - An operator from outside ATen gets a tensor that is not dense. It may read through a raw pointer.
//   - An output is not all of a tensor that the call allocated, or repeats another. The caller may write to it.
//
// New values for state are put in place by one last Commit, so a call that fails changes none. A write in place is not
// undone, since that would cost a copy of a whole cache in every call.
//
// # Refusals
//
// A method reads memory that nothing wrote if a static view has no base, if its base is not yet computed, is
// overwritten or belongs to another branch or loop, or if state has no name, no first value and no writer. A static
// view of one of several weights with equal first values is refused too, since the file does not say which is meant.
package lower
