package passes

import (
	"slices"
	"strings"

	"executorch_go/internal/kernels/product"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
	"executorch_go/tensor"
)

// widenGradients computes in float32 what a backward pass declares in float16, whose range is too small for gradients.
// Eager PyTorch relies on a scaled loss for that, but a joint graph has finished before the caller can scale anything.
//
// What the forward pass keeps stays in float16, and is widened anew for each node that reads it.
func widenGradients(graph *ir.Graph, runner Runner) {
	w := widener{graph: graph, widensOutputs: runner.TakesWideGradients, isWidened: map[*ir.Value]bool{}}
	for _, node := range backwardNodes(graph) {
		w.visit(node)
	}
	// Only now, since their results have told each reader what the file declares.
	if !graph.HasWrites() {
		for _, conversion := range w.conversions {
			dropIfIdle(conversion)
		}
	}
}

// backwardNodes lists, in order, the body's own nodes that only the gradients can depend on.
func backwardNodes(graph *ir.Graph) []*ir.Node {
	if !slices.ContainsFunc(graph.Outputs, func(output ir.Output) bool { return output.IsGradient }) {
		return nil
	}
	end := graph.Body.Last()
	isForward := map[*ir.Node]bool{end: true}
	for position, value := range end.Args() {
		if position >= len(graph.Outputs) || !graph.Outputs[position].IsGradient {
			isForward[value.Node] = true
		}
	}
	nodes := slices.Collect(graph.Body.Nodes())
	for _, node := range slices.Backward(nodes) {
		// A call that waits for a gradient hands out that node's argument.
		if node.Kind == ir.Commit || node.Operator == ops.IncomingGradient || isForward[node] && node != end {
			markWithSources(node, isForward)
		}
	}
	return slices.DeleteFunc(nodes, func(node *ir.Node) bool { return isForward[node] })
}

// markWithSources marks a node, and the makers of all that is read by it or inside it.
func markWithSources(node *ir.Node, isMarked map[*ir.Node]bool) {
	isMarked[node] = true
	for _, arg := range node.Args() {
		isMarked[arg.Node] = true
	}
	for _, region := range node.Regions {
		for inner := range region.Nodes() {
			markWithSources(inner, isMarked)
		}
	}
}

type widener struct {
	graph         *ir.Graph
	widensOutputs bool
	// isWidened has the values that the file declares in float16, and that are float32 now.
	isWidened map[*ir.Value]bool
	// conversions has those of the file's own whose source or result is widened.
	conversions []*ir.Node
}

func isFloat16(value *ir.Value) bool {
	return value.Tensor != nil && value.Tensor.DType == tensor.Float16
}

func (w *widener) visit(node *ir.Node) {
	switch {
	case node.Kind == ir.List, node.Kind == ir.Scalar:
		// A list is converted for its reader, and a number has no dtype.
	case w.needsDeclaredTypes(node):
		w.setArgs(node, w.narrowed)
	case node.Kind == ir.Convert:
		w.widen(node.Results...)
		if w.isWidened[node.Arg(0)] || w.isWidened[node.Results[0]] {
			w.conversions = append(w.conversions, node)
		}
	case node.Kernel == product.Name:
		// The other arguments are the matrix, as it is stored.
		node.SetArg(0, w.widened(node.Arg(0), node))
		w.widen(node.Results...)
	case w.readsWidened(node), computesFloat16(node), len(node.Regions) > 0, node.Kind == ir.Yield, node.Kind == ir.AppendRow:
		w.widenNode(node)
	}
}

// computesFloat16 is true only of ATen's operators, which all take float32 too.
func computesFloat16(node *ir.Node) bool {
	isATen := node.Kind == ir.Operator && strings.HasPrefix(node.Operator, "aten::")
	return isATen && slices.ContainsFunc(node.Results, isFloat16)
}

func (w *widener) readsWidened(node *ir.Node) bool {
	isWidened := func(value *ir.Value) bool { return w.isWidened[value] }
	return slices.ContainsFunc(node.Args(), func(arg *ir.Value) bool {
		return isWidened(arg) || slices.ContainsFunc(match.Items(arg), isWidened)
	})
}

func (w *widener) needsDeclaredTypes(node *ir.Node) bool {
	switch {
	case node.Kind == ir.Copy && isReturned(node.Results[0]):
		return !w.widensOutputs
	case node.Kind != ir.Operator || len(node.Writes) > 0:
		return false
	case len(node.Results) == 0:
		// It is a check, perhaps of the dtype.
		return true
	case node.Results[0].Tensor != nil && node.Results[0].Tensor.DType == tensor.Bool:
		// A number that is computed again equals the forward pass's only once it is rounded.
		return slices.ContainsFunc(node.Args(), isFloat16)
	default:
		return node.Operator == ops.ViewAsDType
	}
}

func isReturned(value *ir.Value) bool {
	return slices.ContainsFunc(value.Uses(), func(use ir.Use) bool { return use.Node.Kind == ir.Return })
}

func (w *widener) widenNode(node *ir.Node) {
	w.setArgs(node, w.widened)
	if position, takesOne := ops.DTypeArguments[node.Operator]; takesOne && node.Arg(position).Literal == int64(tensor.Float16) {
		node.SetArg(position, w.graph.Literal(int64(tensor.Float32)))
	}
	w.widen(node.Carried...)
	for _, region := range node.Regions {
		for inner := range region.Nodes() {
			w.visit(inner)
		}
	}
	w.widen(node.Results...)
	for _, write := range node.Writes {
		w.widen(write.Updated)
	}
}

func (w *widener) widen(values ...*ir.Value) {
	for _, value := range values {
		if isFloat16(value) {
			value.Tensor = declaredAs(value, tensor.Float32)
			w.isWidened[value] = true
		}
	}
}

func declaredAs(value *ir.Value, dtype tensor.DType) *program.Tensor {
	declared := *value.Tensor
	declared.DType = dtype
	return &declared
}

// dropIfIdle removes a conversion from float32 to float32, unless its copy is needed.
func dropIfIdle(conversion *ir.Node) {
	source, result := conversion.Arg(0), conversion.Results[0]
	isIdle := source.Tensor != nil && source.Tensor.DType == tensor.Float32 && result.Tensor.DType == tensor.Float32
	if isIdle && !result.Escapes() {
		result.ReplaceWith(source)
		conversion.Remove()
	}
}

// setArgs converts a node's arguments, and the items of those that are lists.
func (w *widener) setArgs(node *ir.Node, converted func(value *ir.Value, reader *ir.Node) *ir.Value) {
	for position, arg := range node.Args() {
		items := generic.Map(match.Items(arg), func(item *ir.Value) *ir.Value { return converted(item, node) })
		if slices.Equal(items, match.Items(arg)) {
			node.SetArg(position, converted(arg, node))
			continue
		}
		list := w.graph.Twin(arg.Node, items)
		list.InsertBefore(node)
		node.SetArg(position, list.Results[0])
	}
}

func (w *widener) widened(value *ir.Value, reader *ir.Node) *ir.Value {
	if !isFloat16(value) {
		return value
	}
	if repeatsWeight(value) {
		// Converting the view would copy the weight once for each repetition.
		view := repeatOn(w.graph, value.Node, w.widened(value.Viewed(), reader))
		view.Node.InsertBefore(reader)
		return view
	}
	return w.convert(value, tensor.Float32, reader)
}

func repeatsWeight(value *ir.Value) bool {
	if !match.IsWeight(value) {
		return false
	}
	for ; value.Viewed() != nil && !value.Node.Spread; value = value.Viewed() {
		if value.Node.Operator == ops.Expand {
			return true
		}
	}
	return false
}

func (w *widener) narrowed(value *ir.Value, reader *ir.Node) *ir.Value {
	if !w.isWidened[value] {
		return value
	}
	return w.convert(value, tensor.Float16, reader)
}

func (w *widener) convert(value *ir.Value, dtype tensor.DType, reader *ir.Node) *ir.Value {
	result := convertBefore(w.graph, reader, value, value)
	result.Tensor = declaredAs(value, dtype)
	return result
}
