//go:build !cgo

package handles

// Finalizer lets the module be vetted for other platforms without their C compilers. The extension always has cgo.
func Finalizer() uintptr { return 0 }
