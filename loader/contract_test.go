package loader

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"executorch_go/fault"
	"executorch_go/internal/fixtures"
)

type opener func(path string) (Loader, error)

func mmapIn(mode Mode) opener {
	return func(path string) (Loader, error) { return OpenMmap(path, mode) }
}

var fileLoaders = map[string]opener{
	"file":         func(path string) (Loader, error) { return OpenFile(path) },
	"mmap":         mmapIn(NoLock),
	"mmap lock":    mmapIn(Lock),
	"mmap lenient": mmapIn(LockIgnoreErrors),
	"mmap advise":  mmapIn(Advise),
}

// sample ends in a partial page and spans several 64 KiB units.
var sample = func() []byte {
	data := make([]byte, 3<<16+1234)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(data)
	return data
}()

func writeTemp(t *testing.T, data []byte) string {
	t.Helper()
	path := filepath.Join(fixtures.TempDir(t), "poids é 重み.bin")
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func eachFileLoader(t *testing.T, path string, test func(*testing.T, Loader)) {
	t.Helper()
	for name, open := range fileLoaders {
		t.Run(name, func(t *testing.T) {
			source := fixtures.Must(open(path))
			defer func() { _ = source.Close() }()
			test(t, source)
		})
	}
}

func eachLoader(t *testing.T, data []byte, test func(*testing.T, Loader)) {
	t.Helper()
	eachFileLoader(t, writeTemp(t, data), test)
	t.Run("memory", func(t *testing.T) { test(t, FromBytes("memory", bytes.Clone(data))) })
	t.Run("reader", func(t *testing.T) { test(t, FromReader("reader", bytes.NewReader(data), int64(len(data)))) })
}

// readAllWays returns the range as Load, LoadPrivate and LoadInto give it.
func readAllWays(source Loader, offset, size int64) (results [3][]byte, errs [3]error) {
	for i, load := range []func(int64, int64) (*Buffer, error){source.Load, source.LoadPrivate} {
		var buffer *Buffer
		if buffer, errs[i] = load(offset, size); errs[i] == nil {
			results[i] = bytes.Clone(buffer.Bytes())
			buffer.Free()
		}
	}
	results[2] = make([]byte, min(max(size, 0), 1<<20))
	errs[2] = source.LoadInto(offset, results[2])
	return results, errs
}

func expectRange(t *testing.T, source Loader, offset int64, want []byte) {
	t.Helper()
	results, errs := readAllWays(source, offset, int64(len(want)))
	for way := range results {
		if errs[way] != nil || !bytes.Equal(results[way], want) {
			t.Errorf("way %d, %d bytes at %d: wrong bytes, error %v", way, len(want), offset, errs[way])
		}
	}
}

func expectRefusal(t *testing.T, source Loader, offset, size int64, code fault.Code) {
	t.Helper()
	_, errs := readAllWays(source, offset, size)
	for way, err := range errs {
		if !errors.Is(err, code) {
			t.Errorf("way %d, %d bytes at %d: got %v, want %v", way, size, offset, err, code)
		}
	}
}

func TestRanges(t *testing.T) {
	end := int64(len(sample))
	eachLoader(t, sample, func(t *testing.T, source Loader) {
		if source.Size() != end {
			t.Errorf("size %d", source.Size())
		}
		for _, r := range [][2]int64{
			{0, end}, {1, 2}, {4095, 4097}, {65535, 65537}, {65537, end}, {end - 1, end}, {0, 0}, {7, 7}, {end, end},
		} {
			expectRange(t, source, r[0], sample[r[0]:r[1]])
		}
		for _, r := range [][2]int64{{end, 1}, {end + 1, 0}, {-1, 1}, {1, end}, {math.MaxInt64, 2}, {2, math.MaxInt64}} {
			expectRefusal(t, source, r[0], r[1], fault.InvalidArgument)
		}
		if _, err := source.Load(5, -1); !errors.Is(err, fault.InvalidArgument) {
			t.Errorf("negative size: %v", err)
		}
	})
}

func TestEmptySource(t *testing.T) {
	eachLoader(t, nil, func(t *testing.T, source Loader) {
		expectRange(t, source, 0, nil)
		expectRefusal(t, source, 0, 1, fault.InvalidArgument)
	})
}

func TestBuffersOutliveTheirLoader(t *testing.T) {
	eachLoader(t, sample, func(t *testing.T, source Loader) {
		first, second := fixtures.Must(source.Load(3, 70000)), fixtures.Must(source.Load(5, 9))
		for range 2 {
			if err := source.Close(); err != nil {
				t.Fatal(err)
			}
			second.Free()
		}
		if !bytes.Equal(first.Bytes(), sample[3:70003]) || second.Bytes() != nil {
			t.Error("a buffer changed after close, or survived Free")
		}
		first.Free()
		expectRefusal(t, source, 0, 1, fault.InvalidState)
		expectRefusal(t, source, 0, 0, fault.InvalidState)
	})
}

func TestPrivateWritesReachNothingElse(t *testing.T) {
	eachLoader(t, sample, func(t *testing.T, source Loader) {
		for _, size := range []int64{10, 100000} {
			private := fixtures.Must(source.LoadPrivate(9, size))
			clear(private.Bytes())
			expectRange(t, source, 0, sample)
			private.Free()
		}
	})
}

func TestConcurrentUseWithClose(t *testing.T) {
	eachLoader(t, sample, func(t *testing.T, source Loader) {
		var group sync.WaitGroup
		for worker := range int64(8) {
			group.Go(func() {
				for round := range int64(40) {
					if worker == 0 && round == 20 {
						_ = source.Close()
					}
					offset := worker*1001 + round
					results, errs := readAllWays(source, offset, 70000)
					for way, err := range errs {
						if !errors.Is(err, fault.InvalidState) && !bytes.Equal(results[way], sample[offset:offset+70000]) {
							t.Errorf("wrong bytes, error %v", err)
						}
					}
				}
			})
		}
		group.Wait()
	})
}

func TestOffsetsPast4GiB(t *testing.T) {
	path := writeTemp(t, nil)
	file := fixtures.Must(os.OpenFile(path, os.O_WRONLY, 0))
	offsets := []int64{2<<30 - 5, 4<<30 - 70000, 4<<30 + 300001}
	for _, offset := range offsets {
		fixtures.Must(file.WriteAt(sample, offset))
	}
	if err := file.Close(); err != nil {
		t.Fatal(err)
	}
	eachFileLoader(t, path, func(t *testing.T, source Loader) {
		for _, offset := range offsets {
			expectRange(t, source, offset, sample)
		}
	})
}

func TestOpenNamesTheCause(t *testing.T) {
	for name, open := range fileLoaders {
		if _, err := open(filepath.Join(fixtures.TempDir(t), "absent")); !errors.Is(err, os.ErrNotExist) || !errors.Is(err, fault.AccessFailed) {
			t.Errorf("%s, missing file: %v", name, err)
		}
		_, err := open(fixtures.TempDir(t))
		expectMessage(t, err, "is a folder")
	}
}
