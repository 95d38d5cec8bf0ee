//go:build !cgo

package openmp

import "executorch_go/internal/system/parallel"

// Team lets the module be vetted for other platforms without their C compilers. The extension always has cgo.
func Team(_ uintptr, threads int) parallel.Team { return parallel.Goroutines(threads) }
