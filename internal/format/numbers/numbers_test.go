package numbers

import (
	"encoding/binary"
	"math"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/loader"
	"executorch_go/tensor"
)

func stored(element any) loader.Range {
	return loader.Whole(loader.FromBytes("element", fixtures.Must(binary.Append(nil, binary.LittleEndian, element))))
}

func TestFirstDecodesEachDType(t *testing.T) {
	for _, c := range []struct {
		dtype   tensor.DType
		element any
		want    float64
	}{
		{tensor.Float16, uint16(0xc100), -2.5},
		{tensor.Float16, uint16(0x7bff), 65504},
		{tensor.Float16, uint16(0x0001), 0x1p-24},
		{tensor.BFloat16, uint16(0x4020), 2.5},
		{tensor.Float32, float32(0.75), 0.75},
		{tensor.Float64, 0.1, 0.1},
		{tensor.Int64, int64(-3), -3},
	} {
		if got := fixtures.Must(First(stored(c.element), c.dtype)); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestRoundsToAcceptsOnlyTheNearestNumber(t *testing.T) {
	// 0.1 lies between 0x3dcc and 0x3dcd, and nearer the second.
	for bits, want := range map[uint16]bool{0x3dcc: false, 0x3dcd: true, 0x3dce: false} {
		if got := fixtures.Must(RoundsTo(stored(float32(0.1)), tensor.Float32, stored(bits), tensor.BFloat16)); got != want {
			t.Errorf("%#x: got %v", bits, got)
		}
	}
}

func TestRound(t *testing.T) {
	cases := []struct {
		dtype        tensor.DType
		number, want float64
	}{
		{dtype: tensor.BFloat16, number: 0.1, want: 0.10009765625},
		{dtype: tensor.BFloat16, number: 257, want: 256},
		{dtype: tensor.BFloat16, number: -math.MaxFloat32, want: math.Inf(-1)},
		{dtype: tensor.Float16, number: 65519, want: 65504},
		{dtype: tensor.Float16, number: 65520, want: math.Inf(1)},
		{dtype: tensor.Float16, number: 0x1.8p-24, want: 0x1p-23},
		{dtype: tensor.Float32, number: 0.1, want: float64(float32(0.1))},
		{dtype: tensor.Float64, number: 0.1, want: 0.1},
	}
	for _, c := range cases {
		if got := Round(c.number, c.dtype); got != c.want {
			t.Errorf("%v in %v is %v, not %v", c.number, c.dtype, got, c.want)
		}
	}
}
