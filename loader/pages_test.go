package loader

import (
	"bytes"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"executorch_go/internal/fixtures"
)

func TestAdviceLosesNoByte(t *testing.T) {
	eachLoader(t, sample, func(t *testing.T, source Loader) {
		const offset, written = 100, 70_000
		size := int64(len(sample) - offset)
		shared, private := fixtures.Must(source.Load(offset, size)), fixtures.Must(source.LoadPrivate(offset, size))
		private.Bytes()[written]++
		want := bytes.Clone(private.Bytes())
		for _, buffer := range []*Buffer{shared, private} {
			for _, part := range [][2]int64{{0, size}, {written + 1, 1}, {-1, 5}, {size, 1}, {5, -1}} {
				buffer.ReadAhead(part[0], part[1])
				buffer.Evict(part[0], part[1])
			}
		}
		if !bytes.Equal(shared.Bytes(), sample[offset:]) || !bytes.Equal(private.Bytes(), want) {
			t.Error("the bytes changed")
		}
		shared.Free()
		private.Free()
		shared.Evict(0, size)
		if shared.IsUnwritten(0, size) {
			t.Error("a freed buffer has pages")
		}
	})
}

func TestOnlyAMappingThatIsNotLockedTakesAdvice(t *testing.T) {
	path := writeTemp(t, sample)
	for name, open := range fileLoaders {
		restoreSystemAfter(t)
		evicted := 0
		sys.evict = func(data []byte) { evicted += len(data) }
		source := fixtures.Must(open(path))
		buffer := fixtures.Must(source.Load(5000, 100))
		buffer.Evict(0, 100)
		if takes := name == "mmap" || name == "mmap advise"; takes != (evicted >= 100) {
			t.Errorf("%s: %d bytes were evicted", name, evicted)
		}
		buffer.Free()
		fixtures.Must(0, source.Close())
	}
}

func TestAllOfAPartIsReadAhead(t *testing.T) {
	restoreSystemAfter(t)
	const size = readAtOnce + 999
	var asked atomic.Int64
	done := make(chan bool)
	sys.readAhead = func(data []byte) {
		if asked.Add(int64(len(data))) == size {
			close(done)
		}
	}
	source := fixtures.Must(OpenMmap(writeTemp(t, sample), NoLock))
	defer func() { _ = source.Close() }()
	buffer := fixtures.Must(Whole(source).Load())
	defer buffer.Free()
	buffer.ReadAhead(7, size)
	select {
	case <-done:
	case <-time.After(time.Minute):
		t.Errorf("%d bytes were asked for", asked.Load())
	}
}

func TestAWriteIsToldFromARead(t *testing.T) {
	source := fixtures.Must(OpenMmap(writeTemp(t, sample), NoLock))
	defer func() { _ = source.Close() }()
	size := source.Size()
	buffer := fixtures.Must(source.LoadPrivate(0, size))
	defer buffer.Free()
	isKnown := runtime.GOOS == "linux"
	if !bytes.Equal(buffer.Bytes(), sample) || buffer.IsUnwritten(0, size) != isKnown {
		t.Error("a read counts as a write")
	}
	buffer.Bytes()[size-1]++
	if buffer.IsUnwritten(0, size) || buffer.IsUnwritten(size-1, 1) || buffer.IsUnwritten(0, 1<<16) != isKnown {
		t.Error("the write is misplaced")
	}
}
