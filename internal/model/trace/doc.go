// Package trace makes a joint graph for all shapes out of recordings of a training step at a few.
//
// A recording has the graph of both passes, the calls that the model's own code made of torch, and each comparison
// that it made of a size. The graph alone would not do for checking: ATen leaves out copies and sums where a size is 1,
// so the graph of one row differs from that of two, while the calls do not.
//
// # The fit
//
// Recordings of 2 and 3 rows by 4, 5 and 6 tokens must have the same steps. Each integer in them is interpolated as a
// polynomial with whole factors, of degree 1 in the rows and 2 in the length.
//
// # The check
//
// Any six numbers have such a polynomial, so the fit is a guess until it has predicted the calls at other shapes:
//
//   - One row of two tokens, and the largest batch. A row of one token has no label, so any graph is right for it.
//   - Each length that the configuration names as a window, a chunk or the like, and one token more.
//   - One shape for each way in which the comparisons can come out, which finds a branch such as length == 37. Beyond
//     two million tokens in the largest batch of a length, only the fewest and the most rows are searched.
//   - The most rows, one token short of the bound. There the graph must agree too.
//
// A recording stops once it has made more calls than an earlier one, so a loop over a long batch is refused at once.
// So is code that makes a plain number of a varying size. Python does not report a size that is used as an index, in
// range, in torch.Size.numel, after a float, or in the backward pass of a custom autograd function. A branch on one
// of those shows only if it differs at a checked shape.
//
// # The file
//
// It has the steps that an output needs, as out variants, and the three constant methods by which ExecuTorch knows a
// joint graph. It holds no tensor. Its memory plan is for the largest batch, and only ExecuTorch's runtime uses that.
package trace
