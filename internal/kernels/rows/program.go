// Package rows runs a short program over each row of some tensors, so that a run of operators takes one pass
// over memory. The program works on a few rows at a time, in registers that stay in cache.
package rows

import (
	"fmt"
	"strings"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
)

// Name is the kernel's name in a plan.
const Name = "rows"

// Program is a kernel. A Builder makes one.
type Program struct {
	// Tensors describes the operands, and then the results.
	Tensors []Tensor `json:"tensors"`
	// Registers has the width of each.
	Registers []int            `json:"registers"`
	Numbers   []kernels.Number `json:"numbers,omitempty"`
	Steps     []Step           `json:"steps"`
	// If RowsPerToken is not 0, an operand before those of Tensors says which tokens are live. The rows are then
	// ordered by sequence, by anything such as the head, by position, and last by that many for each.
	RowsPerToken int `json:"rows_per_token,omitempty"`
}

// Role says how a program treats a tensor.
type Role string

// The roles. The rows of a tensor are all its dimensions but the last.
const (
	// EachRow has a row for each that the program runs on.
	EachRow Role = "each"
	// OneRow stands for every row.
	OneRow Role = "one"
	// Positions has an int64 for each row, which is a column of a register that is Depth wide.
	Positions Role = "positions"
	// Factor is a matrix of Depth rows, by which each row is multiplied.
	Factor Role = "factor"
	// Total is a result of Depth rows, to which each row adds. TurnedTotal is stored transposed.
	Total       Role = "total"
	TurnedTotal Role = "turned total"
)

// Tensor is an operand or a result.
type Tensor struct {
	Role  Role `json:"role"`
	Width int  `json:"width"`
	Depth int  `json:"depth,omitempty"`
}

// Action is what a step does.
type Action string

// The actions, which set To unless they say otherwise.
const (
	// Load reads the step's tensor, and Store writes A to it.
	Load  Action = "load"
	Store Action = "store"
	// ByElement, ByRow and Apply do the vector operation that Operation numbers.
	ByElement Action = "by element"
	ByRow     Action = "by row"
	Apply     Action = "apply"
	// Round gives A in the dtype that Operation numbers.
	Round Action = "round"
	// Sum, Largest, Log and Pick give one number for each row. Log takes one too, and Pick takes A's at the positions.
	Sum     Action = "sum"
	Largest Action = "largest"
	Log     Action = "log"
	Pick    Action = "pick"
	// Put writes the first number of B's row at the positions, and leaves the rest of To.
	Put Action = "put"
	// Product multiplies A by the step's factor.
	Product Action = "product"
	// Outer adds the transpose of A times B to the step's total.
	Outer Action = "outer"
)

// Step is one action on Width columns.
type Step struct {
	Action    Action `json:"action"`
	Operation int    `json:"operation,omitempty"`
	To        Place  `json:"to,omitzero"`
	A         Place  `json:"a,omitzero"`
	B         Place  `json:"b,omitzero"`
	Width     int    `json:"width"`
	Tensor    int    `json:"tensor,omitempty"`
}

// Place is a register from some column on, or one of the program's numbers. Its zero value is nowhere.
type Place struct {
	// Register and Number count from 1.
	Register int `json:"register,omitempty"`
	Column   int `json:"column,omitempty"`
	Number   int `json:"number,omitempty"`
}

func (p *Program) String() string {
	counts := map[Action]int{}
	for _, step := range p.Steps {
		counts[step.Action]++
	}
	parts := []string{fmt.Sprintf("%d steps", len(p.Steps))}
	if products := counts[Product] + counts[Outer]; products > 0 {
		parts = append(parts, fmt.Sprintf("products: %d", products))
	}
	if p.RowsPerToken > 0 {
		parts = append(parts, "live tokens")
	}
	return strings.Join(parts, ", ")
}

// passOperations is what a product does in the time that a step takes for one number.
const passOperations = 16

// rowOperations is the work for one row.
func (p *Program) rowOperations() (operations int) {
	for _, step := range p.Steps {
		operations += passOperations * vector.Padded(step.Width)
		if step.Action == Product || step.Action == Outer {
			operations += 2 * p.Tensors[step.Tensor].Depth * vector.Padded(step.Width)
		}
	}
	return operations
}

// Effort implements kernels.Kernel.
func (p *Program) Effort(shapes [][]int64) kernels.Effort {
	const floatBytes = 4
	if p.RowsPerToken > 0 {
		shapes = shapes[1:]
	}
	rows := int64(1)
	var effort kernels.Effort
	for number, declared := range p.Tensors {
		bytes := int64(floatBytes * declared.Depth * vector.Padded(declared.Width))
		switch declared.Role {
		case EachRow:
			rows = 1
			for _, size := range shapes[number][:max(0, len(shapes[number])-1)] {
				rows *= size
			}
		case Factor:
			effort.SharedBytes += bytes
		case Total, TurnedTotal:
			effort.SharedBytes += bytes
			effort.ThreadBytes += bytes
		}
	}
	effort.Operations = float64(rows) * float64(p.rowOperations())
	effort.ThreadBytes += int64(floatBytes * p.blockRows() * p.registerColumns())
	return effort
}

// HasRows reports whether some tensor says how many rows there are. A program cannot run otherwise.
func (p *Program) HasRows() bool { return p.hasRole(EachRow) }
