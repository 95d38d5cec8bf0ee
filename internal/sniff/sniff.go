// Package sniff tells from its first bytes what a file is, and holds the checks that all containers share.
package sniff

import (
	"bytes"
	"fmt"
	"math"
	"regexp"

	"executorch_go/fault"
	"executorch_go/internal/guard"
	"executorch_go/loader"
)

// Kind describes a file, in words that follow "it is".
type Kind string

// The kinds that can be read.
const (
	Program     Kind = "a .pte program"
	NamedData   Kind = "a .ptd data file"
	Bundle      Kind = "a .bpte bundled program"
	Safetensors Kind = "a safetensors file"
)

const headSize = 64

var otherProgramFormat = regexp.MustCompile(`^ET\d\d$`)

var advice = map[Kind]string{
	Bundle:      "; open it with _load_bundled_program_from_buffer",
	Safetensors: "; `executorch-go convert` makes a .ptd of it",
}

// Identify returns a file's kind and its first 64 bytes, padded with zeros.
func Identify(file loader.Range) (Kind, []byte, error) {
	head := make([]byte, headSize)
	if _, err := file.ReadAt(head[:min(headSize, file.Size)], 0); err != nil {
		return "", nil, err
	}
	starts := func(prefix string) bool { return bytes.HasPrefix(head, []byte(prefix)) }
	switch identifier := string(head[4:8]); {
	case identifier == "ET12":
		return Program, head, nil
	case identifier == "FT01":
		return NamedData, head, nil
	case identifier == "BP08":
		return Bundle, head, nil
	case otherProgramFormat.MatchString(identifier):
		return Kind(fmt.Sprintf("a .pte of format %s, and this release reads only ET12", identifier)), head, nil
	case file.Size == 0:
		return "empty", head, nil
	case starts("version https://git-lfs"):
		return "a Git LFS pointer (`git lfs pull` fetches the real file)", head, nil
	case identifier == "\x00\x00\x00\x00" && head[8] == '{':
		return Safetensors, head, nil
	case starts("PK\x03\x04"):
		return "a zip archive, as torch.save writes", head, nil
	case starts("\x80\x02\x8a\x0a"):
		return "a pickle, as torch.save once wrote", head, nil
	case starts("<!DOCTYPE") || starts("<!doctype") || starts("<html"):
		return "a web page, perhaps from a failed download", head, nil
	case file.Size < 8:
		return Kind(fmt.Sprintf("only %d bytes long, so probably truncated", file.Size)), head, nil
	default:
		return Kind(fmt.Sprintf("a file with the unknown identifier %q", identifier)), head, nil
	}
}

// Expect is Identify for a file that must be of one kind.
func Expect(file loader.Range, want Kind) ([]byte, error) {
	kind, head, err := Identify(file)
	if err == nil && kind != want {
		err = fmt.Errorf("it is %s%s", kind, advice[kind])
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
