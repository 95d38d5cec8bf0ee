// Package generic has the small generic functions that the standard library lacks.
package generic

// Map changes each item. It never returns nil, which a file of JSON would hold as null.
func Map[From, To any](items []From, change func(From) To) []To {
	changed := make([]To, len(items))
	for position, item := range items {
		changed[position] = change(item)
	}
	return changed
}

// DivideUp is the number of parts of some size that hold a count.
func DivideUp[Int int | int64](count, size Int) Int { return (count + size - 1) / size }

// RoundUp is the least multiple of a size that holds a count.
func RoundUp[Int int | int64](count, size Int) Int { return DivideUp(count, size) * size }
