package container

import (
	"bytes"
	"fmt"
	"regexp"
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

// Head is the start of a file, padded with zeros.
type Head [64]byte

var otherProgramFormat = regexp.MustCompile(`^ET\d\d$`)

var advice = map[Kind]string{
	Bundle: "; open it with _load_bundled_program_from_buffer",
}

// Advice follows a refusal of this kind of file with what to do instead, if there is anything.
func (k Kind) Advice() string { return advice[k] }

// Extension is the usual one for a kind that can be read, without its dot. It is empty for any other.
func (k Kind) Extension() string {
	return map[Kind]string{Program: "pte", NamedData: "ptd", Bundle: "bpte", Safetensors: "safetensors"}[k]
}

// KindOf tells from its first bytes what a file of some size is.
func KindOf(head Head, size int64) Kind {
	starts := func(prefix string) bool { return bytes.HasPrefix(head[:], []byte(prefix)) }
	switch identifier := string(head[4:8]); {
	case identifier == "ET12":
		return Program
	case identifier == "FT01":
		return NamedData
	case identifier == "BP08":
		return Bundle
	case otherProgramFormat.MatchString(identifier):
		return Kind(fmt.Sprintf("a .pte of format %s, and this release reads only ET12", identifier))
	case size == 0:
		return "empty"
	case starts("version https://git-lfs"):
		return "a Git LFS pointer (`git lfs pull` fetches the real file)"
	case identifier == "\x00\x00\x00\x00" && head[8] == '{':
		return Safetensors
	case starts("PK\x03\x04"):
		return "a zip archive, as torch.save writes"
	case starts("\x80\x02\x8a\x0a"):
		return "a pickle, as torch.save once wrote"
	case starts("<!DOCTYPE") || starts("<!doctype") || starts("<html"):
		return "a web page, perhaps from a failed download"
	case size < 8:
		return Kind(fmt.Sprintf("only %d bytes long, so probably truncated", size))
	default:
		return Kind(fmt.Sprintf("a file with the unknown identifier %q", identifier))
	}
}
