package weights

import (
	"slices"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/model/lora"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
)

// Renaming changes a prefix. Exports of one model differ by the attribute of the wrapper around it.
type Renaming struct{ Old, New string }

// Apply leaves a name without the old prefix as it is.
func (r Renaming) Apply(name string) string {
	if rest, hasPrefix := strings.CutPrefix(name, r.Old); hasPrefix {
		return r.New + rest
	}
	return name
}

// leftOver lists the names that the renaming does not turn into targets.
func (r Renaming) leftOver(names []string, targets map[string]bool) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return targets[r.Apply(name)] })
}

// renamingsOf lists the ways to turn a name into a target by dropping its first bytes, up to a dot.
func renamingsOf(name string, dropped int, targets []string) []Renaming {
	var renamings []Renaming
	kept := name[dropped:]
	for _, target := range targets {
		if prefix, fits := strings.CutSuffix(target, kept); fits && (prefix == "" || strings.HasSuffix(prefix, ".")) {
			renamings = append(renamings, Renaming{Old: name[:dropped], New: prefix})
		}
	}
	return renamings
}

// partStarts lists where each part of a dotted name begins.
func partStarts(name string) []int {
	starts := []int{0}
	for position, letter := range name {
		if letter == '.' {
			starts = append(starts, position+1)
		}
	}
	return starts
}

// FindRenaming returns the change of prefix that turns every name into a target and drops the least, or nil.
// Two such changes are an error.
func FindRenaming(names, targets []string) (*Renaming, error) {
	isTarget := setOf(targets)
	misfits := func(renaming Renaming) bool {
		return slices.ContainsFunc(names, func(name string) bool { return !isTarget[renaming.Apply(name)] })
	}
	if !misfits(Renaming{}) {
		return &Renaming{}, nil
	}
	first := names[0]
	for _, dropped := range partStarts(first) {
		if slices.ContainsFunc(names, func(name string) bool { return !strings.HasPrefix(name, first[:dropped]) }) {
			break
		}
		fitting := slices.DeleteFunc(renamingsOf(first, dropped, targets), misfits)
		if len(fitting) == 1 {
			return &fitting[0], nil
		}
		if len(fitting) > 1 {
			meanings := generic.Map(fitting, func(renaming Renaming) string { return renaming.Apply(first) })
			return nil, fault.InvalidArgument.Errorf("%s is ambiguous: it could be %s", system.Quote(first), system.QuoteAll(meanings))
		}
	}
	return nil, nil
}

// Unmatched lists the names to blame when there is no renaming: those that the most promising one leaves over.
func Unmatched(names, targets []string) []string {
	isTarget := setOf(targets)
	fewest := Renaming{}.leftOver(names, isTarget)
	// Any name may be the odd one out, so a few are tried.
	for position := 0; position < len(names); position += max(len(names)/3, 1) {
		for _, dropped := range partStarts(names[position]) {
			renamings := renamingsOf(names[position], dropped, targets)
			if len(renamings) == 0 {
				continue
			}
			if left := renamings[0].leftOver(names, isTarget); len(left) < len(fewest) {
				fewest = left
			}
			break
		}
	}
	if len(fewest) == 0 {
		return names
	}
	return fewest
}

// movesWeights reports whether a renaming changes more than the wrapper, as from an encoder to a decoder or from one
// layer to the next. known has all the names of the program that the weights go to.
func (r Renaming) movesWeights(names, known []string) bool {
	if r.Old == r.New {
		return false
	}
	oldName := slices.Min(names)
	newName := r.Apply(oldName)
	oldRoot, oldPath := lora.SplitRoot(oldName)
	newRoot, newPath := lora.SplitRoot(newName)
	if oldRoot != "" && newRoot != "" {
		// Both say where the base model begins.
		return oldPath != newPath
	}

	dropped, added, kept := differingParts(oldPath, newPath)
	// transformers keeps a model's body under this name, and a wrapper may hold only that.
	isMoreThanBody := func(parts []string) bool { return len(parts) > 0 && !slices.Equal(parts, []string{"model"}) }
	namesItsBase := slices.ContainsFunc(known, func(name string) bool { return !lora.IsAdapterWeight(name) })
	switch changed := slices.Concat(dropped, added); {
	case oldRoot != "" && isMoreThanBody(dropped), newRoot != "" && isMoreThanBody(added):
		return true
	case min(len(dropped), len(added)) > 1 && (dropped[0] == added[0] || !namesItsBase):
		// Nothing below could tell two wrappers from a wrapper and a module.
		return true
	case len(changed) > 1 && slices.ContainsFunc(changed, isNumber):
		// A wrapper may be an nn.Sequential, but otherwise a number is the index of a layer.
		return true
	case len(dropped) == 0:
		return false
	}
	// If the program has a module that fits the old name better, what was dropped is no wrapper.
	module := "." + dropped[len(dropped)-1] + "."
	for _, part := range kept[:max(len(kept)-1, 0)] {
		if lora.IsAdapterWeight(part) {
			break
		}
		module += part + "."
	}
	isInModule := func(name string) bool { return strings.Contains("."+name, module) }
	return !isInModule(newName) && slices.ContainsFunc(known, isInModule)
}

// differingParts splits two dotted names into the end that they share, and what each has before that.
func differingParts(oldName, newName string) (dropped, added, kept []string) {
	oldParts := strings.Split(oldName, ".")
	dropped, added = oldParts, strings.Split(newName, ".")
	for len(dropped) > 0 && len(added) > 0 && dropped[len(dropped)-1] == added[len(added)-1] {
		dropped = dropped[:len(dropped)-1]
		added = added[:len(added)-1]
	}
	return dropped, added, oldParts[len(dropped):]
}

func isNumber(part string) bool { return part != "" && strings.Trim(part, "0123456789") == "" }
