package ir

import (
	"slices"

	"executorch_go/internal/planner/ops"
)

// Kind says what a node does.
type Kind string

// The kinds of node, with their arguments.
const (
	// Operator calls the functional form of an operator. Its results are new tensors.
	Operator Kind = "operator"
	// Kernel is Operator for one of the runner's own kernels, which a pass chose.
	Kernel Kind = "kernel"
	// Alias calls the view form of a *_copy operator.
	Alias Kind = "alias"
	// Scalar computes a number.
	Scalar Kind = "scalar"
	// List gathers its arguments. With a Limit, none may have a larger magnitude.
	List Kind = "list"
	// Reshape takes a tensor and sizes, and copies only if it must.
	Reshape Kind = "reshape"
	// Convert makes a copy in the result's dtype.
	Convert Kind = "convert"
	// Copy makes a dense copy in the result's dim order.
	Copy Kind = "copy"
	// Dense is Copy, unless the tensor is dense in that order already. Then its result is that very tensor.
	Dense Kind = "dense"
	// AppendRow takes a stack, a row and its number. At row 0 it starts a stack of Limit rows.
	// Its results are the stack and its rows so far.
	AppendRow Kind = "append_row"
	// If runs its first region if its argument is true throughout, and else its second. Its results are what that yields.
	If Kind = "if"
	// Loop runs its region from one to Limit times. Its arguments are the first values of Carried. The region yields
	// the next ones, and then whether to stop. The last ones are the results.
	Loop Kind = "loop"
	// Yield ends the region of an If or a Loop.
	Yield Kind = "yield"
	// Commit copies the second half of its arguments into the first half, all at once. Only Return may follow it.
	Commit Kind = "commit"
	// Return ends the graph's body.
	Return Kind = "return"
)

// Node is one computation.
type Node struct {
	Kind Kind
	// Operator is the full name of what an Operator, Alias or Scalar calls. A Kernel has it only if it takes the
	// same arguments as that operator and gives the same results, so that patterns may treat the two alike.
	Operator string
	// Kernel names the runner's kernel, and Settings is what that is made with. Python gets it as JSON.
	Kernel   string
	Settings any
	// Inner, if a Kernel has one, takes the same arguments and gives the same results, by the nodes that were fused.
	// The runner uses it where the kernel does not apply. Walk does not enter it.
	Inner   *Graph
	Results []*Value
	// Spread means that the operator returns a sequence, even of one.
	Spread  bool
	Writes  []Write
	Limit   int64
	Regions []*Region
	Carried []*Value
	// Instruction is the position in the file's method that the node comes from. It is only a label.
	Instruction int

	args []*Value
	// usePlaces has, for each argument, this node's place in that value's uses.
	usePlaces      []int
	region         *Region
	previous, next *Node
}

// Write is an argument that a node changes in place.
type Write struct {
	Position int
	Updated  *Value
}

// NewNode returns a node that is in no region yet.
func NewNode(kind Kind, instruction int, args ...*Value) *Node {
	node := &Node{
		Kind:        kind,
		Instruction: instruction,
		args:        make([]*Value, 0, len(args)),
		usePlaces:   make([]int, 0, len(args)),
	}
	for _, arg := range args {
		node.AddArg(arg)
	}
	return node
}

// Args returns the node's own slice. Change it only through SetArg and its kin, which keep the uses right.
func (n *Node) Args() []*Value { return n.args }

// Arg returns a value of no origin if there is no such argument, as in a damaged file.
func (n *Node) Arg(position int) *Value {
	if position < len(n.args) {
		return n.args[position]
	}
	return &Value{}
}

// AddArg appends an argument.
func (n *Node) AddArg(value *Value) {
	n.args = append(n.args, value)
	n.usePlaces = append(n.usePlaces, len(value.uses))
	value.uses = append(value.uses, Use{Node: n, Position: len(n.args) - 1})
}

// SetArg replaces an argument.
func (n *Node) SetArg(position int, value *Value) {
	n.dropUse(position)
	n.args[position] = value
	n.usePlaces[position] = len(value.uses)
	value.uses = append(value.uses, Use{Node: n, Position: position})
}

// SetArgs replaces all arguments.
func (n *Node) SetArgs(values []*Value) {
	values = slices.Clone(values)
	for position := range n.args {
		n.dropUse(position)
	}
	n.args, n.usePlaces = nil, nil
	for _, value := range values {
		n.AddArg(value)
	}
}

// dropUse takes constant time, since a literal may have a use in every node.
func (n *Node) dropUse(position int) {
	value, place := n.args[position], n.usePlaces[position]
	last := value.uses[len(value.uses)-1]
	value.uses[place] = last
	last.Node.usePlaces[last.Position] = place
	value.uses = value.uses[:len(value.uses)-1]
}

// IsView reports whether the node's results may share memory with its first argument, and change nothing.
func (n *Node) IsView() bool { return n.Kind == Alias || n.Kind == Reshape }

// Op is what planning knows of the node's operator, or of its kernel.
func (n *Node) Op() ops.Op {
	if op, isKnown := ops.Kernels[n.Kernel]; isKnown && n.Operator == "" {
		return op
	}
	return ops.Lookup(n.Operator)
}

// IsPure reports whether the node only computes results from its arguments, so that it may run earlier or later.
func (n *Node) IsPure() bool {
	switch op := n.Op(); {
	case len(n.Results) == 0 || len(n.Writes) > 0 || len(n.Regions) > 0:
		return false
	case n.Operator != "" || op.IsCommon:
		return op.IsCommon && !op.Random
	default:
		// Only its inner graph shows what a kernel does.
		return n.Kind != Kernel || n.Inner != nil
	}
}

// WritesTo reports whether the node changes an argument in place.
func (n *Node) WritesTo(position int) bool {
	if n.Kind == Commit {
		return position < len(n.Writes)
	}
	return slices.ContainsFunc(n.Writes, func(write Write) bool { return write.Position == position })
}

// AddRegion gives the node one more region.
func (n *Node) AddRegion() *Region {
	region := &Region{Owner: n}
	n.Regions = append(n.Regions, region)
	return region
}

// Region is where the node is.
func (n *Node) Region() *Region { return n.region }
