// Package packed is the encoding of a quantized matrix in a .ptd. docs/reference/formats.md specifies it.
//
// The matrix is one blob, under a key of its own. So a reader that does not know the encoding finds the weight missing.
package packed

import (
	"encoding/binary"
	"errors"
	"fmt"

	"executorch_go/internal/format/numbers"
	"executorch_go/internal/system/generic"
	"executorch_go/loader"
	"executorch_go/tensor"
)

const (
	// KeyPrefix stands before the weight's own key.
	KeyPrefix = "executorch_go.packed:"
	// Block is the number of 4-bit levels that lie together: the first half in low nibbles, and the rest in high ones.
	Block = 32
	// HeaderBytes is also what the scales and the levels are aligned to.
	HeaderBytes = 64

	magic = "EGPK"
	// A blob has the lowest version whose readers would not misread it.
	matrixVersion, stackVersion = 1, 2
)

// Encoding describes a matrix whose elements are a whole number, the level, times the scale of their group.
type Encoding struct {
	Bits int
	// DType is that of the scales, and what each product is rounded to.
	DType         tensor.DType
	Rows, Columns int
	// Stacked is set if the rows are those of that many matrices, such as the experts of a layer.
	Stacked int
	// Group is the number of columns that share a scale. The last group of a row may have fewer.
	Group int
	// Origin and Checksum tell which weights were packed: the first at a glance, and the second for certain.
	Origin   Sample
	Checksum uint32
}

type header struct {
	Magic                [4]byte
	Version              uint32
	Bits                 uint8
	DType                tensor.DType
	_                    [2]byte
	Rows, Columns, Group int32
	Origin               Sample
	Checksum             uint32
	Stacked              int32
	_                    [24]byte
}

// Header is the start of the blob.
func (e Encoding) Header() []byte {
	version := uint32(matrixVersion)
	if e.Stacked > 0 {
		version = stackVersion
	}
	data, _ := binary.Append(nil, binary.LittleEndian, header{
		Magic:    [4]byte([]byte(magic)),
		Version:  version,
		Bits:     uint8(e.Bits),
		DType:    e.DType,
		Rows:     int32(e.Rows),
		Columns:  int32(e.Columns),
		Group:    int32(e.Group),
		Origin:   e.Origin,
		Checksum: e.Checksum,
		Stacked:  int32(e.Stacked),
	})
	return data
}

func readEncoding(blob loader.Range) (e Encoding, err error) {
	data := make([]byte, HeaderBytes)
	if blob.Size < HeaderBytes {
		return e, fmt.Errorf("its %d bytes are too few for a packed weight", blob.Size)
	}
	if _, err := blob.ReadAt(data, 0); err != nil {
		return e, err
	}
	var h header
	_, _ = binary.Decode(data, binary.LittleEndian, &h)
	e = Encoding{
		Bits:     int(h.Bits),
		DType:    h.DType,
		Rows:     int(h.Rows),
		Columns:  int(h.Columns),
		Group:    int(h.Group),
		Origin:   h.Origin,
		Checksum: h.Checksum,
		Stacked:  int(h.Stacked),
	}
	switch {
	case string(h.Magic[:]) != magic || h.Version == 0:
		return e, errors.New("the header of its packed weight is damaged")
	case h.Version > stackVersion:
		return e, fmt.Errorf("it is packed in version %d, and the newest that this release reads is %d; upgrade executorch_go", h.Version, stackVersion)
	case e.Bits != 4 && e.Bits != 8 || !numbers.FitsFloat32(e.DType):
		return e, fmt.Errorf("it packs %v in %d bits, which is no known encoding", e.DType, e.Bits)
	case e.Rows < 1 || e.Group < 1 || e.Group > e.Columns:
		return e, fmt.Errorf("it packs %d rows of %d columns in groups of %d", e.Rows, e.Columns, e.Group)
	case e.Stacked < 0 || (e.Stacked > 0) != (h.Version == stackVersion) || e.Rows%max(1, e.Stacked) != 0:
		return e, fmt.Errorf("it packs %d rows as %d matrices, in version %d", e.Rows, e.Stacked, h.Version)
	// The first test keeps the second from overflowing.
	case e.LevelsLayout().Bytes() > blob.Size || e.Bytes() != blob.Size:
		return e, fmt.Errorf("its %d bytes are not those of %v as %v", blob.Size, e.Layout(), e)
	}
	return e, nil
}

func (e Encoding) String() string {
	if e.Group == e.Columns {
		return fmt.Sprintf("int%d with a scale for each row", e.Bits)
	}
	return fmt.Sprintf("int%d in groups of %d", e.Bits, e.Group)
}

// Groups is the number of scales in a row.
func (e Encoding) Groups() int { return generic.DivideUp(e.Columns, e.Group) }

// LevelBytes is the length of a row of levels.
func (e Encoding) LevelBytes() int {
	if e.Bits == 8 {
		return e.Columns
	}
	return generic.RoundUp(e.Columns, Block) / 2
}

// ScaleBytes is the length of a row of scales.
func (e Encoding) ScaleBytes() int { return e.Groups() * int(e.DType.Size()) }

// Layout is that of the expanded matrix, or of the stack.
func (e Encoding) Layout() tensor.Layout {
	if e.Stacked > 0 {
		return tensor.Contiguous(e.DType, int64(e.Stacked), int64(e.Rows/e.Stacked), int64(e.Columns))
	}
	return tensor.Contiguous(e.DType, int64(e.Rows), int64(e.Columns))
}

// ScalesLayout describes what follows the header.
func (e Encoding) ScalesLayout() tensor.Layout {
	return tensor.Contiguous(e.DType, int64(e.Rows), int64(e.Groups()))
}

// LevelsLayout describes the end of the blob.
func (e Encoding) LevelsLayout() tensor.Layout {
	return tensor.Contiguous(tensor.Int8, int64(e.Rows), int64(e.LevelBytes()))
}

// LevelsOffset is where the levels start in the blob.
func (e Encoding) LevelsOffset() int64 {
	return HeaderBytes + generic.RoundUp(e.ScalesLayout().Bytes(), HeaderBytes)
}

// Bytes is the length of the blob.
func (e Encoding) Bytes() int64 { return e.LevelsOffset() + e.LevelsLayout().Bytes() }

// StoreLevels writes one row. Its levels must be padded with zeros to whole blocks.
func (e Encoding) StoreLevels(stored []byte, levels []float32) {
	if e.Bits == 8 {
		for column, level := range levels[:e.Columns] {
			stored[column] = byte(int8(level))
		}
		return
	}
	for position := range e.LevelBytes() {
		column := position/(Block/2)*Block + position%(Block/2)
		stored[position] = byte(int8(levels[column]))&0xf | byte(int8(levels[column+Block/2]))<<4
	}
}

// loadLevels is the inverse of StoreLevels.
func (e Encoding) loadLevels(levels []float32, stored []byte) {
	for position, bits := range stored {
		if e.Bits == 8 {
			levels[position] = float32(int8(bits))
			continue
		}
		column := position/(Block/2)*Block + position%(Block/2)
		levels[column] = float32(int8(bits<<4) >> 4)
		levels[column+Block/2] = float32(int8(bits) >> 4)
	}
}

// NewRow is memory for the numbers of one row, in whole blocks.
func (e Encoding) NewRow() []float32 { return make([]float32, generic.RoundUp(e.Columns, Block)) }

// GroupIn is the part of a row that has one scale.
func (e Encoding) GroupIn(row []float32, group int) []float32 {
	return row[group*e.Group : min((group+1)*e.Group, e.Columns)]
}

// Scale turns a row of levels into the matrix's elements.
func (e Encoding) Scale(row, scales []float32) {
	for group, scale := range scales {
		levels := e.GroupIn(row, group)
		for i := range levels {
			levels[i] *= scale
		}
	}
	numbers.RoundAll(row, e.DType)
}
