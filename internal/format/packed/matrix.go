package packed

import (
	"executorch_go/internal/format/numbers"
	"executorch_go/loader"
)

// Matrix is a verified blob. As a loader it gives the expanded elements, so all that reads a tensor can read it.
type Matrix struct {
	loader.Loader
	Encoding
	Blob loader.Range
}

// Open reads only the header.
func Open(blob loader.Range) (*Matrix, error) {
	encoding, err := readEncoding(blob)
	if err != nil {
		return nil, err
	}
	m := &Matrix{Encoding: encoding, Blob: blob}
	rows := Rows{Length: encoding.Columns * int(encoding.DType.Size()), NewMaker: m.newExpander}
	m.Loader = loader.FromReader(blob.Source.Name(), rows, encoding.Layout().Bytes())
	return m, nil
}

// At returns the matrix that a tensor's bytes are expanded from, or nil if they are stored as they are.
func At(data loader.Range) *Matrix {
	m, _ := data.Source.(*Matrix)
	return m
}

// Scales is where those are stored.
func (m *Matrix) Scales() loader.Range {
	part, _ := m.Blob.Part(HeaderBytes, uint64(m.ScalesLayout().Bytes()))
	return part
}

// Levels is where those are stored.
func (m *Matrix) Levels() loader.Range {
	part, _ := m.Blob.Part(uint64(m.LevelsOffset()), uint64(m.LevelsLayout().Bytes()))
	return part
}

func (m *Matrix) newExpander() RowMaker {
	storedScales, storedLevels := make([]byte, m.ScaleBytes()), make([]byte, m.LevelBytes())
	scales, values := make([]float32, m.Groups()), m.NewRow()
	allScales, allLevels := m.Scales(), m.Levels()
	return func(dst []byte, row int) error {
		if _, err := allScales.ReadAt(storedScales, int64(row*len(storedScales))); err != nil {
			return err
		}
		if _, err := allLevels.ReadAt(storedLevels, int64(row*len(storedLevels))); err != nil {
			return err
		}
		numbers.Widen(scales, storedScales, m.DType)
		m.loadLevels(values, storedLevels)
		m.Scale(values, scales)
		numbers.Narrow(dst, values[:m.Columns], m.DType)
		return nil
	}
}
