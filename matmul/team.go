package matmul

import (
	"sync"
	"sync/atomic"

	"executorch_go/internal/guard"
)

// Team calls work once on each of its threads, at the same time, and returns when all calls have.
type Team func(work func())

// Goroutines is a Team of the calling goroutine and enough new ones.
func Goroutines(threads int) Team {
	return func(work func()) {
		var group sync.WaitGroup
		for range threads - 1 {
			group.Go(work)
		}
		work()
		group.Wait()
	}
}

// parallel hands each task to whichever thread is free, so that a delayed thread holds nothing up.
func (p *product) parallel(tasks int, work func(task int)) error {
	var next atomic.Int64
	var failure atomic.Pointer[error]
	p.team(func() {
		err := guard.Run(func() error {
			for task := int(next.Add(1)) - 1; task < tasks; task = int(next.Add(1)) - 1 {
				work(task)
			}
			return nil
		})
		if err != nil {
			failure.Store(&err)
		}
	})
	if err := failure.Load(); err != nil {
		return *err
	}
	return nil
}
