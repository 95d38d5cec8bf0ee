// Package parallel shares numbered tasks among the threads of a team.
package parallel

import (
	"iter"
	"runtime"
	"sync"
	"sync/atomic"

	"executorch_go/internal/system/guard"
)

// Team is some threads.
type Team struct {
	// Size guides how finely work is divided. No result may depend on it.
	Size int
	// Run calls work once on each thread, at the same time, and returns when all calls have.
	Run func(work func())
}

// Alone is the team of the calling thread.
var Alone = Team{Size: 1, Run: func(work func()) { work() }}

// Goroutines is the team of the calling goroutine and enough new ones.
func Goroutines(threads int) Team {
	return Team{Size: max(1, threads), Run: func(work func()) {
		var group sync.WaitGroup
		for range threads - 1 {
			group.Go(work)
		}
		work()
		group.Wait()
	}}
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
	team.Run(func() {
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

// Turns lets the tasks of Share add to one sum in the order of their numbers, so that it is rounded alike on any team.
type Turns struct{ ended atomic.Int64 }

// Take runs work, and then finish once all lower turns have ended. A turn also ends in a panic.
func (t *Turns) Take(turn int, work, finish func()) {
	// Those began earlier, and are about as long.
	wait := func() {
		for t.ended.Load() < int64(turn) {
			runtime.Gosched()
		}
	}
	defer func() {
		wait()
		t.ended.Add(1)
	}()
	work()
	wait()
	finish()
}
