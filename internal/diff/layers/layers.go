// Package layers folds names that differ only in their numbers, such as those of one weight in each layer.
package layers

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Item is a name, and what else must agree for it to be folded with others.
type Item struct {
	Name string `json:"name"`
	Kind string `json:"kind"`
}

// Group is some items under one name, such as "layers.{0-31}.up.weight".
type Group struct {
	Name string `json:"name"`
	// Members are the positions of the items.
	Members []int `json:"members"`
}

// A set of numbers with more runs than this is cut short.
const mostRuns = 4

// Fold keeps the order in which groups first appear.
func Fold(items []Item) (groups []Group) {
	positions := map[Item]int{}
	for number, item := range items {
		parts := strings.Split(item.Name, ".")
		for place, part := range parts {
			// The sign tells a number from any other part.
			parts[place] = "-" + part
			if _, isNumber := numberIn(part); isNumber {
				parts[place] = "+"
			}
		}
		key := Item{Name: strings.Join(parts, "."), Kind: item.Kind}
		if _, isKnown := positions[key]; !isKnown {
			positions[key] = len(groups)
			groups = append(groups, Group{})
		}
		group := &groups[positions[key]]
		group.Members = append(group.Members, number)
	}
	for position, group := range groups {
		groups[position].Name = nameOf(items, group.Members)
	}
	return groups
}

func numberIn(part string) (number int, isNumber bool) {
	number, err := strconv.Atoi(part)
	return number, err == nil && number >= 0 && strconv.Itoa(number) == part
}

func nameOf(items []Item, members []int) string {
	parts := strings.Split(items[members[0]].Name, ".")
	numbers := make([][]int, len(parts))
	for _, member := range members {
		for place, part := range strings.Split(items[member].Name, ".") {
			if number, isNumber := numberIn(part); isNumber {
				numbers[place] = append(numbers[place], number)
			}
		}
	}
	for place, own := range numbers {
		slices.Sort(own)
		if own = slices.Compact(own); len(own) > 1 {
			parts[place] = "{" + runsOf(own) + "}"
		}
	}
	return strings.Join(parts, ".")
}

// runsOf takes rising numbers.
func runsOf(numbers []int) string {
	var runs []string
	first := 0
	for last, number := range numbers {
		if last+1 < len(numbers) && numbers[last+1] == number+1 {
			continue
		}
		if first == last {
			runs = append(runs, strconv.Itoa(number))
		} else {
			runs = append(runs, fmt.Sprintf("%d-%d", numbers[first], number))
		}
		first = last + 1
	}
	if len(runs) > mostRuns {
		runs = append(runs[:2:2], "...", runs[len(runs)-1])
	}
	return strings.Join(runs, ",")
}

// PartOf is a member's name up to the last number that its group's name folds, such as "layers.7".
func (g Group) PartOf(member string) string {
	parts, own := strings.Split(g.Name, "."), strings.Split(member, ".")
	for len(own) > 1 && parts[len(parts)-1] == own[len(own)-1] {
		parts, own = parts[:len(parts)-1], own[:len(own)-1]
	}
	return strings.Join(own, ".")
}

// CommonPrefix is the whole dotted parts with which all names begin. It leaves the word before a number, such as "layers".
func CommonPrefix(names []string) string {
	if len(names) == 0 {
		return ""
	}
	prefix, shorter := "", ""
	for part := range strings.SplitAfterSeq(names[0], ".") {
		_, isNumber := numberIn(strings.TrimSuffix(part, "."))
		lacksIt := func(name string) bool { return !strings.HasPrefix(name, prefix+part) }
		if isNumber {
			return shorter
		}
		if !strings.HasSuffix(part, ".") || slices.ContainsFunc(names, lacksIt) {
			break
		}
		shorter, prefix = prefix, prefix+part
	}
	return prefix
}
