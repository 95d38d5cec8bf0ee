package pyext

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"executorch_go/internal/system/guard"
)

// job runs beside Python, which stays free to draw progress and to see Ctrl-C.
type job struct {
	work     func()
	started  sync.Once
	cancel   context.CancelFunc
	done     chan struct{}
	progress atomic.Int64
	result   any
	err      error
}

// holdJob makes a job, which starts at the first AwaitJob. Releasing its handle cancels it.
func holdJob[Result any](into handle, work func(ctx context.Context, advance func(bytes int64)) (Result, error)) {
	ctx, cancel := context.WithCancel(context.Background())
	j := &job{cancel: cancel, done: make(chan struct{})}
	advance := func(bytes int64) { j.progress.Add(bytes) }
	j.work = func() {
		defer close(j.done)
		j.result, j.err = guard.Value(func() (Result, error) { return work(ctx, advance) })
	}
	into.hold(j)
}

// Free cancels the job, and returns once Python's memory is no longer read.
func (j *job) Free() {
	j.cancel()
	j.started.Do(func() { close(j.done) })
	<-j.done
}

type progressMessage struct {
	Done  bool  `json:"done"`
	Bytes int64 `json:"bytes"`
	// Result is set once the job is done.
	Result any `json:"result"`
}

// AwaitJob waits for up to some milliseconds, and says how far a job is.
func (api) AwaitJob(j *job, milliseconds int64) (progressMessage, error) {
	j.started.Do(func() { go j.work() })
	select {
	case <-j.done:
		return progressMessage{Done: true, Bytes: j.progress.Load(), Result: j.result}, j.err
	case <-time.After(time.Duration(milliseconds) * time.Millisecond):
		return progressMessage{Bytes: j.progress.Load()}, nil
	}
}
