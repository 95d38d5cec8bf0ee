// Package guard turns panics and faults in mapped memory into errors.
package guard

import (
	"runtime/debug"

	"executorch_go/fault"
)

// Run calls work on this goroutine. Every goroutine that touches a mapping needs its own Run.
func Run(work func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = fault.AccessFailed.Errorf("a mapped file changed since it was loaded: its bytes can no longer be read")
		default:
			err = fault.Internal.Errorf("internal error: %v", cause)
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
