package diff

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
)

// Findings is what `executorch-go diff` reports.
type Findings struct {
	Settings []FactChange    `json:"settings"`
	Methods  []MethodChange  `json:"methods"`
	Keys     []*TensorChange `json:"keys"`
	// Run is nil unless both programs were run.
	Run *Run `json:"run"`
}

// Run is how the calls of a method differed.
type Run struct {
	Method string `json:"method"`
	// StepsWereSeen is false for programs with delegates, whose runtime shows none.
	StepsWereSeen bool           `json:"steps_were_seen"`
	FirstStep     *Parting       `json:"first_step"`
	Outputs       []OutputChange `json:"outputs"`
}

// OutputChange is a result that differs beyond its tolerance.
type OutputChange struct {
	Name        string   `json:"name"`
	Relative    *float64 `json:"relative_change"`
	Description string   `json:"description"`
}

// section is some lines under a heading.
type section struct {
	heading string
	lines   []string
}

func text(sections []section) string {
	return strings.Join(generic.Map(sections, func(s section) string {
		return strings.Join(generic.Map(append([]string{s.heading}, s.lines...), printable), "\n  ")
	}), "\n")
}

// String has a line for each difference, under headings.
func (f Findings) String() string { return text(f.sections(len(f.outputs()))) }

func (f Findings) outputs() []OutputChange {
	if f.Run == nil {
		return nil
	}
	return f.Run.Outputs
}

// sections lists up to that many of a run's results. Any keys come last.
func (f Findings) sections(results int) (sections []section) {
	add := func(heading string, lines []string) {
		if len(lines) > 0 {
			sections = append(sections, section{heading: heading, lines: lines})
		}
	}
	if f.Run != nil {
		add("running "+system.Quote(f.Run.Method), f.Run.sentences(results))
	}
	add("settings", generic.Map(f.Settings, FactChange.String))
	for _, method := range f.Methods {
		add("method "+system.Quote(method.Name), slices.Concat(method.sentences(), generic.Map(method.Operators, OperatorCount.String)))
	}
	add("keys", tensorSentences(f.Keys))
	return sections
}

func (r *Run) sentences(shown int) (lines []string) {
	if step := r.FirstStep; step != nil {
		lines = []string{fmt.Sprint("they part at ", step.Place)}
		if step.Relative != nil {
			lines[0] += ", by about " + percent(*step.Relative)
		}
		for _, change := range step.After {
			lines = append(lines, fmt.Sprint("just before that, ", change))
		}
	} else if !r.StepsWereSeen {
		lines = []string{"ExecuTorch's runtime shows no steps of a program with delegates"}
	}
	if len(r.Outputs) == 0 {
		return append(lines, "all results agree within the usual tolerances")
	}
	lines = append(lines, fmt.Sprintf("they differ in %s, the most changed first:", counted(len(r.Outputs), "result")))
	for position, output := range r.Outputs {
		if position == shown {
			return append(lines, fmt.Sprintf("  and %d more", len(r.Outputs)-shown))
		}
		lines = append(lines, fmt.Sprintf("  %s: %s", system.Quote(output.Name), output.Description))
	}
	return lines
}

// So that each kind of cause is among the first five lines of a test's failure.
const inputLines, programLines, weightLines = 1, 2, 3

// CausesSinceGolden opens the failure of a test whose old side is a golden file.
func (r Report) CausesSinceGolden() []string {
	var program []string
	for _, method := range r.Methods {
		switch method.Change {
		case Changed:
			program = append(program, method.sentences()...)
		case Dropped:
			program = append(program, "the golden file is of method "+system.Quote(method.Name))
		}
	}
	causes := slices.Concat(
		firstOf("The inputs changed", tensorSentences(r.Inputs), inputLines),
		firstOf("The program changed", program, programLines),
		firstOf("The weights changed", tensorSentences(r.Keys), weightLines),
	)
	if len(causes) > 0 {
		return causes
	}
	guess := "so look to the processor, to random operators, or to state that earlier calls left"
	if len(r.Settings) > 0 {
		guess = "but " + strings.Join(generic.Map(r.Settings, FactChange.String), "; ")
	}
	return []string{printable("The inputs, the program and its weights are as they were, " + guess + ".")}
}

// CausesAgainstEager does so where the old side is an eager module's weights. Equal values in another dtype are no cause.
func (r Report) CausesAgainstEager() []string {
	moved := slices.DeleteFunc(slices.Clone(r.Keys), func(change *TensorChange) bool { return change.Values == nil })
	return firstOf("From the eager module's weights to the program's", tensorSentences(moved), weightLines)
}

func firstOf(heading string, changes []string, count int) []string {
	lines := generic.Map(changes, func(change string) string { return heading + ": " + printable(change) })
	if len(lines) > count {
		lines[count-1] += fmt.Sprintf(" (and %d more)", len(lines)-count)
	}
	return lines[:min(count, len(lines))]
}

// printable escapes what a terminal would act on.
func printable(line string) string {
	return strings.Join(generic.Map([]rune(line), func(letter rune) string {
		if strconv.IsPrint(letter) {
			return string(letter)
		}
		return strings.Trim(strconv.QuoteRune(letter), "'")
	}), "")
}
