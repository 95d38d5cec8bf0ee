package pyext

import (
	"bytes"
	"context"
	"io"
	"path/filepath"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/format/etdump"
	"executorch_go/internal/system"
	"executorch_go/internal/system/atomicfile"
	"executorch_go/internal/system/generic"
	"executorch_go/tensor"
)

// NewStore makes an empty store.
func (api) NewStore(into handle, alignment int64) error {
	store, err := datamap.NewStore(alignment)
	if err != nil {
		return err
	}
	into.hold(store)
	return nil
}

// itemMessage is an entry of a file, or else Size bytes of Python's memory, with ByteStrides if it has a layout.
type itemMessage struct {
	Key         string         `json:"key"`
	Layout      *tensor.Layout `json:"layout,omitempty"`
	Range       *rangeMessage  `json:"range,omitempty"`
	Address     uintptr        `json:"address,omitempty"`
	Size        int64          `json:"size,omitempty"`
	ByteStrides []int64        `json:"byte_strides,omitempty"`
	Alignment   int64          `json:"alignment,omitempty"`
	Tag         string         `json:"tag,omitempty"`
}

func (m itemMessage) item() (datamap.Item, error) {
	item := datamap.Item{Key: m.Key, Layout: m.Layout, Size: m.Size, Alignment: m.Alignment, Tag: m.Tag}
	switch {
	case m.Range != nil:
		item.Data, item.Size = m.Range.inLoader(), m.Range.Size
	case m.Layout == nil || m.Size == 0:
		item.Data = bytes.NewReader(system.SliceAt[byte](m.Address, m.Size))
	default:
		if err := m.Layout.Check(); err != nil {
			return item, fault.InvalidArgument.Errorf("key %q: %w", m.Key, err)
		}
		item.Data = stridedAt(m.Address, *m.Layout, m.ByteStrides)
	}
	return item, nil
}

// StoreAdd adds an item, whose memory Python keeps alive.
func (api) StoreAdd(store *datamap.Store, given itemMessage) error {
	item, err := given.item()
	if err != nil {
		return err
	}
	return store.Add(item)
}

func stridedAt(address uintptr, layout tensor.Layout, strides []int64) tensor.Strided {
	below, above := int64(0), layout.DType.Size()
	for dim, stride := range strides {
		reach := stride * (layout.Sizes[dim] - 1)
		below, above = below+max(-reach, 0), above+max(reach, 0)
	}
	memory := system.SliceAt[byte](address-uintptr(below), below+above)
	return tensor.Strided{Layout: layout, Memory: memory, Origin: below, ByteStrides: strides}
}

// NewSave makes a job. The format is "ptd", "safetensors" or "folder", for which its result has the files' names.
func (api) NewSave(into handle, store *datamap.Store, path []byte, format string, metadata map[string]string) {
	for name, text := range metadata {
		store.SetMetadata(name, text)
	}
	holdJob(into, func(ctx context.Context, advance func(int64)) ([]string, error) {
		progress := func(written int) { advance(int64(written)) }
		switch format {
		case "folder":
			paths, err := store.SaveFolder(ctx, string(path), progress)
			return generic.Map(paths, filepath.Base), err
		case "safetensors":
			return []string{}, store.SaveSafetensors(ctx, string(path), progress)
		default:
			return []string{}, store.SavePTD(ctx, string(path), progress)
		}
	})
}

func writeFile(path string, data []byte) error {
	return atomicfile.Write(path, func(file io.Writer) error {
		_, err := file.Write(data)
		return err
	})
}

// WriteFile replaces a file with Python's memory.
func (api) WriteFile(path []byte, address uintptr, size int64) error {
	return writeFile(string(path), system.SliceAt[byte](address, size))
}

type etdumpRequest struct {
	Path []byte       `json:"path"`
	Runs []etdump.Run `json:"runs"`
}

// WriteETDump replaces a file with a profile.
func (api) WriteETDump(request etdumpRequest) error {
	return writeFile(string(request.Path), etdump.Encode(request.Runs))
}
