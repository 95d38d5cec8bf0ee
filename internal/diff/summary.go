package diff

import (
	"fmt"
	"slices"
	"strings"

	"executorch_go/internal/diff/layers"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
)

// screenLines is what a terminal shows by default, less a prompt.
const screenLines = 23

// Summary is String if that fits a screen. Otherwise it folds the keys of repeated layers, and cuts each section short.
func (f Findings) Summary() string {
	if sections := f.sections(len(f.outputs())); lineCount(sections) <= screenLines {
		return text(sections)
	}
	const resultsShown, methodsShown = 3, 3
	var others []section
	if left := len(f.Methods) - methodsShown; left > 0 {
		f.Methods = f.Methods[:methodsShown]
		others = []section{{heading: "and " + counted(left, "more method")}}
	}
	sections := f.sections(resultsShown)
	if len(f.Keys) > 0 {
		sections[len(sections)-1] = foldedKeys(f.Keys)
	}
	const hint = "For every difference, give --all, or call details()."
	return text(shortened(append(sections, others...), screenLines-1)) + "\n" + hint
}

func lineCount(sections []section) (count int) {
	for _, s := range sections {
		count += 1 + len(s.lines)
	}
	return count
}

// shortened takes lines from the longest sections, each of which has the most telling first.
func shortened(sections []section, room int) []section {
	for most := room; ; most-- {
		cut := generic.Map(sections, func(s section) section {
			if left := len(s.lines) - most; left > 0 {
				s.lines = append(s.lines[:most-1:most-1], fmt.Sprintf("and %d more lines", left+1))
			}
			return s
		})
		if lineCount(cut) <= room {
			return cut
		}
	}
}

// foldedKeys has a line for each weight of a layer, in the order of the one that moved most.
func foldedKeys(changes []*TensorChange) section {
	all := tellings(changes)
	prefix := layers.CommonPrefix(generic.Map(all, func(t telling) string { return t.key }))
	items := generic.Map(all, func(t telling) layers.Item {
		return layers.Item{Name: strings.TrimPrefix(t.key, prefix), Kind: t.kind}
	})
	folded := section{heading: "keys"}
	if prefix != "" {
		folded.heading += " under " + system.Quote(prefix)
	}
	folded.heading += ": " + countsOf(all)
	for _, group := range layers.Fold(items) {
		members := generic.Map(group.Members, func(position int) telling { return all[position] })
		place := system.Quote(group.PartOf(items[group.Members[0]].Name))
		folded.lines = append(folded.lines, sentenceFor(group.Name, members, place))
	}
	return folded
}

// countsOf shows what the lines that are cut may have said.
func countsOf(all []telling) string {
	counts := map[Change]int{}
	for _, t := range all {
		counts[t.change]++
	}
	var parts []string
	for _, change := range []Change{Changed, renamed, Added, Dropped} {
		if counts[change] > 0 {
			parts = append(parts, fmt.Sprint(counts[change], " ", change))
		}
	}
	return strings.Join(parts, ", ")
}

// sentenceFor takes the place of the first member, which has moved most.
func sentenceFor(name string, members []telling, place string) string {
	first, last := members[0], members[len(members)-1]
	subject := system.Quote(name)
	switch {
	case len(members) == 1 && first.key == "":
		return first.String()
	case len(members) == 1:
		return subject + " " + first.predicate
	case first.key == "":
		return fmt.Sprintf("unnamed data differs in %d places; %s", len(members), first)
	case !slices.ContainsFunc(members, func(t telling) bool { return t.predicate != first.predicate }):
		return fmt.Sprintf("%s: each of %d %s", subject, len(members), first.predicate)
	case first.kind == measured:
		span := strings.Join(slices.Compact([]string{percent(last.relative), percent(first.relative)}), " to ")
		return fmt.Sprintf("%s: %d changed by %s, most in %s", subject, len(members), span, place)
	default:
		return fmt.Sprintf("%s: %d differ; for one, that in %s %s", subject, len(members), place, first.predicate)
	}
}
