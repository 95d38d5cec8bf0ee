// Package container tells file formats apart, and holds the checks that the readers of all of them share.
package container

import (
	"fmt"
	"math"

	"executorch_go/fault"
	"executorch_go/internal/system/guard"
	"executorch_go/loader"
)

// Identify returns a file's kind and its first bytes, padded with zeros.
func Identify(file loader.Range) (Kind, []byte, error) {
	var head Head
	if _, err := file.ReadAt(head[:min(int64(len(head)), file.Size)], 0); err != nil {
		return "", nil, err
	}
	return KindOf(head, file.Size), head[:], nil
}

// Expect is Identify for a file that must be of one kind.
func Expect(file loader.Range, want Kind) ([]byte, error) {
	kind, head, err := Identify(file)
	if err == nil && kind != want {
		err = fmt.Errorf("it is %s%s", kind, kind.Advice())
	}
	return head, err
}

// Cover checks that a file reaches the end of a range that its header declares.
func Cover(file loader.Range, offset, size uint64) error {
	if _, fits := file.Part(offset, size); fits {
		return nil
	}
	if size > math.MaxUint64-offset {
		return fmt.Errorf("it declares %d bytes at offset %d, which overflows", size, offset)
	}
	return fmt.Errorf("it is truncated, perhaps a partial download: it should have %d bytes and has %d", offset+size, file.Size)
}

// Decode lends the first size bytes of a file to a decoder, which must keep none of them.
func Decode(file loader.Range, size uint64, decode func(data []byte) error) error {
	if err := Cover(file, 0, size); err != nil {
		return err
	}
	buffer, err := file.Source.Load(file.Offset, int64(size))
	if err != nil {
		return err
	}
	defer buffer.Free()
	return guard.Run(func() error { return decode(buffer.Bytes()) })
}

// Refuse says that a file cannot be read as some kind. A loader's own error keeps its code.
func Refuse(code fault.Code, file loader.Range, want Kind, cause error) error {
	if fault.CodeOf(cause) != fault.Internal {
		return cause
	}
	return code.Errorf("cannot read %q as %s: %w", file.Source.Name(), want, cause)
}
