//go:build unix

package loader

import (
	"errors"
	"os"
	"testing"

	"executorch_go/fault"
	"executorch_go/internal/fixtures"
	"executorch_go/internal/guard"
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

func TestFaultInAMappingIsAnError(t *testing.T) {
	path := writeTemp(t, sample)
	source := fixtures.Must(OpenMmap(path, NoLock))
	defer func() { _ = source.Close() }()
	buffer := fixtures.Must(source.Load(0, source.Size()))
	defer buffer.Free()
	if err := os.Truncate(path, 0); err != nil {
		t.Fatal(err)
	}
	last, err := guard.Value(func() (byte, error) { return buffer.Bytes()[100000], nil })
	if !errors.Is(err, fault.AccessFailed) {
		t.Errorf("read %d, error %v", last, err)
	}
}
