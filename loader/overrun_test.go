package loader

import (
	"errors"
	"iter"
	"strings"
	"sync"
	"testing"

	"executorch_go/fault"
	"executorch_go/internal/fixtures"
	"executorch_go/internal/system"
	"executorch_go/internal/system/parallel"
)

// onAWorker does some work on another thread than the caller's, as a kernel would.
func onAWorker(work func()) error {
	worker := func(member func()) {
		var group sync.WaitGroup
		group.Go(member)
		group.Wait()
	}
	return parallel.Share(parallel.Team{Size: 1, Run: worker}, 2, func(iter.Seq[int]) { work() })
}

func TestAStrayAccessIsNotBlamedOnAFile(t *testing.T) {
	source := fixtures.Must(OpenMmap(writeTemp(t, sample), NoLock))
	defer func() { _ = source.Close() }()
	readOnly := fixtures.Must(source.Load(0, source.Size()))
	defer readOnly.Free()
	// No system gives out this page, and Go does not take it for a nil pointer.
	const unmapped = 0x2000
	for name, stray := range map[string]func(){
		"a read outside any mapping": func() { t.Log(system.SliceAt[byte](unmapped, 1)[0]) },
		"a write into a sound file":  func() { readOnly.Bytes()[5] = 1 },
		"an index out of range":      func() { t.Log(readOnly.Bytes()[len(sample)]) },
	} {
		err := onAWorker(stray)
		if !errors.Is(err, fault.Internal) || !strings.Contains(err.Error(), "bug in executorch_go") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
