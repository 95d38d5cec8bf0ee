//go:build unix

package matmul

import (
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"executorch_go/fault"
	"executorch_go/internal/fixtures/operands"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
	"executorch_go/tensor"
)

func TestMain(m *testing.M) { operands.RunOnEachISA(m) }

// fenced returns memory that ends where an unreadable page starts, and so begins at any alignment.
func fenced(t testing.TB, size int) []byte {
	page := os.Getpagesize()
	usable := generic.RoundUp(size, page)
	memory, err := unix.Mmap(-1, 0, usable+page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err == nil {
		err = unix.Mprotect(memory[usable:], unix.PROT_NONE)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	return memory[usable-size : usable]
}

func fencedFloats(t testing.TB, random *rand.Rand, count int) []float32 {
	floats := system.SliceAt[float32](system.AddressOf(fenced(t, 4*count)), int64(count))
	for i := range floats {
		floats[i] = random.Float32()*2 - 1
	}
	return floats
}

// randomWeight also returns the values, decoded without the package's help.
func randomWeight(t testing.TB, random *rand.Rand, dtype tensor.DType, rows, columns, misalign int) (Weight, []float64) {
	size := rows * columns * int(dtype.Size())
	w, values := Weight{fenced(t, size+misalign)[:size], dtype, rows, columns}, make([]float64, rows*columns)
	for i := range values {
		sign, exponent, fraction := random.IntN(2), -1-random.IntN(4), random.IntN(128)
		values[i] = math.Ldexp(float64((1-2*sign)*(128+fraction)), exponent-7)
		switch bits := math.Float32bits(float32(values[i])); dtype {
		case tensor.Float16:
			binary.LittleEndian.PutUint16(w.Data[2*i:], uint16(sign<<15|(exponent+15)<<10|fraction<<3))
		case tensor.BFloat16:
			binary.LittleEndian.PutUint16(w.Data[2*i:], uint16(bits>>16))
		default:
			binary.LittleEndian.PutUint32(w.Data[4*i:], bits)
		}
	}
	return w, values
}

func checkProduct(t *testing.T, random *rand.Rand, dtype tensor.DType, rows, depth, width int, transposed bool) {
	t.Helper()
	multiply, shape, steps := Multiply, [2]int{depth, width}, [2]int{width, 1}
	if transposed {
		multiply, shape, steps = MultiplyTransposed, [2]int{width, depth}, [2]int{1, depth}
	}
	w, values := randomWeight(t, random, dtype, shape[0], shape[1], max(random.IntN(6)-2, 0))
	x, y, again := fencedFloats(t, random, rows*depth), fencedFloats(t, random, rows*width), make([]float32, rows*width)
	if err := errors.Join(multiply(y, x, rows, w, Goroutines(1)), multiply(again, x, rows, w, Goroutines(3))); err != nil {
		t.Fatal(err)
	}
	if !slices.Equal(y, again) {
		t.Fatalf("%d×%d×%d: the result depends on the threads", rows, depth, width)
	}
	for i, got := range y {
		want := 0.0
		for k := range depth {
			want += float64(x[i/width*depth+k]) * values[k*steps[0]+i%width*steps[1]]
		}
		if !(math.Abs(float64(got)-want) <= 1e-5*math.Sqrt(float64(depth))) {
			t.Fatalf("%d×%d×%d: element %d is %v, want %v", rows, depth, width, i, got, want)
		}
	}
}

func TestEveryEdgeStaysInsideItsOperands(t *testing.T) {
	const widestTile = 64
	random := rand.New(rand.NewPCG(1, 2))
	for _, dtype := range []tensor.DType{tensor.Float32, tensor.Float16, tensor.BFloat16} {
		for _, transposed := range []bool{true, false} {
			for tail := range widestTile + 2 {
				checkProduct(t, random, dtype, random.IntN(14), tail, widestTile+random.IntN(9), transposed)
				checkProduct(t, random, dtype, 1+tail%13, 16+random.IntN(30), tail, transposed)
			}
			for _, s := range [][3]int{{4, 2100, 69}, {3, 35, 4200}, {40, 70, 530}, {70, 9, 65}, {1, 8300, 65}} {
				checkProduct(t, random, dtype, s[0], s[1], s[2], transposed)
			}
		}
	}
}

func TestFaultsAndMisfitsAreErrors(t *testing.T) {
	w := Weight{fenced(t, 4*256*256), tensor.Float32, 256, 256}
	x, y := make([]float32, 256), make([]float32, 256)
	if err := Multiply(y, x[1:], 1, w, Goroutines(2)); !errors.Is(err, fault.InvalidArgument) {
		t.Errorf("a short x: %v", err)
	}
	if err := unix.Mprotect(w.Data, unix.PROT_NONE); err != nil {
		t.Fatal(err)
	}
	// The weight lies in no file, so none is blamed.
	if err := MultiplyTransposed(y, x, 1, w, Goroutines(2)); !errors.Is(err, fault.Internal) {
		t.Errorf("an unreadable weight: %v", err)
	}
}
