// Package fault gives every error of this module one of ExecuTorch's error codes.
package fault

import (
	"errors"
	"fmt"
)

// Code is an ExecuTorch error number. It is an error itself, so errors.Is(err, fault.NotFound) works.
type Code int

// The codes that this module reports.
const (
	Internal               Code = 0x01
	InvalidState           Code = 0x02
	NotSupported           Code = 0x10
	InvalidArgument        Code = 0x12
	NotFound               Code = 0x20
	MemoryAllocationFailed Code = 0x21
	AccessFailed           Code = 0x22
	InvalidProgram         Code = 0x23
	InvalidExternalData    Code = 0x24
)

func (c Code) Error() string { return fmt.Sprintf("error %#02x", int(c)) }

// Errorf formats an error that carries this code. %w wraps a cause, as in fmt.Errorf.
func (c Code) Errorf(format string, args ...any) error {
	return &coded{code: c, error: fmt.Errorf(format, args...)}
}

// CodeOf returns the outermost code in err's chain, or Internal if there is none.
func CodeOf(err error) Code {
	code := Internal
	errors.As(err, &code)
	return code
}

type coded struct {
	error
	code Code
}

func (e *coded) Unwrap() []error { return []error{e.code, e.error} }
