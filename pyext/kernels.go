package pyext

import (
	"encoding/json"
	"errors"

	"executorch_go/fault"
	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/attention"
	"executorch_go/internal/kernels/chain"
	"executorch_go/internal/kernels/product"
	"executorch_go/internal/kernels/rows"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system"
	"executorch_go/pyext/internal/openmp"
	"executorch_go/tensor"
)

var newKernel = map[string]func() kernels.Runner{
	attention.Name:           func() kernels.Runner { return &attention.Kernel{} },
	attention.ReachName:      func() kernels.Runner { return &attention.Reach{} },
	chain.Name:               func() kernels.Runner { return &chain.Chain{} },
	product.Name:             func() kernels.Runner { return &product.Kernel{} },
	product.ExpansionName:    func() kernels.Runner { return &product.Expansion{} },
	product.QuantizationName: func() kernels.Runner { return &product.Quantization{} },
	product.RescalingName:    func() kernels.Runner { return &product.Rescaling{} },
	rows.Name:                func() kernels.Runner { return &rows.Program{} },
}

// CapISA is Python's first call, since Go sees only the environment that the process began with.
func (api) CapISA(name string) error {
	err := system.CapISA(name)
	vector.Use(system.ThisProcessor.ISA)
	return err
}

// InstructionSet names the one that plans use our kernels with. It is empty if they use none.
func (api) InstructionSet() string {
	if !system.ThisProcessor.RunsKernels {
		return ""
	}
	return system.ThisProcessor.ISA.String()
}

// GainsFromInt8 says whether this processor multiplies faster in it.
func (api) GainsFromInt8() bool { return system.ThisProcessor.GainsFromInt8() }

// ChoosePackedProduct is for a product outside any plan.
func (api) ChoosePackedProduct(dtype tensor.DType) product.Choice {
	return product.Choose(system.ThisProcessor, product.Factors{DType: dtype, IsPacked: true})
}

// OpenKernel makes a kernel of the settings that a plan has for it.
func (api) OpenKernel(into handle, name, settings string) error {
	kernel := newKernel[name]()
	if err := json.Unmarshal([]byte(settings), kernel); err != nil {
		return fault.InvalidArgument.Errorf("%w", err)
	}
	into.hold(kernel)
	return nil
}

// RunKernel reports whether the kernel took the tensors. Since a step calls it many times, they come as int64 words
// and not as a message: for each its address, its dtype's code, its rank, its sizes and its strides.
func (api) RunKernel(kernel kernels.Runner, words uintptr, count int64, openmpEntry uintptr, threads int) (bool, error) {
	err := kernel.Run(tensorsIn(system.SliceAt[int64](words, count)), openmp.Team(openmpEntry, threads))
	if errors.Is(err, kernels.ErrMisfit) {
		return false, nil
	}
	return true, err
}

func tensorsIn(words []int64) []kernels.Tensor {
	const head = 3
	tensors := make([]kernels.Tensor, 0, len(words)/(head+2))
	numbers := make([]int, len(words))
	for position, word := range words {
		numbers[position] = int(word)
	}
	for len(numbers) > 0 {
		address, dtype, rank := uintptr(numbers[0]), tensor.DType(numbers[1]), numbers[2]
		t := kernels.Tensor{DType: dtype, Sizes: numbers[head : head+rank], Strides: numbers[head+rank : head+2*rank]}
		span := 1
		for dim, size := range t.Sizes {
			span += (size - 1) * t.Strides[dim]
			if size == 0 {
				address = 0
			}
		}
		if address != 0 {
			t.Data = system.SliceAt[byte](address, int64(span)*dtype.Size())
		}
		tensors = append(tensors, t)
		numbers = numbers[head+2*rank:]
	}
	return tensors
}
