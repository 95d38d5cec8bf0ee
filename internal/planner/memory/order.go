package memory

// sequence lists the steps that a dropper's choices need.
type sequence struct {
	*dropper
	numbers []int
	// isBack has the restored tensors that have been made again.
	isBack map[int]bool
}

// order lists the steps to run. Each of the backward pass is preceded by those that make what it misses.
func (d *dropper) order() []int {
	q := sequence{dropper: d, numbers: make([]int, 0, 2*len(d.steps)), isBack: map[int]bool{}}
	d.walks++
	for number := range d.steps {
		if number < d.forward {
			q.numbers = append(q.numbers, number)
		} else {
			q.add(number)
		}
	}
	return q.numbers
}

func (q *sequence) lacks(slot int) bool {
	return q.isMissing(slot) && q.visits[q.slots[slot].maker] != q.walks && !q.isBack[slot]
}

// add runs a step whose results then stay for as long as they are needed.
func (q *sequence) add(number int) {
	q.visits[number] = q.walks
	for _, arg := range q.steps[number].args {
		switch {
		case !q.lacks(arg):
		case q.isRestored[arg]:
			q.restore(q.slots[arg].maker, map[int]bool{})
		default:
			q.add(q.slots[arg].maker)
		}
	}
	q.numbers = append(q.numbers, number)
}

// restore runs a segment up to a step. Of its results, only the restored tensors stay.
func (q *sequence) restore(number int, hasRun map[int]bool) {
	hasRun[number] = true
	for _, arg := range q.steps[number].args {
		if maker := q.slots[arg].maker; q.lacks(arg) && !hasRun[maker] {
			q.restore(maker, hasRun)
		}
	}
	q.numbers = append(q.numbers, number)
	for _, result := range q.steps[number].results {
		q.isBack[result] = q.isRestored[result]
	}
}
