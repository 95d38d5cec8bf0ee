package pyext

import (
	"slices"

	"executorch_go/datamap"
	"executorch_go/internal/format/container"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/verify"
	"executorch_go/internal/system"
	"executorch_go/loader"
	"executorch_go/pyext/internal/handles"
)

// source is a loader that knows its handle, so that a range can name it to Python.
type source struct {
	loader.Loader
	handle int64
}

func holdSource(into handle, l loader.Loader) { into.hold(&source{Loader: l, handle: int64(into)}) }

type rangeMessage struct {
	Source int64 `json:"source"`
	Offset int64 `json:"offset"`
	Size   int64 `json:"size"`
	// Packed means that the range holds a packed matrix, and stands for its expanded elements.
	Packed bool `json:"packed,omitempty"`
}

// describeRange returns nil for a range that is in no file.
func describeRange(r loader.Range) *rangeMessage {
	if r.Source == nil {
		return nil
	}
	if matrix := packed.At(r); matrix != nil {
		blob := describeRange(matrix.Blob)
		blob.Packed = true
		return blob
	}
	return &rangeMessage{Source: r.Source.(*source).handle, Offset: r.Offset, Size: r.Size}
}

func (r rangeMessage) inLoader() loader.Range {
	return loader.Range{Source: handles.Get[*source](r.Source), Offset: r.Offset, Size: r.Size}
}

type openRequest struct {
	Path []byte `json:"path"`
	// Mode is absent for a loader that reads rather than maps.
	Mode *loader.Mode `json:"mode" py:"int | None"`
}

// fileMessage has what Python needs to notice a rewrite.
type fileMessage struct {
	Size       int64   `json:"size"`
	Descriptor uintptr `json:"descriptor"`
	Modified   int64   `json:"modified"`
}

// OpenFile makes a loader.
func (api) OpenFile(into handle, request openRequest) (*fileMessage, error) {
	describe := func(file *loader.File) *fileMessage {
		descriptor, modified := file.Stamp()
		return &fileMessage{Size: file.Size(), Descriptor: descriptor, Modified: modified.UnixNano()}
	}
	if request.Mode == nil {
		file, err := loader.OpenFile(string(request.Path))
		if err != nil {
			return nil, err
		}
		holdSource(into, file)
		return describe(file), nil
	}
	file, err := loader.OpenMmap(string(request.Path), *request.Mode)
	if err != nil {
		return nil, err
	}
	holdSource(into, file)
	return describe(file.File), nil
}

// OpenMemory makes a loader over memory that Python keeps alive.
func (api) OpenMemory(into handle, name string, address uintptr, size int64) {
	holdSource(into, loader.FromBytes(name, system.SliceAt[byte](address, size)))
}

// Load makes a buffer, and returns its address, which is a multiple of the alignment.
func (api) Load(into handle, origin *source, offset, size, alignment int64, private bool) (uintptr, error) {
	load := origin.Load
	if private {
		load = origin.LoadPrivate
	}
	buffer, err := load(offset, size)
	if err == nil && system.AddressOf(buffer.Bytes())%uintptr(alignment) != 0 {
		misaligned := buffer
		defer misaligned.Free()
		buffer, err = loader.FromBytes(origin.Name(), misaligned.Bytes()).LoadPrivate(0, size)
	}
	if err != nil {
		return 0, err
	}
	into.hold(buffer)
	return system.AddressOf(buffer.Bytes()), nil
}

// ReadAhead starts to read a part of a buffer into the system's cache.
func (api) ReadAhead(buffer *loader.Buffer, offset, size int64) { buffer.ReadAhead(offset, size) }

// Evict takes a part of a buffer out of resident memory, if that loses nothing.
func (api) Evict(buffer *loader.Buffer, offset, size int64) { buffer.Evict(offset, size) }

// IsUnwritten reports whether a part of a buffer is known to be as its file has it.
func (api) IsUnwritten(buffer *loader.Buffer, offset, size int64) bool {
	return buffer.IsUnwritten(offset, size)
}

// LoadInto fills Python's memory.
func (api) LoadInto(origin *source, offset int64, address uintptr, size int64) error {
	return origin.LoadInto(offset, system.SliceAt[byte](address, size))
}

type formatMessage struct {
	// Extension is empty for a format that is none of ours.
	Extension   string `json:"extension"`
	Description string `json:"description"`
}

// Identify says what a file is.
func (api) Identify(file *source) (formatMessage, error) {
	kind, _, err := container.Identify(loader.Whole(file))
	return formatMessage{Extension: kind.Extension(), Description: string(kind)}, err
}

// rootReach is how far into a FlatBuffer its root may lie. Writers put that first.
const rootReach = 1 << 16

// WhyUnreadable says why ExecuTorch's runtime cannot take a data file as it is, in words that follow its name, or "".
func (api) WhyUnreadable(file *source) (reason string, err error) {
	data, err := datamap.OpenAny(file)
	if err != nil {
		return "", err
	}
	if kind, _, err := container.Identify(loader.Whole(file)); kind != container.NamedData {
		return "is " + string(kind), err
	}
	if slices.ContainsFunc(data.Entries(), func(entry datamap.Entry) bool { return packed.At(entry.Data) != nil }) {
		return "has packed weights", nil
	}
	err = container.Decode(loader.Whole(file), uint64(min(file.Size(), rootReach)), func(start []byte) error {
		if verify.RootHasSlot(start, schema.LegacySegmentsSlot) {
			reason = "is a .ptd from release 0.6"
		}
		return nil
	})
	return reason, err
}
