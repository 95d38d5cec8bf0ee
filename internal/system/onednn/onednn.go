// Package onednn finds what controls oneDNN's caches inside torch's library, which exports none of it.
package onednn

import (
	"bytes"
	"debug/elf"
	"io"
	"os"
	"slices"

	"executorch_go/internal/system"
)

// Controls has zeros for whatever the library's symbol table lacks.
type Controls struct {
	// These are the addresses of oneDNN's C functions for the capacity of its cache of primitives.
	GetCapacity uintptr `json:"get_capacity"`
	SetCapacity uintptr `json:"set_capacity"`
	// Guards are offsets into the library's thread-local data. Each is the byte by which C++ remembers that one of
	// torch's caches in front of oneDNN has read its capacity from the environment.
	Guards []uintptr `json:"guards,omitempty"`
}

const (
	getCapacity = "dnnl_get_primitive_cache_capacity"
	setCapacity = "dnnl_set_primitive_cache_capacity"
)

// isGuard matches the guard variable of `new_capacity` in `computation_cache<...>::t_store()`, in any namespace.
func isGuard(name []byte) bool {
	return bytes.HasPrefix(name, []byte("_ZGVZN")) &&
		bytes.HasSuffix(name, []byte("7t_storeEvE12new_capacity")) &&
		bytes.Contains(name, []byte("17computation_cacheI"))
}

func isControl(name []byte) bool {
	return string(name) == getCapacity || string(name) == setCapacity || isGuard(name)
}

// Find reads the ELF library whose mapping in this process has that start. It finds nothing if another file has its path now.
func Find(path string, start uintptr) (controls Controls, err error) {
	file, err := os.Open(path)
	if os.IsNotExist(err) {
		return controls, nil
	} else if err != nil {
		return controls, err
	}
	defer func() { _ = file.Close() }()
	if !isLoadedAt(file, start) {
		return controls, nil
	}
	library, err := elf.NewFile(file)
	if err != nil {
		return controls, err
	}
	// Symbols count from an address of 0. On Arm, torch's library starts above that.
	first := slices.IndexFunc(library.Progs, func(segment *elf.Prog) bool { return segment.Type == elf.PT_LOAD })
	base := start - uintptr(library.Progs[first].Vaddr)
	symbols, err := symbolsIn(library, isControl)
	for _, symbol := range symbols {
		switch kind, value := elf.ST_TYPE(symbol.Info), uintptr(symbol.Value); {
		case kind == elf.STT_TLS:
			controls.Guards = append(controls.Guards, value)
		case kind == elf.STT_FUNC && symbol.Name == getCapacity:
			controls.GetCapacity = base + value
		case kind == elf.STT_FUNC && symbol.Name == setCapacity:
			controls.SetCapacity = base + value
		}
	}
	return controls, err
}

// isLoadedAt compares the headers, which have the size of each segment and the place of the sections.
func isLoadedAt(file io.ReaderAt, start uintptr) bool {
	const headerBytes = 1024
	headers := make([]byte, headerBytes)
	_, err := file.ReadAt(headers, 0)
	return err == nil && bytes.Equal(headers, system.SliceAt[byte](start, headerBytes))
}
