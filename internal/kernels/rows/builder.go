package rows

import (
	"math"
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/tensor"
)

// Value is a row of numbers in a program that is being built.
type Value struct {
	Width int
	place Place
	// isUniform means that the place holds one number, which stands for the whole row.
	isUniform bool
	// exactIn is a 16-bit dtype that holds the value exactly, or else float32.
	exactIn tensor.DType
}

// Builder writes a program. Until Finish, each value has a register of its own, and equal steps are made once.
type Builder struct {
	program Program
	made    map[Step]Place
}

// NewBuilder starts an empty program.
func NewBuilder() *Builder { return &Builder{made: map[Step]Place{}} }

// AddTensor returns the number of a new operand or result. All operands come before the first result.
func (b *Builder) AddTensor(declared Tensor) int {
	b.program.Tensors = append(b.program.Tensors, declared)
	return len(b.program.Tensors) - 1
}

func (b *Builder) newRegister(width int) Place {
	b.program.Registers = append(b.program.Registers, width)
	return Place{Register: len(b.program.Registers)}
}

// compute adds a step with a new register for its result.
func (b *Builder) compute(step Step, width int) Value {
	if _, isMade := b.made[step]; !isMade {
		placed := step
		placed.To = b.newRegister(width)
		b.made[step] = placed.To
		b.program.Steps = append(b.program.Steps, placed)
	}
	return Value{Width: width, place: b.made[step], isUniform: width == 1, exactIn: tensor.Float32}
}

// Load reads an operand that has a dtype.
func (b *Builder) Load(operand int, dtype tensor.DType) Value {
	width := b.program.Tensors[operand].Width
	value := b.compute(Step{Action: Load, Tensor: operand, Width: width}, width)
	value.exactIn = dtype
	return value
}

// Store writes a result.
func (b *Builder) Store(result int, value Value) {
	b.program.Steps = append(b.program.Steps, Step{Action: Store, Tensor: result, A: b.inFull(value), Width: value.Width})
}

// Number is one column of a constant.
func (b *Builder) Number(number float64) Value {
	isIt := func(other kernels.Number) bool {
		return math.Float32bits(float32(other)) == math.Float32bits(float32(number))
	}
	if !slices.ContainsFunc(b.program.Numbers, isIt) {
		b.program.Numbers = append(b.program.Numbers, kernels.Number(number))
	}
	place := Place{Number: 1 + slices.IndexFunc(b.program.Numbers, isIt)}
	return Value{Width: 1, place: place, isUniform: true, exactIn: tensor.Float32}
}

// Spread repeats a single column. It leaves a wider value as it is.
func (v Value) Spread(width int) Value {
	if v.Width == 1 {
		v.Width = width
	}
	return v
}

// Part is some columns of a value.
func (v Value) Part(first, width int) Value {
	if !v.isUniform {
		v.place.Column += first
	}
	v.Width = width
	v.isUniform = v.isUniform || width == 1
	return v
}

// inFull is a register with every column of a value.
func (b *Builder) inFull(value Value) Place {
	if !value.isUniform || value.Width == 1 && value.place.Register > 0 {
		return value.place
	}
	return b.compute(copying(value), value.Width).place
}

// copying is a step that lacks only its destination.
func copying(value Value) Step {
	if value.isUniform {
		return Step{Action: ByRow, Operation: int(vector.Second), B: value.place, Width: value.Width}
	}
	return Step{Action: ByElement, Operation: int(vector.Second), A: value.place, B: value.place, Width: value.Width}
}

var reversed = map[vector.Binary]vector.Binary{
	vector.Add:      vector.Add,
	vector.Subtract: vector.SubtractFrom,
	vector.Multiply: vector.Multiply,
	vector.Divide:   vector.DivideInto,
}

// Combine adds, subtracts, multiplies or divides. Either value may be a single column.
func (b *Builder) Combine(op vector.Binary, left, right Value) Value {
	width := max(left.Width, right.Width)
	if left.isUniform && (!right.isUniform || left.place.Number > 0 && right.place.Number == 0) {
		op, left, right = reversed[op], right, left
	}
	isOne := right.place.Number > 0 && b.program.Numbers[right.place.Number-1] == 1
	if isOne && (op == vector.Multiply || op == vector.Divide) {
		return left.Spread(width)
	}
	step := Step{Action: ByElement, Operation: int(op), B: right.place}
	if right.isUniform {
		step.Action = ByRow
	}
	return b.onEachNumber(step, left).Spread(width)
}

// onEachNumber completes a step with its A. It works on one column if that stands for all.
func (b *Builder) onEachNumber(step Step, value Value) Value {
	distinct := value
	if value.isUniform {
		distinct.Width = 1
	}
	step.A = b.inFull(distinct)
	step.Width = distinct.Width
	return b.compute(step, distinct.Width).Spread(value.Width)
}

// Apply calls a function.
func (b *Builder) Apply(op vector.Unary, value Value) Value {
	return b.onEachNumber(Step{Action: Apply, Operation: int(op)}, value)
}

// Round gives a value as a dtype holds it.
func (b *Builder) Round(value Value, dtype tensor.DType) Value {
	if dtype == tensor.Float32 || dtype == value.exactIn {
		return value
	}
	rounded := b.onEachNumber(Step{Action: Round, Operation: int(dtype)}, value)
	rounded.exactIn = dtype
	return rounded
}

// Reduce takes Sum or Largest, or Log for a single column.
func (b *Builder) Reduce(action Action, value Value) Value {
	return b.compute(Step{Action: action, A: b.inFull(value), Width: value.Width}, 1)
}

// Pick takes one number of each row.
func (b *Builder) Pick(value Value, positions int) Value {
	return b.compute(Step{Action: Pick, A: b.inFull(value), Tensor: positions, Width: 1}, 1)
}

// Put replaces one number of each row.
func (b *Builder) Put(value Value, positions int, with Value) Value {
	copied := b.Join(value)
	b.program.Steps = append(b.program.Steps, Step{Action: Put, To: copied.place, B: with.place, Tensor: positions, Width: 1})
	return copied
}

// Join lays values side by side in a new register. Each copy may run past its end, where the next then writes.
func (b *Builder) Join(parts ...Value) Value {
	width := 0
	for _, part := range parts {
		width += part.Width
	}
	// The last must not reach the next row.
	joined := Value{Width: width, place: b.newRegister(width + vector.Lanes), isUniform: width == 1, exactIn: tensor.Float32}
	to := joined.place
	for _, part := range parts {
		step := copying(part)
		step.To = to
		b.program.Steps = append(b.program.Steps, step)
		to.Column += part.Width
	}
	return joined
}

// Product multiplies by a factor.
func (b *Builder) Product(value Value, factor int) Value {
	width := b.program.Tensors[factor].Width
	return b.compute(Step{Action: Product, A: b.inFull(value), Tensor: factor, Width: width}, width)
}

// Outer makes a result the sum over all rows of the outer product of two values.
func (b *Builder) Outer(result int, deep, wide Value) {
	step := Step{Action: Outer, A: b.inFull(deep), B: b.inFull(wide), Tensor: result, Width: wide.Width}
	b.program.Steps = append(b.program.Steps, step)
}
