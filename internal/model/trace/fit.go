package trace

import (
	"fmt"
	"slices"

	"executorch_go/fault"
	"executorch_go/internal/system"
)

// grid has the recordings that formulas are fitted to, as samples has their numbers.
type grid [2][3]*Recording

// fit is a model's step for any shape.
type fit struct {
	// first has the steps. Their numbers are in calls and graph, which have a list of formulas for each step.
	first        *Recording
	calls, graph [][]formula
	// comparisons is keyed by site.
	comparisons map[string]formula
}

func (g *grid) fit() (_ *fit, err error) {
	f := &fit{first: g[0][0]}
	if f.calls, err = g.fitSteps(calls); err != nil {
		return nil, err
	}
	if f.graph, err = g.fitSteps(graph); err != nil {
		return nil, err
	}
	f.comparisons, err = g.fitComparisons()
	return f, err
}

func (g *grid) fitSteps(steps track) ([][]formula, error) {
	first := g[0][0]
	for _, other := range slices.Concat(g[0][1:], g[1][:]) {
		if err := steps.requireAlike(first, other); err != nil {
			return nil, err
		}
	}
	// Layers repeat, so few steps have operations of their own.
	known := map[samples][]formula{}
	fitted := make([][]formula, len(steps(first)))
	for position, step := range steps(first) {
		operations := g.sample(func(r *Recording) int64 { return int64(steps(r)[position].Operation) })
		if known[operations] == nil {
			formulas, isWhole := g.fitNumbers(func(r *Recording) []int64 { return r.Operations[steps(r)[position].Operation].numbers() })
			if !isWhole {
				return nil, first.irregular(step.Module)
			}
			known[operations] = formulas
		}
		fitted[position] = known[operations]
	}
	return fitted, nil
}

func (g *grid) sample(number func(*Recording) int64) (s samples) {
	for i, row := range g {
		for j, recording := range row {
			s[i][j] = number(recording)
		}
	}
	return s
}

func (g *grid) fitNumbers(numbers func(*Recording) []int64) (formulas []formula, isWhole bool) {
	formulas = make([]formula, len(numbers(g[0][0])))
	for position := range formulas {
		values := g.sample(func(r *Recording) int64 { return numbers(r)[position] })
		if formulas[position], isWhole = values.interpolate(g[0][0].shape); !isWhole {
			return nil, false
		}
	}
	return formulas, true
}

// fitComparisons leaves out those that some recordings lack, so that checkComparisons refuses them.
func (g *grid) fitComparisons() (map[string]formula, error) {
	values, counts := map[string]samples{}, map[string]int{}
	for i, row := range g {
		for j, recording := range row {
			for _, comparison := range recording.Comparisons {
				site := values[comparison.Site]
				site[i][j] = comparison.Difference
				values[comparison.Site] = site
				counts[comparison.Site]++
			}
		}
	}
	fitted := map[string]formula{}
	for site, differences := range values {
		if f, isWhole := differences.interpolate(g[0][0].shape); isWhole && counts[site] == len(g)*len(g[0]) {
			fitted[site] = f
		}
	}
	for _, recording := range slices.Concat(g[0][:], g[1][:]) {
		if err := checkComparisons(fitted, recording); err != nil {
			return nil, err
		}
	}
	return fitted, nil
}

// check fails unless a recording is what the fit says. Its graph counts only if it has one.
func (f *fit) check(r *Recording) error {
	if err := f.checkSteps(calls, f.calls, r); err != nil {
		return err
	}
	if len(r.Graph) > 0 {
		if err := f.checkSteps(graph, f.graph, r); err != nil {
			return err
		}
	}
	return checkComparisons(f.comparisons, r)
}

func (f *fit) checkSteps(steps track, formulas [][]formula, r *Recording) error {
	if err := steps.requireAlike(f.first, r); err != nil {
		return err
	}
	agrees := func(fitted formula, number int64) bool { return fitted.at(r.shape) == number }
	for position, step := range steps(r) {
		if !slices.EqualFunc(formulas[position], r.Operations[step.Operation].numbers(), agrees) {
			return r.irregular(step.Module)
		}
	}
	return nil
}

func checkComparisons(formulas map[string]formula, r *Recording) error {
	for _, comparison := range r.Comparisons {
		fitted, isKnown := formulas[comparison.Site]
		switch {
		case !isKnown || fitted.at(r.shape) != comparison.Difference:
			return r.misfit(comparison.Module, "tests the shape of a batch of %v tokens in a way that cannot be followed", r.shape)
		case comparison.Escapes && !fitted.isConstant():
			return r.misfit(comparison.Module, "makes a plain number of a size that depends on the batch")
		}
	}
	return nil
}

func (r *Recording) irregular(module int) error {
	return r.misfit(module, "has a size, for a batch of %v tokens, that is no sum of products of the rows and the length", r.shape)
}

func (r *Recording) misfit(module int, deed string, args ...any) error {
	return fault.NotSupported.Errorf("%s %s, and one graph must serve all shapes", r.describe(module), fmt.Sprintf(deed, args...))
}

func (r *Recording) describe(module int) string {
	if r.Modules[module] == "" {
		return "the model"
	}
	return "its module " + system.Quote(r.Modules[module])
}
