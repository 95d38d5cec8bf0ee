package trace

import "slices"

// formula is a polynomial in the shape. It has the factor of rows^i·length^j at [i][j].
type formula [2][3]int64

// samples has a number's value for each of two counts of rows and three lengths, which follow each other.
type samples [2][3]int64

func constant(number int64) formula { return formula{{number}} }

func (f formula) isConstant() bool { return f == constant(f[0][0]) }

func (f formula) at(shape Shape) int64 {
	inLength := func(factors [3]int64) int64 { return factors[0] + shape.Length*(factors[1]+shape.Length*factors[2]) }
	return inLength(f[0]) + shape.Rows*inLength(f[1])
}

// largest is its upper bound as the size of a tensor, which only grows or only shrinks along either axis.
func (f formula) largest(bounds Shape) int64 {
	return slices.Max([]int64{
		f.at(bounds),
		f.at(Shape{Rows: 1, Length: bounds.Length}),
		f.at(Shape{Rows: bounds.Rows, Length: 1}),
		f.at(Shape{Rows: 1, Length: 1}),
	})
}

// interpolate finds the formula through samples that begin at a shape, if that has whole factors.
func (s samples) interpolate(first Shape) (f formula, isWhole bool) {
	fewer, isFewerWhole := parabola(s[0], first.Length)
	more, isMoreWhole := parabola(s[1], first.Length)
	for power := range f[0] {
		f[1][power] = more[power] - fewer[power]
		f[0][power] = fewer[power] - first.Rows*f[1][power]
	}
	return f, isFewerWhole && isMoreWhole
}

// parabola gives the factors of the one through values at x, x+1 and x+2.
func parabola(values [3]int64, x int64) (factors [3]int64, isWhole bool) {
	slope := values[1] - values[0]
	curvature := values[2] - values[1] - slope
	factors[2] = curvature / 2
	factors[1] = slope - factors[2]*(2*x+1)
	factors[0] = values[0] - x*(factors[1]+x*factors[2])
	return factors, curvature%2 == 0
}
