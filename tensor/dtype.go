// Package tensor describes how a tensor's elements lie in memory.
package tensor

import (
	"fmt"
	"strings"
)

// DType is an element type, in PyTorch's numbering.
type DType int8

// The element types that this module treats specially.
const (
	Uint8    DType = 0
	Int64    DType = 4
	Float16  DType = 5
	Float32  DType = 6
	Bool     DType = 11
	BFloat16 DType = 15
)

var dtypes = [...]struct {
	name string
	size int64
}{
	{"uint8", 1}, {"int8", 1}, {"int16", 2}, {"int32", 4}, {"int64", 8},
	{"float16", 2}, {"float32", 4}, {"float64", 8}, {"complex32", 4}, {"complex64", 8},
	{"complex128", 16}, {"bool", 1}, {"qint8", 1}, {"quint8", 1}, {"qint32", 4},
	{"bfloat16", 2}, {"quint4x2", 1}, {"quint2x4", 1}, {"bits1x8", 1}, {"bits2x4", 1},
	{"bits4x2", 1}, {"bits8", 1}, {"bits16", 2}, {"float8_e5m2", 1}, {"float8_e4m3fn", 1},
	{"float8_e5m2fnuz", 1}, {"float8_e4m3fnuz", 1}, {"uint16", 2}, {"uint32", 4}, {"uint64", 8},
}

// Valid reports whether the file formats define this type.
func (d DType) Valid() bool { return d >= 0 && int(d) < len(dtypes) }

// IsIntegral reports whether a valid type holds whole numbers or truth values.
func (d DType) IsIntegral() bool {
	return !strings.Contains(dtypes[d].name, "float") && !strings.Contains(dtypes[d].name, "complex")
}

// Size is the number of bytes in one element of a valid type.
func (d DType) Size() int64 { return dtypes[d].size }

// String is PyTorch's name for the type.
func (d DType) String() string {
	if !d.Valid() {
		return fmt.Sprintf("dtype %d", int8(d))
	}
	return dtypes[d].name
}

// MarshalText writes the type's name.
func (d DType) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText reads a name that String gives.
func (d *DType) UnmarshalText(name []byte) error {
	for code, known := range dtypes {
		if known.name == string(name) {
			*d = DType(code)
			return nil
		}
	}
	return fmt.Errorf("ExecuTorch's formats have no dtype %q", name)
}
