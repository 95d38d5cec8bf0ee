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
	Int8     DType = 1
	Int32    DType = 3
	Int64    DType = 4
	Float16  DType = 5
	Float32  DType = 6
	Float64  DType = 7
	Bool     DType = 11
	BFloat16 DType = 15
)

// dtypes is in the order of the codes.
var dtypes = [...]struct {
	name, executorchName string
	size                 int64
}{
	{"uint8", "Byte", 1},
	{"int8", "Char", 1},
	{"int16", "Short", 2},
	{"int32", "Int", 4},
	{"int64", "Long", 8},
	{"float16", "Half", 2},
	{"float32", "Float", 4},
	{"float64", "Double", 8},
	{"complex32", "ComplexHalf", 4},
	{"complex64", "ComplexFloat", 8},
	{"complex128", "ComplexDouble", 16},
	{"bool", "Bool", 1},
	{"qint8", "QInt8", 1},
	{"quint8", "QUInt8", 1},
	{"qint32", "QInt32", 4},
	{"bfloat16", "BFloat16", 2},
	{"quint4x2", "QUInt4x2", 1},
	{"quint2x4", "QUInt2x4", 1},
	{"bits1x8", "Bits1x8", 1},
	{"bits2x4", "Bits2x4", 1},
	{"bits4x2", "Bits4x2", 1},
	{"bits8", "Bits8", 1},
	{"bits16", "Bits16", 2},
	{"float8_e5m2", "Float8_e5m2", 1},
	{"float8_e4m3fn", "Float8_e4m3fn", 1},
	{"float8_e5m2fnuz", "Float8_e5m2fnuz", 1},
	{"float8_e4m3fnuz", "Float8_e4m3fnuz", 1},
	{"uint16", "UInt16", 2},
	{"uint32", "UInt32", 4},
	{"uint64", "UInt64", 8},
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

// ExecuTorchName is ExecuTorch's name for a valid type, such as "Half".
func (d DType) ExecuTorchName() string { return dtypes[d].executorchName }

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
