// Package guard turns panics and memory faults into errors.
package guard

import (
	"fmt"
	"runtime/debug"

	"executorch_go/fault"
	"executorch_go/internal/system"
)

// Run calls work on this goroutine. Every goroutine that touches a mapping needs its own Run.
func Run(work func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = faultAt(cause.Addr())
		default:
			err = ourBug(cause)
		}
	}()
	return work()
}

// Value is Run for work that has a result.
func Value[T any](work func() (T, error)) (result T, err error) {
	err = Run(func() error {
		result, err = work()
		return err
	})
	return result, err
}

func faultAt(address uintptr) error {
	// If the byte can be read, the file is sound, and a stray write has run into its read-only pages.
	if path, isInFile := fileAt(address); isInFile && !isReadable(address) {
		return fault.AccessFailed.Errorf("%q changed since it was loaded, or its disk failed: "+
			"its mapped bytes can no longer be read; load it again", path)
	}
	return ourBug(fmt.Sprintf("invalid memory access at %#x", address))
}

func ourBug(cause any) error {
	return fault.Internal.Errorf("internal error: %v; this is a bug in executorch_go", cause)
}

func isReadable(address uintptr) (readable bool) {
	defer func() { readable = recover() == nil }()
	read(system.SliceAt[byte](address, 1))
	return
}

// Were it inlined, the compiler would drop a read whose result is unused.
//
//go:noinline
func read(data []byte) byte { return data[0] }
