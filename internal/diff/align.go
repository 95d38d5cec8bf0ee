package diff

import (
	"slices"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/sergi/go-diff/diffmatchpatch"

	"executorch_go/internal/diff/outline"
	"executorch_go/internal/system/generic"
)

// unpaired is the partner of a step that only one method has.
const unpaired = -1

// aligningTime is reached only by large methods that have little in common. What is left by then stays unpaired.
const aligningTime = 10 * time.Second

// alignment pairs the steps of two methods, in order. Partners have the same operator.
type alignment struct {
	old, new             *outline.Method
	oldPlaces, newPlaces *outline.Places
	// oldOf and newOf give each step's partner.
	oldOf, newOf []int
}

// align pairs first the steps that also agree in their weights, and then, between those, any others.
func align(before, after *outline.Method) *alignment {
	a := &alignment{
		old: before, new: after,
		oldPlaces: outline.PlacesIn(before), newPlaces: outline.PlacesIn(after),
		oldOf: slices.Repeat([]int{unpaired}, len(after.Steps)),
		newOf: slices.Repeat([]int{unpaired}, len(before.Steps)),
	}
	deadline := time.Now().Add(aligningTime)
	oldEnd, newEnd := len(before.Steps)-1, len(after.Steps)-1
	a.oldOf[newEnd], a.newOf[oldEnd] = oldEnd, newEnd
	a.pair(span{end: oldEnd}, span{end: newEnd}, withOperands, deadline)

	var oldGap, newGap span
	for position, partner := range a.oldOf {
		if partner == unpaired {
			continue
		}
		oldGap.end, newGap.end = partner, position
		a.pair(oldGap, newGap, func(step outline.Step) string { return step.Operator }, deadline)
		oldGap.start, newGap.start = partner+1, position+1
	}
	return a
}

type span struct{ start, end int }

// withOperands leaves out numbers and shapes, which differ between steps that belong together.
func withOperands(step outline.Step) string {
	text := step.Operator
	for _, operand := range step.Operands {
		text += " " + string(operand.Kind)
		if operand.Kind == outline.Weight {
			text += operand.Text
		}
	}
	return text
}

// pair takes the longest run of equal steps. The library compares text, so each kind of step becomes a character.
func (a *alignment) pair(old, now span, kindOf func(outline.Step) string, deadline time.Time) {
	if old.start == old.end || now.start == now.end {
		return
	}
	const firstCharacter = 0x10000
	characters := map[string]rune{}
	characterOf := func(step outline.Step) rune {
		kind := kindOf(step)
		if characters[kind] == 0 {
			characters[kind] = rune(firstCharacter + len(characters)%(unicode.MaxRune-firstCharacter))
		}
		return characters[kind]
	}
	// It needs two characters at least. A timeout of its own would let it take shortcuts that skip whole layers.
	const padding = "^^"
	oldText := padding + string(generic.Map(a.old.Steps[old.start:old.end], characterOf))
	newText := padding + string(generic.Map(a.new.Steps[now.start:now.end], characterOf))
	runs := (&diffmatchpatch.DiffMatchPatch{}).DiffBisect(oldText, newText, deadline)

	oldAt, newAt := old.start-len(padding), now.start-len(padding)
	for _, run := range runs {
		for range utf8.RuneCountInString(run.Text) {
			isInside := oldAt >= old.start && newAt >= now.start
			if run.Type == diffmatchpatch.DiffEqual && isInside && a.old.Steps[oldAt].Operator == a.new.Steps[newAt].Operator {
				a.oldOf[newAt], a.newOf[oldAt] = oldAt, newAt
			}
			if run.Type != diffmatchpatch.DiffInsert {
				oldAt++
			}
			if run.Type != diffmatchpatch.DiffDelete {
				newAt++
			}
		}
	}
}

// Place says where in a method something is.
type Place struct {
	Instruction int    `json:"instruction"`
	Operator    string `json:"operator"`
	// Weight is the nearest that has a name, if there is one.
	Weight string `json:"nearest_weight"`
}

func placeOf(method *outline.Method, places *outline.Places, position int) Place {
	step := method.Steps[position]
	return Place{Instruction: step.Instruction, Operator: step.Operator, Weight: places.NearestWeight(position)}
}

func (a *alignment) oldPlace(position int) Place { return placeOf(a.old, a.oldPlaces, position) }

func (a *alignment) newPlace(position int) Place { return placeOf(a.new, a.newPlaces, position) }
