package system

import "unsafe"

// SliceAt views count elements of memory that Go's collector does not manage. Its owner must keep it valid meanwhile.
func SliceAt[T any](address uintptr, count int64) []T {
	if count == 0 {
		return nil
	}
	return unsafe.Slice(*(**T)(unsafe.Pointer(&address)), count)
}

// AddressOf is where data starts.
func AddressOf[T any](data []T) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }
