//go:build unix

package loader

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"executorch_go/fault"
	"executorch_go/internal/fixtures"
	"executorch_go/internal/system/guard"
)

func TestRewriteInPlaceIsNoticed(t *testing.T) {
	path := writeTemp(t, sample)
	eachFileLoader(t, path, func(t *testing.T, source Loader) {
		if err := os.WriteFile(path, sample, 0o600); err != nil {
			t.Fatal(err)
		}
		expectRefusal(t, source, 0, 100000, fault.InvalidState)
	})
}

func TestReplacedFileKeepsWorking(t *testing.T) {
	path := writeTemp(t, sample)
	source := fixtures.Must(OpenMmap(path, NoLock))
	defer func() { _ = source.Close() }()
	if err := os.Rename(writeTemp(t, []byte("other")), path); err != nil {
		t.Fatal(err)
	}
	expectRange(t, source, 0, sample)
}

func TestFaultInAMappingNamesTheFile(t *testing.T) {
	path := writeTemp(t, sample)
	source := fixtures.Must(OpenMmap(path, NoLock))
	defer func() { _ = source.Close() }()
	shared, private := fixtures.Must(source.Load(0, source.Size())), fixtures.Must(source.LoadPrivate(9, 100001))
	defer shared.Free()
	defer private.Free()
	// The system now knows the file by another name than the user does.
	if err := errors.Join(os.Truncate(path, 0), os.Rename(path, path+".moved")); err != nil {
		t.Fatal(err)
	}
	for _, buffer := range []*Buffer{shared, private} {
		last, err := guard.Value(func() (byte, error) { return buffer.Bytes()[100000], nil })
		if !errors.Is(err, fault.AccessFailed) || !strings.Contains(err.Error(), strconv.Quote(path)) {
			t.Errorf("read %d, error %v", last, err)
		}
	}
}

func TestFaultInTheCallersOwnMappingNamesTheFile(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux lists a process's mappings")
	}
	path := fixtures.Must(filepath.EvalSymlinks(writeTemp(t, sample)))
	file := fixtures.Must(os.Open(path))
	defer func() { _ = file.Close() }()
	data, unmap, err := mapFile(file.Fd(), 0, int64(len(sample)), false)
	if err := errors.Join(err, os.Truncate(path, 0)); err != nil {
		t.Fatal(err)
	}
	defer unmap()
	err = FromBytes("buffer", data).LoadInto(100000, make([]byte, 1))
	if !errors.Is(err, fault.AccessFailed) || !strings.Contains(err.Error(), strconv.Quote(path)) {
		t.Errorf("got %v", err)
	}
}
