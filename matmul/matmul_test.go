//go:build unix

package matmul

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"executorch_go/fault"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
	"executorch_go/tensor"
)

var dtypes = []tensor.DType{tensor.Float32, tensor.Float16, tensor.BFloat16}

// fenced returns memory that ends where an unreadable page starts, and so begins at any alignment.
func fenced(t testing.TB, size int) []byte {
	page := os.Getpagesize()
	usable := generic.DivideUp(size, page) * page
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

func checkProduct(t *testing.T, random *rand.Rand, set *instructionSet, dtype tensor.DType, rows, depth, width int, transposed bool) {
	t.Helper()
	shape, steps := [2]int{depth, width}, [2]int{width, 1}
	if transposed {
		shape, steps = [2]int{width, depth}, [2]int{1, depth}
	}
	w, values := randomWeight(t, random, dtype, shape[0], shape[1], max(random.IntN(6)-2, 0))
	x, y, again := fencedFloats(t, random, rows*depth), fencedFloats(t, random, rows*width), make([]float32, rows*width)
	if err := errors.Join(multiply(set, y, x, rows, w, transposed, Goroutines(1)), multiply(set, again, x, rows, w, transposed, Goroutines(3))); err != nil {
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

func TestAgainstReference(t *testing.T) {
	if active == nil {
		t.Skip("no kernels for this processor")
	}
	for _, set := range supported() {
		for _, dtype := range dtypes {
			for _, transposed := range []bool{true, false} {
				t.Run(fmt.Sprint(set.name, " ", dtype, " ", transposed), func(t *testing.T) {
					random := rand.New(rand.NewPCG(1, 2))
					for tail := range 2*tileVectors*set.lanes + 1 {
						checkProduct(t, random, set, dtype, random.IntN(14), tail, 64+random.IntN(9), transposed)
						checkProduct(t, random, set, dtype, 1+tail%13, 16+random.IntN(30), tail, transposed)
					}
					for _, s := range [][3]int{{10, 2100, 133}, {3, 35, 4200}, {150, 70, 530}, {2, 8300, 65}} {
						checkProduct(t, random, set, dtype, s[0], s[1], s[2], transposed)
					}
				})
			}
		}
	}
}

func TestFaultsAndMisfitsAreErrors(t *testing.T) {
	if active == nil {
		t.Skip("no kernels for this processor")
	}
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

func BenchmarkProducts(b *testing.B) {
	const outputs, inputs = 16384, 3072
	random := rand.New(rand.NewPCG(1, 2))
	for _, dtype := range []tensor.DType{tensor.Float32, tensor.BFloat16} {
		w, _ := randomWeight(b, random, dtype, outputs, inputs, 0)
		for _, set := range supported() {
			for _, rows := range []int{10, 64, 512} {
				narrow, wide := fencedFloats(b, random, rows*inputs), fencedFloats(b, random, rows*outputs)
				for name, operands := range map[string][2][]float32{"forward": {make([]float32, len(wide)), narrow}, "backward": {make([]float32, len(narrow)), wide}} {
					b.Run(fmt.Sprint(dtype, "/", set.name, "/", rows, "/", name), func(b *testing.B) {
						for b.Loop() {
							_ = multiply(set, operands[0], operands[1], rows, w, name == "forward", Goroutines(2))
						}
						b.ReportMetric(2e-9*outputs*inputs*float64(rows*b.N)/b.Elapsed().Seconds(), "GFLOP/s")
					})
				}
			}
		}
	}
}
