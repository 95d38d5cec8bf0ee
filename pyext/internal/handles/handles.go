// Package handles keeps the objects that Python refers to by number.
//
// Python chooses a number, and takes charge of releasing it, before it asks for the object. So Ctrl-C cannot
// strand one.
package handles

import (
	"sync"

	"executorch_go/internal/system/guard"
)

var (
	mutex   sync.Mutex
	objects = map[int64]any{}
)

// Hold keeps an object until its number is released.
func Hold(number int64, object any) {
	mutex.Lock()
	defer mutex.Unlock()
	objects[number] = object
}

// Get panics on a bad number, which only a fault in the Python layer can supply.
func Get[T any](number int64) T {
	mutex.Lock()
	defer mutex.Unlock()
	return objects[number].(T)
}

// Count is the number of objects that are held.
func Count() int {
	mutex.Lock()
	defer mutex.Unlock()
	return len(objects)
}

// Release frees the object behind a number, if there is one. A finalizer calls it, so it reports nothing.
func Release(number int64) {
	mutex.Lock()
	object := objects[number]
	delete(objects, number)
	mutex.Unlock()
	_ = guard.Run(func() error {
		switch object := object.(type) {
		case interface{ Free() }:
			object.Free()
		case interface{ Close() error }:
			return object.Close()
		}
		return nil
	})
}
