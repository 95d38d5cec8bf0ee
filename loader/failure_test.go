package loader

import (
	"errors"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"executorch_go/fault"
	"executorch_go/internal/fixtures"
)

var errInjected = errors.New("injected")

func restoreSystemAfter(t *testing.T) {
	t.Helper()
	saved := sys
	t.Cleanup(func() { sys = saved })
}

func expectMessage(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v, want an error with %q", err, part)
	}
}

func TestLoadIntoSurvivesShortAndInterruptedReads(t *testing.T) {
	restoreSystemAfter(t)
	calls := 0
	sys.readAt = func(descriptor uintptr, dst []byte, offset int64) (int, error) {
		if calls++; calls%3 == 0 {
			return -1, syscall.EINTR
		}
		return readAt(descriptor, dst[:min(len(dst), 999)], offset)
	}
	eachFileLoader(t, writeTemp(t, sample), func(t *testing.T, source Loader) { expectRange(t, source, 3, sample[3:]) })
}

func TestLoadIntoSplitsReadsOver2GiB(t *testing.T) {
	restoreSystemAfter(t)
	const size = 2<<30 + 17
	path := writeTemp(t, nil)
	if err := os.Truncate(path, size); err != nil {
		t.Fatal(err)
	}
	source := fixtures.Must(OpenFile(path))
	defer func() { _ = source.Close() }()
	dst := fixtures.Must(allocate(size))
	defer dst.Free()
	next := int64(0)
	sys.readAt = func(_ uintptr, part []byte, offset int64) (int, error) {
		if len(part) >= 1<<31 || offset != next || &part[0] != &dst.data[offset] {
			t.Fatalf("a read of %d bytes at %d", len(part), offset)
		}
		next += int64(len(part))
		return len(part), nil
	}
	if err := source.LoadInto(0, dst.data); err != nil || next != size {
		t.Errorf("read %d bytes, error %v", next, err)
	}
}

func TestFailedReads(t *testing.T) {
	restoreSystemAfter(t)
	eachFileLoader(t, writeTemp(t, sample), func(t *testing.T, source Loader) {
		for failure, want := range map[error]error{errInjected: errInjected, nil: io.ErrUnexpectedEOF} {
			sys.readAt = func(uintptr, []byte, int64) (int, error) { return 0, failure }
			if err := source.LoadInto(0, make([]byte, 4)); !errors.Is(err, want) || !errors.Is(err, fault.AccessFailed) {
				t.Errorf("got %v, want %v", err, want)
			}
		}
	})
}

func TestFailedMapAndAllocation(t *testing.T) {
	restoreSystemAfter(t)
	eachFileLoader(t, writeTemp(t, sample), func(t *testing.T, source Loader) {
		sys.mapFile = func(uintptr, int64, int64, bool) ([]byte, func(), error) { return nil, nil, errInjected }
		sys.allocate = func(int64) ([]byte, func(), error) { return nil, nil, errInjected }
		_, errs := readAllWays(source, 0, 100000)
		if !errors.Is(errs[0], errInjected) || !errors.Is(errs[1], errInjected) || errs[2] != nil {
			t.Errorf("Load and LoadPrivate must fail, and LoadInto must need no mapping: %v", errs)
		}
		sys.mapFile, sys.allocate = mapFile, allocatePages
		expectRange(t, source, 0, sample)
	})
}

// countMappings returns the number of live mappings, kept up to date.
func countMappings(t *testing.T) *int {
	t.Helper()
	restoreSystemAfter(t)
	live := new(int)
	sys.mapFile = func(descriptor uintptr, offset, size int64, private bool) ([]byte, func(), error) {
		data, unmap, err := mapFile(descriptor, offset, size, private)
		*live++
		return data, func() { *live--; unmap() }, err
	}
	return live
}

func TestRefusedLock(t *testing.T) {
	live := countMappings(t)
	sys.lock = func([]byte) error { return errInjected }
	path := writeTemp(t, sample)
	strict, lenient := fixtures.Must(OpenMmap(path, Lock)), fixtures.Must(OpenMmap(path, LockIgnoreErrors))
	defer func() { _, _ = strict.Close(), lenient.Close() }()
	_, errs := readAllWays(strict, 1, 100)
	expectMessage(t, errs[0], lockLimit())
	expectMessage(t, errs[1], lockLimit())
	expectRange(t, lenient, 1, sample[1:101])
	if *live != 0 {
		t.Errorf("%d mappings leaked", *live)
	}
}

func TestFileIsMappedOnceAndLazily(t *testing.T) {
	live := countMappings(t)
	source := fixtures.Must(OpenMmap(writeTemp(t, sample), NoLock))
	history := []int{*live}
	first, second := fixtures.Must(source.Load(0, 100)), fixtures.Must(source.Load(50, 100))
	if &first.Bytes()[50] != &second.Bytes()[0] {
		t.Error("two loads of one byte give two addresses")
	}
	for _, step := range []func(){first.Free, func() { _ = source.Close() }, second.Free} {
		step()
		history = append(history, *live)
	}
	if [4]int(history) != [4]int{0, 1, 1, 0} {
		t.Errorf("live mappings over time: %v", history)
	}
}
