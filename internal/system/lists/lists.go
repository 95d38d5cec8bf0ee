// Package lists has what package slices lacks.
package lists

// Map changes each item. It never returns nil, which JSON would write as null and not as a list.
func Map[From, To any](items []From, change func(From) To) []To {
	changed := make([]To, len(items))
	for position, item := range items {
		changed[position] = change(item)
	}
	return changed
}
