package rows

import (
	"encoding/binary"
	"iter"
	"math"
	"slices"

	"executorch_go/internal/kernels"
	"executorch_go/internal/kernels/vector"
	"executorch_go/internal/system/parallel"
	"executorch_go/tensor"
)

const (
	// blockNumbers is how many the registers should hold, to stay in cache.
	blockNumbers = 1 << 13
	maxBlockRows = 64
	// productRows is the fewest for which reading a factor is not the limit.
	productRows = 6
	// taskOperations is the least work that is worth waking a thread for.
	taskOperations = 1 << 22
	maxTasks       = 256
	// Each task of a program with totals clears its own and adds them to the rest, which this many rows make up for.
	rowsForTotals = 32
	maxTotals     = 32
	// A larger operand whose rows are not dense is better left to PyTorch, which keeps its layout.
	maxScattered = 1 << 12
)

func (p *Program) registerColumns() (columns int) {
	for _, width := range p.Registers {
		columns += vector.Padded(width)
	}
	return columns
}

func (p *Program) hasRole(roles ...Role) bool {
	return slices.ContainsFunc(p.Tensors, func(t Tensor) bool { return slices.Contains(roles, t.Role) })
}

func (p *Program) blockRows() int {
	rows := min(max(1, blockNumbers/max(1, p.registerColumns())), maxBlockRows)
	if p.hasRole(Factor, Total, TurnedTotal) {
		return (rows + productRows - 1) / productRows * productRows
	}
	return rows
}

// job is one run.
type job struct {
	*Program
	tensors         []kernels.Tensor
	rows, blockRows int
	// whole has a matrix for each factor and each total.
	whole   []vector.Rows
	turns   parallel.Turns
	numbers vector.Rows
}

// Run implements kernels.Kernel.
func (p *Program) Run(tensors []kernels.Tensor, team parallel.Team) error {
	live := tensors[0]
	if p.RowsPerToken > 0 {
		tensors = tensors[1:]
	}
	counted := slices.IndexFunc(p.Tensors, func(t Tensor) bool { return t.Role == EachRow })
	j := &job{Program: p, tensors: tensors, rows: tensors[counted].CountBefore(-1)}
	j.blockRows = min(p.blockRows(), j.rows)
	for number, declared := range p.Tensors {
		if !j.fits(declared, tensors[number]) {
			return kernels.ErrMisfit
		}
		if declared.Role == EachRow {
			tensors[number] = withLongRuns(tensors[number])
		}
	}
	work, fits := j.divide(live)
	if !fits {
		return kernels.ErrMisfit
	}
	tasks := min(1+j.rows*p.rowOperations()/taskOperations, max(1, work.blocks), maxTasks)
	hasTotals := p.hasRole(Total, TurnedTotal)
	if hasTotals {
		tasks = max(1, min(tasks, maxTotals, j.rows/rowsForTotals))
	}

	shared := vector.NewSpace()
	defer shared.Release()
	j.prepare(shared)
	err := parallel.Share(team, tasks, func(own iter.Seq[int]) {
		space := vector.NewSpace()
		defer space.Release()
		w := newWorker(j, space)
		for task := range own {
			runTask := func() {
				for block := range work.blocksIn(share(work.blocks, task, tasks)) {
					w.run(block.First, block.Count())
				}
				dead := share(len(work.dead), task, tasks)
				j.clearResults(work.dead[dead.First:dead.End])
			}
			if hasTotals {
				j.turns.Take(task, runTask, w.handOverTotals)
			} else {
				runTask()
			}
		}
	})
	j.storeTotals(shared)
	return err
}

func (j *job) fits(declared Tensor, given kernels.Tensor) bool {
	if len(given.Data) == 0 {
		return false
	}
	if declared.Role == Positions {
		return given.DType == tensor.Int64 && given.CountBefore(-1) == j.rows && given.Size(-1) == 1 && j.areWithin(given, declared.Depth)
	}
	rows, width := declared.Depth, declared.Width
	switch declared.Role {
	case EachRow:
		rows = j.rows
		if given.Stride(-1) != 1 && rows*width > maxScattered {
			return false
		}
	case OneRow:
		rows = 1
	case TurnedTotal:
		rows, width = width, rows
	}
	isMatrixIfItMustBe := declared.Role == EachRow || given.CountBefore(-2) == 1
	return vector.Converts(given.DType) && given.CountBefore(-1) == rows && given.Size(-1) == width && isMatrixIfItMustBe
}

func (j *job) areWithin(positions kernels.Tensor, width int) bool {
	for row := range j.rows {
		if position := positionAt(positions, row); position < 0 || position >= width {
			return false
		}
	}
	return true
}

func positionAt(positions kernels.Tensor, row int) int {
	each := positions.Size(-2)
	return int(binary.NativeEndian.Uint64(positions.Matrix(row/each).From(row%each, 0).Data))
}

// withLongRuns merges the dimensions before the last as far as their strides allow, to leave few, tall matrices.
func withLongRuns(t kernels.Tensor) kernels.Tensor {
	rank := len(t.Sizes)
	if rank <= 2 {
		return t
	}
	inner, rows, stride := rank-2, t.Sizes[rank-2], t.Strides[rank-2]
	for ; inner > 0; inner-- {
		outer := inner - 1
		if rows == 1 {
			stride = t.Strides[outer]
		} else if t.Sizes[outer] != 1 && t.Strides[outer] != rows*stride {
			break
		}
		rows *= t.Sizes[outer]
	}
	t.Sizes = append(t.Sizes[:inner:inner], rows, t.Sizes[rank-1])
	t.Strides = append(t.Strides[:inner:inner], stride, t.Strides[rank-1])
	return t
}

func (j *job) prepare(shared *vector.Space) {
	j.numbers = shared.Rows(1, len(j.Numbers))
	for position, number := range j.Numbers {
		j.numbers.Data[position] = float32(number)
	}
	j.whole = make([]vector.Rows, len(j.Tensors))
	for number, declared := range j.Tensors {
		if declared.Role == Factor || declared.isTotal() {
			// Zeros keep the padding from slowing the product with subnormal numbers.
			j.whole[number] = shared.Zeros(declared.Depth, declared.Width)
		}
		if declared.Role == Factor {
			shared.Load(j.whole[number], j.tensors[number].Matrix(0), declared.extent())
		}
	}
}

func (t Tensor) isTotal() bool { return t.Role == Total || t.Role == TurnedTotal }

func (t Tensor) extent() vector.Extent { return vector.Extent{Rows: t.Depth, Columns: t.Width} }

func (j *job) storeTotals(shared *vector.Space) {
	for number, declared := range j.Tensors {
		if !declared.isTotal() {
			continue
		}
		total, e := j.whole[number], declared.extent()
		if declared.Role == TurnedTotal {
			turned := shared.Rows(e.Columns, e.Rows)
			vector.Transpose(turned, total, e)
			total, e = turned, vector.Extent{Rows: e.Columns, Columns: e.Rows}
		}
		shared.Store(j.tensors[number].Matrix(0), total, e)
	}
}

// worker is one thread.
type worker struct {
	*job
	space *vector.Space
	// registers is where each value is read. That is its own memory, or a float32 operand that needed no copy.
	registers, own []vector.Rows
	ownTotals      []vector.Rows
}

func newWorker(j *job, space *vector.Space) *worker {
	w := &worker{job: j, space: space, registers: make([]vector.Rows, len(j.Registers))}
	for number, width := range j.Registers {
		w.registers[number] = space.Rows(j.blockRows, width)
	}
	w.own = slices.Clone(w.registers)
	w.ownTotals = make([]vector.Rows, len(j.Tensors))
	for number, declared := range j.Tensors {
		if declared.isTotal() {
			w.ownTotals[number] = space.Zeros(declared.Depth, declared.Width)
		}
	}
	return w
}

func (w *worker) handOverTotals() {
	for number, own := range w.ownTotals {
		if own.Data != nil {
			vector.Add.ByElement(w.whole[number], w.whole[number], own, w.Tensors[number].extent())
			clear(own.Data)
		}
	}
}

func (w *worker) at(place Place) vector.Rows {
	switch {
	case place.Register > 0:
		return w.registers[place.Register-1].From(0, place.Column)
	case place.Number > 0:
		return w.numbers.From(0, place.Number-1).Repeated()
	default:
		return vector.Rows{}
	}
}

// run takes a block of rows through the program.
func (w *worker) run(first, rows int) {
	e := vector.Extent{Rows: rows}
	for number := range w.Steps {
		step := &w.Steps[number]
		a, b := w.at(step.A), w.at(step.B)
		if register := step.To.Register - 1; register >= 0 {
			w.registers[register] = w.own[register]
		}
		to := w.at(step.To)
		if step.A == (Place{}) {
			// A fill reads no A, but its routine loads one.
			a = to
		}
		e.Columns = step.Width
		switch step.Action {
		case Load:
			if !w.readsInPlace(step, first, e) {
				w.transfer(step, to, first, e)
			}
		case Store:
			w.transfer(step, a, first, e)
		case ByElement:
			vector.Binary(step.Operation).ByElement(to, a, b, e)
		case ByRow:
			vector.Binary(step.Operation).ByRow(to, a, b, e)
		case Apply:
			vector.Unary(step.Operation).Apply(to, a, e)
		case Round:
			w.space.Round(to, a, tensor.DType(step.Operation), e)
		case Sum:
			vector.Sum(to, a, e)
		case Largest:
			vector.Largest(to, a, e)
		case Product:
			vector.Product(to, a.Factor(), w.whole[step.Tensor], e, w.Tensors[step.Tensor].Depth)
		case Outer:
			vector.AddProduct(w.ownTotals[step.Tensor], a.Transposed(), b, w.Tensors[step.Tensor].extent(), e.Rows)
		case Log, Pick, Put:
			for row := range e.Rows {
				w.runOnNumber(step, to, a, b, first, row)
			}
		}
	}
}

func (w *worker) runOnNumber(step *Step, to, a, b vector.Rows, first, row int) {
	switch step.Action {
	case Log:
		*to.At(row, 0) = float32(math.Log(float64(*a.At(row, 0))))
	case Pick:
		*to.At(row, 0) = *a.At(row, positionAt(w.tensors[step.Tensor], first+row))
	case Put:
		*to.At(row, positionAt(w.tensors[step.Tensor], first+row)) = *b.At(row, 0)
	}
}

// readsInPlace points a load's register at its operand, if the block lies in one matrix of that.
func (w *worker) readsInPlace(load *Step, first int, e vector.Extent) bool {
	given := &w.tensors[load.Tensor]
	each := given.Size(-2)
	if given.DType != tensor.Float32 || w.Tensors[load.Tensor].Role != EachRow || first%each+e.Rows > each {
		return false
	}
	// A step may start in any column, and read whole vectors from there.
	e.Columns += vector.Lanes
	rows, isUsable := given.Matrix(first/each).From(first%each, 0).InPlace(e)
	if isUsable {
		w.registers[load.To.Register-1] = rows
	}
	return isUsable
}

// transfer loads or stores a block.
func (w *worker) transfer(step *Step, register vector.Rows, first int, e vector.Extent) {
	given := &w.tensors[step.Tensor]
	if w.Tensors[step.Tensor].Role == OneRow {
		repeated := given.Matrix(0)
		repeated.Stride = 0
		w.space.Load(register, repeated, e)
		return
	}
	for done, part := range partsOf(given, kernels.Range{First: first, End: first + e.Rows}) {
		if step.Action == Load {
			w.space.Load(register.From(done, 0), part.Stored, part.Extent)
		} else {
			w.space.Store(part.Stored, register.From(done, 0), part.Extent)
		}
	}
}

// matrix is an extent of a tensor's memory.
type matrix struct {
	vector.Stored
	vector.Extent
}

// partsOf gives some rows of a tensor, in a part for each matrix that they reach, after the number of rows before it.
func partsOf(t *kernels.Tensor, rows kernels.Range) iter.Seq2[int, matrix] {
	return func(visit func(int, matrix) bool) {
		each := t.Size(-2)
		for row := rows.First; row < rows.End; {
			e := vector.Extent{Rows: min(rows.End-row, each-row%each), Columns: t.Size(-1)}
			if !visit(row-rows.First, matrix{Stored: t.Matrix(row/each).From(row%each, 0), Extent: e}) {
				return
			}
			row += e.Rows
		}
	}
}
