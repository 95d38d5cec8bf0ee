package main

import "math"

// general and vector are a machine's registers, of which it has as many as are asked for until it allocates them.
type (
	general any
	vector  any
)

// address is base + index×scale + offset.
type address struct {
	base, index   general
	scale, offset int
}

func at(base general, offset int) address { return address{base: base, offset: offset} }

func (a address) indexed(index general, scale int) address {
	a.index, a.scale = index, scale
	return a
}

func (a address) plus(offset int) address {
	a.offset += offset
	return a
}

// operation works on each lane of a and b.
type operation int

const (
	add operation = iota
	subtract
	multiply
	divide
	// larger is b if either is NaN. The next two are NaN if b is, and may be either if only a is.
	larger
	largerOrNaN
	smallerOrNaN
	and
	or
	addIntegers
	largerInteger
)

// function works on each lane of one vector.
type function int

const (
	squareRoot function = iota
	toFloat
	toNearestInteger
)

type shift int

const (
	left shift = iota
	right
	rightSigned
)

const floatBytes, halfBytes = 4, 2

// floatType is a dtype that routines read.
type floatType struct {
	name  string
	bytes int
	// lostBits is how many fewer it has than a float32.
	lostBits int
}

var (
	float32Type  = floatType{name: "Float32", bytes: floatBytes}
	bfloat16Type = floatType{name: "BFloat16", bytes: halfBytes, lostBits: 16}
	float16Type  = floatType{name: "Float16", bytes: halfBytes, lostBits: 13}
	floatTypes   = []floatType{float32Type, bfloat16Type, float16Type}
)

// place names one of the type's routines in the table.
func (t floatType) place(routine string) string { return "floats[tensor." + t.name + "]." + routine }

// machine has the instructions of one processor. The routines are written once, in its terms.
type machine interface {
	control
	transfers
	arithmetic
	// lanes is how many float32 a vector holds.
	lanes() int
	// wide is the machine for loops that need few vectors. Its own may be several registers each.
	wide() machine
}

type control interface {
	begin(name, signature string)
	end()
	argument(name string) general
	newCounter() general
	copyOf(source general) general
	advance(pointer general, bytes int)
	addTo(total, term general)
	// addArgument needs no register for it.
	addArgument(total general, name string)
	multiplyBy(product, factor general)
	halve(number general)
	label(name string)
	jump(label string)
	jumpIfZero(count general, label string)
	jumpIfLess(a, b general, label string)
	// countDown jumps if that leaves zero, or else unless it does.
	countDown(count general, label string, ifZero bool)
}

type transfers interface {
	// prefetch asks for the first cache, or else the second.
	prefetch(a address, isFirst bool)
	// load and broadcast widen to float32.
	load(a address, t floatType) vector
	broadcast(a address, t floatType) vector
	// loadRow gives some vectors of words that follow each other.
	loadRow(a address, count int) []vector
	// loadBytes widens int8 to int32.
	loadBytes(a address) vector
	store(a address, v vector)
	storeFloat16(a address, v vector)
	storeLowHalves(a address, v vector)
	// foldInto combines the lanes of a vector, which it spoils, with a number in memory.
	foldInto(a address, v vector, op operation)
	// addAcross adds the sum of each of four vectors, which it spoils, to one of four numbers in memory.
	addAcross(a address, sums []vector)
	// transposeBlock moves a square of transposedSide rows.
	transposeBlock(to, from, toStride, fromStride general)
}

type arithmetic interface {
	// constant may be memory, and so only the last operand of an operation. filled is a register that is only read.
	constant(pattern uint32) vector
	filled(pattern uint32) vector
	zero() vector
	copy(v vector) vector
	apply(op operation, a, b vector) vector
	accumulate(op operation, total, b vector)
	call(f function, v vector) vector
	shift(direction shift, v vector, bits int) vector
	addProduct(sum, a, b vector)
	// addProductWith reads b from memory.
	addProductWith(sum, a vector, b address)
	subtractProduct(sum, a, b vector)
	// multiplyAdd gives a×b + c, and spoils a.
	multiplyAdd(a, b, c vector) vector
	// replaceWhereNaN gives v with another number in the lanes where x is NaN. It spoils both.
	replaceWhereNaN(x, v, replacement vector) vector
	// loadFactor gives one word of a product's left factor, for addWords.
	loadFactor(a address) vector
	addWords(kind string, sum, words, factor vector)
}

func bitsOf(value float64) uint32 { return math.Float32bits(float32(value)) }

func repeatWhile(m machine, counter general, label string) { m.countDown(counter, label, false) }

// zeros makes rows of cleared vectors.
func zeros(m machine, rows, vectors int) [][]vector {
	sums := make([][]vector, rows)
	for row := range sums {
		for range vectors {
			sums[row] = append(sums[row], m.zero())
		}
	}
	return sums
}
