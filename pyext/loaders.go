package pyext

import (
	"executorch_go/internal/foreign"
	"executorch_go/internal/sniff"
	"executorch_go/loader"
	"executorch_go/pyext/internal/handles"
)

// source is a loader that knows its handle, so that a range can name it to Python.
type source struct {
	loader.Loader
	handle int64
}

func holdSource(handle int64, l loader.Loader) {
	handles.Hold(handle, &source{Loader: l, handle: handle})
}

// wireRange is a source's handle, an offset and a size.
type wireRange [3]int64

func toWire(r loader.Range) *wireRange {
	return &wireRange{r.Source.(*source).handle, r.Offset, r.Size}
}

func (r wireRange) inLoader() loader.Range {
	return loader.Range{Source: handles.Get[*source](r[0]), Offset: r[1], Size: r[2]}
}

type openRequest struct {
	Path []byte `json:"path"`
	// Mode is absent for a loader that reads rather than maps.
	Mode *loader.Mode `json:"mode"`
}

// OpenFile makes a loader, and returns its size with what Python needs to notice a rewrite.
func OpenFile(into int64, request string) (string, error) {
	return answerRequest(request, func(request openRequest) (any, error) {
		describe := func(l loader.Loader, file *loader.File) any {
			descriptor, modified := file.Stamp()
			holdSource(into, l)
			return map[string]any{"size": l.Size(), "descriptor": descriptor, "modified": modified.UnixNano()}
		}
		if request.Mode == nil {
			file, err := loader.OpenFile(string(request.Path))
			if err != nil {
				return nil, err
			}
			return describe(file, file), nil
		}
		mapped, err := loader.OpenMmap(string(request.Path), *request.Mode)
		if err != nil {
			return nil, err
		}
		return describe(mapped, mapped.File), nil
	})
}

// OpenMemory makes a loader over memory that Python keeps alive.
func OpenMemory(into int64, name string, address uintptr, size int64) (string, error) {
	return answer(func() (any, error) {
		holdSource(into, loader.FromBytes(name, foreign.Slice[byte](address, size)))
		return nil, nil
	})
}

// Load makes a buffer, and returns its address, which is a multiple of the alignment.
func Load(into, handle, offset, size, alignment int64, private bool) (string, error) {
	return answer(func() (any, error) {
		from := handles.Get[*source](handle)
		load := from.Load
		if private {
			load = from.LoadPrivate
		}
		buffer, err := load(offset, size)
		if err == nil && foreign.Address(buffer.Bytes())%uintptr(alignment) != 0 {
			misaligned := buffer
			defer misaligned.Free()
			buffer, err = loader.FromBytes(from.Name(), misaligned.Bytes()).LoadPrivate(0, size)
		}
		if err != nil {
			return nil, err
		}
		handles.Hold(into, buffer)
		return foreign.Address(buffer.Bytes()), nil
	})
}

// LoadInto fills Python's memory.
func LoadInto(handle, offset int64, address uintptr, size int64) (string, error) {
	return answer(func() (any, error) {
		return nil, handles.Get[*source](handle).LoadInto(offset, foreign.Slice[byte](address, size))
	})
}

// Identify returns a file's format, as its usual extension, or else words for what it is.
func Identify(handle int64) (string, error) {
	return answer(func() (any, error) {
		kind, _, err := sniff.Identify(loader.Whole(handles.Get[*source](handle)))
		formats := map[sniff.Kind]string{sniff.Program: "pte", sniff.NamedData: "ptd", sniff.Bundle: "bpte", sniff.Safetensors: "safetensors"}
		return []string{formats[kind], string(kind)}, err
	})
}
