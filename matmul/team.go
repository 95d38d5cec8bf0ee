package matmul

import (
	"iter"

	"executorch_go/internal/system/parallel"
)

// Team calls work once on each of its threads, at the same time, and returns when all calls have.
type Team func(work func())

// Goroutines is a Team of the calling goroutine and enough new ones.
func Goroutines(threads int) Team { return parallel.Goroutines(threads) }

func (p *product) parallel(tasks int, work func(task int)) error {
	return parallel.Share(p.team, tasks, func(own iter.Seq[int]) {
		for task := range own {
			work(task)
		}
	})
}
