package pyext

import (
	"bytes"
	"context"
	"io"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/atomicfile"
	"executorch_go/internal/etdump"
	"executorch_go/internal/foreign"
	"executorch_go/internal/guard"
	"executorch_go/internal/lists"
	"executorch_go/pyext/internal/handles"
	"executorch_go/tensor"
)

// NewStore makes an empty store.
func NewStore(into, alignment int64) (string, error) {
	return answer(func() (nothing, error) {
		store, err := datamap.NewStore(alignment)
		if err != nil {
			return nil, err
		}
		handles.Hold(into, store)
		return nil, nil
	})
}

// itemMessage is an entry of a file, or else Size bytes of Python's memory, with ByteStrides if it has a layout.
type itemMessage struct {
	entryMessage
	Address     uintptr `json:"address"`
	Size        int64   `json:"size"`
	ByteStrides []int64 `json:"byte_strides"`
	Alignment   int64   `json:"alignment"`
	Tag         string  `json:"tag"`
}

// StoreAdd adds an item, whose memory Python keeps alive.
func StoreAdd(handle int64, item string) (string, error) {
	return answerRequest(item, func(given itemMessage) (nothing, error) {
		item := datamap.Item{Key: given.Key, Layout: given.Layout, Size: given.Size, Alignment: given.Alignment, Tag: given.Tag}
		switch {
		case given.Range != nil:
			item.Data, item.Size = given.Range.inLoader(), given.Range.Size
		case given.Layout == nil || given.Size == 0:
			item.Data = bytes.NewReader(foreign.Slice[byte](given.Address, given.Size))
		default:
			if err := given.Layout.Check(); err != nil {
				return nil, fault.InvalidArgument.Errorf("key %q: %w", given.Key, err)
			}
			item.Data = stridedAt(given.Address, *given.Layout, given.ByteStrides)
		}
		return nil, handles.Get[*datamap.Store](handle).Add(item)
	})
}

func stridedAt(address uintptr, layout tensor.Layout, strides []int64) tensor.Strided {
	below, above := int64(0), layout.DType.Size()
	for dim, stride := range strides {
		reach := stride * (layout.Sizes[dim] - 1)
		below, above = below+max(-reach, 0), above+max(reach, 0)
	}
	memory := foreign.Slice[byte](address-uintptr(below), below+above)
	return tensor.Strided{Layout: layout, Memory: memory, Origin: below, ByteStrides: strides}
}

// saving runs beside Python, which stays free to draw progress and to see Ctrl-C.
type saving struct {
	work    func()
	started sync.Once
	cancel  context.CancelFunc
	done    chan struct{}
	written atomic.Int64
	paths   []string
	err     error
}

// Free cancels the save, and returns once Python's memory is no longer read.
func (s *saving) Free() {
	s.cancel()
	s.started.Do(func() { close(s.done) })
	<-s.done
}

type saveRequest struct {
	Path []byte `json:"path"`
	// Format is "ptd", "safetensors" or "folder".
	Format string `json:"format"`
	// Companion is written once the data is in place, when Ctrl-C can no longer part the two.
	Companion *textFile `json:"companion"`
}

type textFile struct {
	Path []byte `json:"path"`
	Text string `json:"text"`
}

func (r saveRequest) run(ctx context.Context, store *datamap.Store, progress datamap.Progress) (paths []string, err error) {
	switch path := string(r.Path); r.Format {
	case "folder":
		paths, err = store.SaveFolder(ctx, path, progress)
	case "safetensors":
		err = store.SaveSafetensors(ctx, path, progress)
	default:
		err = store.SavePTD(ctx, path, progress)
	}
	if err == nil && r.Companion != nil {
		err = writeFile(string(r.Companion.Path), []byte(r.Companion.Text))
	}
	return paths, err
}

// NewSave makes a save, which starts at the first AwaitSave. Releasing its handle cancels it.
func NewSave(into, handle int64, request string) (string, error) {
	return answerRequest(request, func(request saveRequest) (nothing, error) {
		store := handles.Get[*datamap.Store](handle)
		ctx, cancel := context.WithCancel(context.Background())
		s := &saving{cancel: cancel, done: make(chan struct{})}
		progress := func(written int) { s.written.Add(int64(written)) }
		s.work = func() {
			defer close(s.done)
			s.paths, s.err = guard.Value(func() ([]string, error) { return request.run(ctx, store, progress) })
		}
		handles.Hold(into, s)
		return nil, nil
	})
}

type progressMessage struct {
	Done    bool  `json:"done"`
	Written int64 `json:"written"`
	// Files has the names of what a save to a folder wrote.
	Files []string `json:"files,omitempty"`
}

// AwaitSave waits for up to some milliseconds, and says how far a save is.
func AwaitSave(handle, milliseconds int64) (string, error) {
	return answer(func() (progressMessage, error) {
		s := handles.Get[*saving](handle)
		s.started.Do(func() { go s.work() })
		select {
		case <-s.done:
			return progressMessage{Done: true, Written: s.written.Load(), Files: lists.Map(s.paths, filepath.Base)}, s.err
		case <-time.After(time.Duration(milliseconds) * time.Millisecond):
			return progressMessage{Written: s.written.Load()}, nil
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
func WriteFile(path string, address uintptr, size int64) (string, error) {
	return answerRequest(path, func(path []byte) (nothing, error) {
		return nil, writeFile(string(path), foreign.Slice[byte](address, size))
	})
}

type etdumpRequest struct {
	Path []byte       `json:"path"`
	Runs []etdump.Run `json:"runs"`
}

// WriteETDump replaces a file with a profile.
func WriteETDump(request string) (string, error) {
	return answerRequest(request, func(request etdumpRequest) (nothing, error) {
		return nil, writeFile(string(request.Path), etdump.Encode(request.Runs))
	})
}
