package diff

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"executorch_go/internal/diff/outline"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
)

var roleWords = map[outline.Role]string{outline.LoRAScale: "LoRA's scale (alpha / rank)", outline.NormEpsilon: "a norm's epsilon"}

var stepWords = map[Change]string{
	Added:    "a step was added",
	Dropped:  "a step was dropped",
	Reshaped: "a tensor has another dtype or shape",
	Rewired:  "a step reads other values",
}

func (p Place) String() string {
	text := fmt.Sprintf("instruction %d (%s)", p.Instruction, p.Operator)
	if p.Weight != "" {
		text += ", near " + system.Quote(p.Weight)
	}
	return text
}

func (c FactChange) String() string {
	switch {
	case c.Old == "":
		return fmt.Sprintf("%s is new: %s", c.What, c.New)
	case c.New == "":
		return fmt.Sprintf("%s is no longer %s", c.What, c.Old)
	default:
		return fmt.Sprintf("%s went from %s to %s", c.What, c.Old, c.New)
	}
}

func (c OperatorCount) String() string {
	return fmt.Sprintf("calls of %s went from %d to %d", c.Operator, c.Old, c.New)
}

func (c NumberChange) String() string {
	what := cmp.Or(roleWords[c.Role], "a number")
	if strings.HasPrefix(c.New, `"`) {
		what = "an argument"
	}
	return fmt.Sprintf("%s went from %s to %s %s", what, c.Old, c.New, inPlaces(c.Count, c.First))
}

func (c StepChange) String() string { return stepWords[c.Change] + " " + inPlaces(c.Count, c.First) }

func inPlaces(count int, first Place) string {
	if count == 1 {
		return fmt.Sprint("at ", first)
	}
	return fmt.Sprintf("in %d places, first at %s", count, first)
}

// sentences puts the likeliest causes first. Other sizes among the numbers mostly follow from the signature.
func (c MethodChange) sentences() []string {
	if c.Change != Changed {
		return []string{"it was " + string(c.Change)}
	}
	var knownNumbers, otherNumbers, shapes, steps []string
	for _, number := range c.Numbers {
		if number.Role != "" {
			knownNumbers = append(knownNumbers, number.String())
		} else {
			otherNumbers = append(otherNumbers, number.String())
		}
	}
	for _, step := range c.Steps {
		if step.Change == Reshaped {
			shapes = append(shapes, step.String())
		} else {
			steps = append(steps, step.String())
		}
	}
	return slices.Concat(knownNumbers, generic.Map(c.Signature, FactChange.String), steps, otherNumbers, shapes)
}

// telling is one sentence about a key.
type telling struct {
	key, subject, predicate string
	change                  Change
	// kind is the same for the sentences that may be folded into one.
	kind     string
	relative float64
}

// renamed stands for a key that was dropped, and one that was added with its values.
const renamed Change = "renamed"

// measured is the kind of a key of which only the values moved, by a known share.
const measured = "measured"

func (t telling) String() string { return t.subject + " " + t.predicate }

func tensorSentences(changes []*TensorChange) []string {
	return generic.Map(tellings(changes), telling.String)
}

// tellings gives two keys that were swapped one sentence, and so the old and the new name of one.
func tellings(changes []*TensorChange) (all []telling) {
	byKey, isTold := map[string]TensorChange{}, map[string]bool{}
	for _, c := range changes {
		if c.Key != "" {
			byKey[c.Key] = *c
		}
	}
	isRenamed := func(c *TensorChange) bool { return c.Change == Added && byKey[c.TakenFrom].Change == Dropped }
	for _, c := range changes {
		isTold[c.TakenFrom] = isTold[c.TakenFrom] || isRenamed(c)
	}
	for _, c := range changes {
		t := telling{change: c.Change, key: c.Key, subject: c.name(), predicate: c.whatHappened(), kind: fmt.Sprint(c.Change, c.Old, c.New, c.TakenFrom != "")}
		switch {
		case isTold[c.Key]:
			continue
		case c.Key != "" && byKey[c.TakenFrom].TakenFrom == c.Key:
			isTold[c.TakenFrom] = true
			t.kind, t.predicate = "swapped", fmt.Sprintf("and %s were swapped", system.Quote(c.TakenFrom))
		case isRenamed(c):
			t.key, t.subject = c.TakenFrom, system.Quote(c.TakenFrom)
			t.change = renamed
			t.kind, t.predicate = "renamed", "was renamed to "+system.Quote(c.Key)
		case c.Values.isNotFinite():
			t.kind = "not finite"
		case c.Old == c.New && c.TakenFrom == "" && c.Values != nil && c.Values.Relative != nil:
			t.kind, t.relative = measured, *c.Values.Relative
		}
		all = append(all, t)
	}
	return all
}

func (c *TensorChange) name() string {
	switch {
	case c.Key != "" || c.Place == nil:
		return system.Quote(c.Key)
	case c.Place.Weight != "":
		return fmt.Sprintf("the unnamed data of %s,", c.Place)
	default:
		return fmt.Sprintf("the unnamed data of %s", c.Place)
	}
}

func (c *TensorChange) whatHappened() string {
	if c.Change != Changed {
		return fmt.Sprintf("was %s: %s", c.Change, cmp.Or(c.Old, c.New))
	}
	var parts []string
	if c.Old != c.New {
		parts = append(parts, fmt.Sprintf("went from %s to %s", c.Old, c.New))
	}
	if c.Values != nil {
		parts = append(parts, c.Values.words(strings.HasPrefix(c.New, "a blob")))
	}
	if c.TakenFrom != "" {
		parts = append(parts, fmt.Sprintf("has the values that %s had", system.Quote(c.TakenFrom)))
	}
	return strings.Join(parts, ", and ")
}

func (m *Movement) words(isBlob bool) string {
	extent := fmt.Sprintf("in %d of %s", m.Differing, counted(m.Elements, "element"))
	switch {
	case m.Differing == 0, isBlob && m.Sampled:
		return "changed"
	case isBlob:
		return "changed in " + counted(m.Differing, "byte")
	case m.Factor != nil && m.Sampled:
		return fmt.Sprintf("was scaled by about %.6g", *m.Factor)
	case m.Factor != nil:
		return fmt.Sprintf("was scaled by %.6g", *m.Factor)
	case m.Sampled && (m.Relative == nil || *m.Relative == 0):
		return "changed"
	case m.Sampled:
		return "changed by about " + percent(*m.Relative)
	case m.Relative != nil:
		return fmt.Sprintf("changed by %s, %s", percent(*m.Relative), extent)
	case m.isNotFinite():
		return fmt.Sprintf("changed %s, to or from values that are not finite", extent)
	default:
		return fmt.Sprintf("changed %s, from all zeros", extent)
	}
}

func counted[Int int | int64](count Int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}

// percent has two significant digits.
func percent(share float64) string {
	rounded, _ := strconv.ParseFloat(fmt.Sprintf("%.2g", 100*share), 64)
	return fmt.Sprintf("%.6g%%", rounded)
}
