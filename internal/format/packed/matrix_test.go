package packed

import (
	"bytes"
	"slices"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/format/numbers"
	"executorch_go/loader"
	"executorch_go/tensor"
)

// example has the levels -8, -7, ... in each row, and the scales 1, 2, ... over all rows.
func example() (blob, expanded []byte) {
	e := Encoding{Bits: 4, DType: tensor.BFloat16, Rows: 3, Columns: 40, Group: 32}
	blob = append(e.Header(), make([]byte, e.Bytes()-HeaderBytes)...)
	numbers.Narrow(blob[HeaderBytes:], []float32{1, 2, 3, 4, 5, 6}, e.DType)
	var elements []float32
	for row := range e.Rows {
		levels := e.NewRow()
		for column := range e.Columns {
			levels[column] = float32(column%16 - 8)
			elements = append(elements, levels[column]*float32(1+2*row+column/32))
		}
		e.StoreLevels(blob[int(e.LevelsOffset())+row*e.LevelBytes():], levels)
	}
	expanded = make([]byte, e.Layout().Bytes())
	numbers.Narrow(expanded, elements, e.DType)
	return blob, expanded
}

func open(blob []byte) (*Matrix, error) { return Open(loader.Whole(loader.FromBytes("blob", blob))) }

func TestAnyRangeOfTheElementsCanBeRead(t *testing.T) {
	blob, expanded := example()
	m := fixtures.Must(open(blob))
	for start := 0; start <= len(expanded); start += 7 {
		for end := start; end <= len(expanded); end += 11 {
			part := make([]byte, end-start)
			if err := m.LoadInto(int64(start), part); err != nil || !bytes.Equal(part, expanded[start:end]) {
				t.Fatalf("bytes %d to %d are %v: %v", start, end, part, err)
			}
		}
	}
	if m.LoadInto(1, slices.Clone(expanded)) == nil {
		t.Error("a read past the end succeeded")
	}
}

// FuzzOpen accepts a refusal, or a matrix that can be read whole.
func FuzzOpen(f *testing.F) {
	blob, _ := example()
	f.Add(blob)
	f.Fuzz(func(t *testing.T, blob []byte) {
		if m, err := open(blob); err == nil {
			fixtures.Must(m.Load(0, m.Size())).Free()
			if m.Size() > 8*int64(len(blob)) {
				t.Fatalf("%d bytes expand to %d", len(blob), m.Size())
			}
		}
	})
}
