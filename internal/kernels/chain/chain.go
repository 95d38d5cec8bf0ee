// Package chain runs several kernels, and the views between them, in one call. With small tensors, a call from Python
// costs more than its arithmetic.
package chain

import (
	"fmt"
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/attention"
	"executorch_go/internal/kernels/rows"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/parallel"
	"executorch_go/tensor"
)

// Name is the kernel's name in a plan.
const Name = "chain"

// Chain is a kernel. Its links name tensors by their places in Tensors.
type Chain struct {
	Tensors []Declared `json:"tensors"`
	// Given has the places of the operands, and then of the results.
	Given []int  `json:"given"`
	Links []Link `json:"links"`
}

// Declared is a tensor. Its strides matter only if the chain allocates it.
type Declared struct {
	DType   uint8 `json:"dtype"`
	Sizes   []int `json:"sizes"`
	Strides []int `json:"strides"`
}

// Link is a kernel or a view, whichever is set. With none it copies its argument.
type Link struct {
	Args    []int `json:"args"`
	Results []int `json:"results"`

	Attention *attention.Kernel `json:"attention,omitempty"`
	Rows      *rows.Program     `json:"rows,omitempty"`
	Reshapes  bool              `json:"reshapes,omitempty"`
	Expands   bool              `json:"expands,omitempty"`
	Order     []int64           `json:"order,omitempty"`
	// With a second argument, the result is a copy of the first that has the second in this slice.
	Slice *Slice `json:"slice,omitempty"`
}

// Kernel is nil for a link that only rearranges.
func (l *Link) Kernel() kernels.Kernel {
	switch {
	case l.Attention != nil:
		return l.Attention
	case l.Rows != nil:
		return l.Rows
	default:
		return nil
	}
}

func (c *Chain) String() string { return fmt.Sprintf("%d links", len(c.Links)) }

func (d Declared) bytes() int {
	bytes := int(tensor.DType(d.DType).Size())
	for _, size := range d.Sizes {
		bytes *= size
	}
	return bytes
}

// Effort implements kernels.Kernel. Its tensors are too small for their kernels' own memory to matter.
func (c *Chain) Effort([][]int64) (effort kernels.Effort) {
	const operationsPerByte = 16
	for _, link := range c.Links {
		for _, result := range link.Results {
			if link.Kernel() != nil {
				effort.SharedBytes += int64(c.Tensors[result].bytes())
			}
		}
	}
	effort.Operations = float64(operationsPerByte * effort.SharedBytes)
	return effort
}

// job is one run. A tensor has no data until it is given or made.
type job struct {
	*Chain
	tensors []kernels.Tensor
	space   *vector.Space
	team    parallel.Team
}

// Run implements kernels.Kernel.
func (c *Chain) Run(given []kernels.Tensor, team parallel.Team) error {
	j := job{Chain: c, tensors: make([]kernels.Tensor, len(c.Tensors)), space: vector.NewSpace(), team: team}
	defer j.space.Release()
	for position, place := range c.Given {
		t, declared := given[position], c.Tensors[place]
		if len(t.Data) == 0 || t.DType != tensor.DType(declared.DType) || !slices.Equal(t.Sizes, declared.Sizes) {
			return kernels.ErrMisfit
		}
		j.tensors[place] = t
	}
	for number := range c.Links {
		if err := j.run(&c.Links[number]); err != nil {
			return err
		}
	}
	return nil
}

func (j *job) run(link *Link) error {
	kernel := link.Kernel()
	if kernel == nil {
		j.rearrange(link)
		return nil
	}
	tensors := make([]kernels.Tensor, 0, len(link.Args)+len(link.Results))
	for _, place := range link.Args {
		tensors = append(tensors, j.tensors[place])
	}
	for _, place := range link.Results {
		tensors = append(tensors, j.allocated(place))
	}
	return kernel.Run(tensors, j.team)
}

func (j *job) allocated(place int) kernels.Tensor {
	if declared := j.Tensors[place]; j.tensors[place].Data == nil {
		j.tensors[place] = kernels.Tensor{
			Data:    j.space.Bytes(declared.bytes()),
			DType:   tensor.DType(declared.DType),
			Sizes:   declared.Sizes,
			Strides: declared.Strides,
		}
	}
	return j.tensors[place]
}
