// Package parallel shares numbered tasks among the threads of a team.
package parallel

import (
	"iter"
	"sync"
	"sync/atomic"

	"executorch_go/internal/system/guard"
)

// Team calls work once on each of its threads, at the same time, and returns when all calls have.
type Team = func(work func())

// Alone is the team of the calling thread.
func Alone(work func()) { work() }

// Goroutines is the team of the calling goroutine and enough new ones.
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

// Share gives each thread the tasks that it gets to first, so that a delayed thread holds nothing up.
func Share(team Team, tasks int, work func(own iter.Seq[int])) error {
	var next atomic.Int64
	var failure atomic.Pointer[error]
	own := func(visit func(int) bool) {
		for {
			if task := int(next.Add(1)) - 1; task >= tasks || !visit(task) {
				return
			}
		}
	}
	if tasks <= 1 {
		team = Alone
	}
	team(func() {
		err := guard.Run(func() error {
			work(own)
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
