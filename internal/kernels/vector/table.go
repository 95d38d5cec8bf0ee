package vector

import (
	"executorch_go/internal/system"
	"executorch_go/tensor"
)

//go:generate go run ./generate -out routines_amd64.s -stubs routines_amd64.go -pkg vector

// The routines take addresses, and strides in bytes. Their twins say what each does.
type (
	routine          func(y, a, b *byte, yStride, aStride, bStride, rows, columns int)
	transposeRoutine func(y, a *byte, yStride, aStride, blocks int)
	rescaleRoutine   func(y, a, b, starts, scales *byte, yStride, aStride, bStride, rows, columns int)
	gemmRoutine      func(y, a, b *byte, yStride, aStride, aStep, bStride, depth int, adds bool)
	dotRoutine       func(x, w *byte, wStride, vectors int, y *byte, yStride int, aheadA, aheadB uintptr)
	axpyRoutine      func(x, w *byte, wStride, depth int, y *byte, yStride, tiles, ahead int)
	packedRoutine    func(y, x, levels, scales, zeros, tables *byte, yStride, xStride, levelStride, scaleStride, scaleStep,
		zeroStride, zeroStep, leaps, firstBlocks, groupBlocks, blocks, rows, ahead int)
)

// geometry is what the registers of an instruction set hold.
type geometry struct {
	lanes int
	// gemmVectors is the width of the widest GEMM tile, and gemvRows the height of the tallest GEMV tile.
	gemmVectors, gemvRows int
}

// table has the routines of one instruction set.
type table struct {
	geometry
	byElement, byRow     [binaryCount]routine
	unary                [unaryCount]routine
	sum, largest         routine
	transpose            transposeRoutine
	pairRows             routine
	interleave           routine
	signAndRotate        routine
	rotateAndMeasure     routine
	rescale, addRescaled rescaleRoutine
	toLevels             [wordFormCount]routine
	// gemm has a routine for each number of rows, and then of vectors, from 1.
	gemm [arithmeticCount][gemmRows][]gemmRoutine
	// int8 is the fastest arithmetic for levels.
	int8 Arithmetic
	// floats has the routines for matrices of each dtype.
	floats map[tensor.DType]*floatRoutines
}

type floatRoutines struct {
	widen, narrow routine
	// dot and axpy have a routine for each number of rows of x, from 1.
	dot  []dotRoutine
	axpy []axpyRoutine
	// int4 and int8 read a packed matrix whose scales have the dtype.
	int4, int8 packedRoutines
}

type packedRoutines struct{ expand, dot1, dot4 packedRoutine }

// Each table starts as the twins, and its assembly replaces some or all of them.
var tables = map[system.ISA]func() *table{
	system.Portable: func() *table { return twins(geometry{lanes: 4, gemmVectors: 4, gemvRows: 4}) },
}

var active *table

func init() {
	addAssembly()
	Use(system.ThisProcessor.ISA)
}

// Use selects an instruction set that the processor has. Nothing else may use the package meanwhile.
func Use(isa system.ISA) { active = tables[isa]() }

// EachISA runs a test with every instruction set of this processor.
func EachISA(test func(system.ISA)) {
	defer Use(system.ThisProcessor.ISA)
	for _, isa := range system.ThisProcessor.ISA.AndBelow() {
		Use(isa)
		test(isa)
	}
}
