// Package foreign views memory that Go's collector does not manage.
package foreign

import "unsafe"

// Slice views count elements at an address. The memory's owner must keep it valid meanwhile.
func Slice[T any](address uintptr, count int64) []T {
	if count == 0 {
		return nil
	}
	return unsafe.Slice(*(**T)(unsafe.Pointer(&address)), count)
}

// Address is where data starts.
func Address[T any](data []T) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }
