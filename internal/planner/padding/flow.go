package padding

import (
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/attention"
	"executorch_go/internal/kernels/product"
	"executorch_go/internal/kernels/rows"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ir/labels"
	"executorch_go/internal/planner/ir/match"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/tiling"
)

// flow is how tokens pass through a node.
type flow struct {
	operands []*ir.Value
	// byToken has the operands of which the results at live tokens need only the live tokens.
	byToken map[*ir.Value]bool
	// sums has the results that are sums over all tokens.
	sums    map[*ir.Value]bool
	canSkip bool
}

// read notes one use of an operand. All its uses must be by token for it to count.
func (f *flow) read(operand *ir.Value, isByToken bool) {
	isAlways, isKnown := f.byToken[operand]
	f.byToken[operand] = isByToken && (isAlways || !isKnown)
	f.operands = append(f.operands, operand)
}

func (a *analysis) flowOf(node *ir.Node) *flow {
	f := &flow{byToken: map[*ir.Value]bool{}, sums: map[*ir.Value]bool{}}
	call, _ := node.Settings.(kernels.Call)
	left, right := a.summedFactors(node)
	switch kernel := call.Kernel.(type) {
	case *rows.Program:
		a.throughRows(f, kernel, slices.Concat(node.Args()[:call.Operands], node.Results), call.Operands)
		return f
	case *attention.Kernel:
		a.throughAttention(f, node, kernel, call.Operands)
		return f
	}
	switch {
	case node.Kernel == tiling.Name:
		cuts := node.Settings.(*tiling.Settings).Arguments
		for position, arg := range node.Args() {
			f.read(arg, a.isGate(node) && position < len(cuts) && cuts[position] == 0 && a.hasRowPerToken(arg))
		}
	case left != nil:
		// The transposition between is then not read at all.
		f.read(left, true)
		f.read(right, true)
		f.sums[node.Results[0]], f.canSkip = true, true
	default:
		a.throughOperator(f, node)
	}
	return f
}

func (a *analysis) throughRows(f *flow, program *rows.Program, tensors []*ir.Value, operands int) {
	perToken := a.rowsPerTokenOf(program, tensors)
	f.canSkip = perToken > 0
	for number, declared := range program.Tensors {
		if number < operands {
			f.read(tensors[number], f.canSkip && declared.Role == rows.EachRow && a.rowsPerToken(tensors[number]) == perToken)
		} else {
			f.sums[tensors[number]] = declared.Role != rows.EachRow
		}
	}
}

// rowsPerTokenOf is 0 unless all tensors with rows agree.
func (a *analysis) rowsPerTokenOf(program *rows.Program, tensors []*ir.Value) (agreed int64) {
	for number, declared := range program.Tensors {
		if declared.Role != rows.EachRow {
			continue
		}
		own := a.rowsPerToken(tensors[number])
		if own == 0 || agreed != 0 && own != agreed {
			return 0
		}
		agreed = own
	}
	return agreed
}

func (a *analysis) throughAttention(f *flow, node *ir.Node, kernel *attention.Kernel, operands int) {
	firstMask := operands - len(kernel.Masks)
	isOdd := func(value *ir.Value) bool {
		return a.rowsPerToken(value) != 1 || value.Rank() < 2 || value.Shape()[value.Rank()-2] != a.length
	}
	f.canSkip = !slices.ContainsFunc(slices.Concat(node.Args()[:firstMask], node.Results), isOdd)
	if kernel.IsBackward() {
		// A query that is not live would add to the gradients of the keys that it sees.
		outputGradient := node.Arg(firstMask - 1)
		f.canSkip = f.canSkip && a.isZero[outputGradient]
	}
	for position, operand := range node.Args()[:operands] {
		f.read(operand, f.canSkip && position < firstMask)
	}
}

// summedFactors gives x and y if a node is xᵀ·y, summed over the tokens.
func (a *analysis) summedFactors(node *ir.Node) (x, y *ir.Value) {
	if node.Operator != ops.MM {
		return nil, nil
	}
	x, y = match.Transposed(node.Arg(0)), node.Arg(1)
	if x == nil || !a.hasRowPerToken(x) || !a.hasRowPerToken(y) {
		return nil, nil
	}
	return x, y
}

func (a *analysis) throughOperator(f *flow, node *ir.Node) {
	l := labels.Of(node, a.sizes)
	switch {
	case match.Regroups(node):
		from, hasSource := a.placeOf(node.Arg(0))
		to, hasResult := a.placeOf(node.Results[0])
		f.read(node.Arg(0), hasSource && hasResult && from.stride == to.stride)
	case node.Operator == ops.Split, node.Operator == ops.LayerNorm:
		a.alongRows(f, node)
	case l != nil:
		for position, operand := range l.Operands {
			f.read(operand, a.keepsPlace(operand, l.OfOperand[position], node.Results[0], l))
		}
	default:
		for _, arg := range node.Args() {
			for _, operand := range append(slices.Clone(match.Items(arg)), arg) {
				f.read(operand, false)
			}
		}
	}
	if _, isOurs := node.Settings.(*product.Kernel); isOurs && l != nil {
		left := node.Arg(node.Op().Product.Left)
		isOtherByToken := func(operand *ir.Value) bool { return operand != left && operand.IsDynamic() }
		f.canSkip = f.byToken[left] && a.hasRowPerToken(left) && !slices.ContainsFunc(f.operands, isOtherByToken)
	}
}

// alongRows is for the operators whose results differ in the length of a row.
func (a *analysis) alongRows(f *flow, node *ir.Node) {
	source := node.Arg(0)
	normalized, _ := node.Arg(1).Literal.([]int64)
	isOnRows := node.Operator == ops.Split && match.IsLast(node.Arg(2), source) || node.Operator == ops.LayerNorm && len(normalized) == 1
	for position, arg := range node.Args() {
		f.read(arg, position == 0 && isOnRows && a.rowsPerToken(source) > 0)
	}
}

func (a *analysis) keepsPlace(operand *ir.Value, own []labels.Label, result *ir.Value, l *labels.Labels) bool {
	from, hasSource := a.placeOf(operand)
	to, hasResult := a.placeOf(result)
	keeps := func(dim, theirs int) bool {
		isCutAlike := own[dim] != labels.Fixed && own[dim] != l.Shifted && own[dim] == l.OfResult[theirs]
		return isCutAlike && operand.Shape()[dim] == result.Shape()[theirs]
	}
	return hasSource && hasResult && keeps(from.positionDim, to.positionDim) && (a.sequences == ir.One || keeps(from.sequenceDim, to.sequenceDim))
}
