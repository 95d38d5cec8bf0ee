package lora

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"executorch_go/internal/system"
	"executorch_go/tensor"
)

// Weight is one weight of an adapter.
type Weight struct {
	// Name is the program's name for it, and Path its key in PEFT's file, less the root.
	Name, Path string
	Layout     tensor.Layout
	// SavedModule is the path of the module that it is PEFT's trainable copy of, if it is one.
	SavedModule string
}

// layer is the LoRA weights of one module.
type layer struct {
	module  string
	weights map[Role]Weight
	update  *Update
}

func layersOf(weights []Weight, usage Usage) []*layer {
	var layers []*layer
	byModule := map[string]*layer{}
	for _, weight := range weights {
		factor, isFactor := FactorOf(weight.Path)
		if !isFactor {
			continue
		}
		l := byModule[factor.Module]
		if l == nil {
			l = &layer{module: factor.Module, weights: map[Role]Weight{}}
			byModule[factor.Module] = l
			layers = append(layers, l)
		}
		l.weights[factor.Role] = weight
		if update, found := usage.Updates[weight.Name]; found && factor.Role == B {
			l.update = &update
		}
	}
	return layers
}

func (l *layer) isWhole() bool {
	a, b := l.weights[A].Layout, l.weights[B].Layout
	return len(a.Sizes) >= 2 && len(b.Sizes) >= 2 && a.Sizes[0] == b.Sizes[1] && !a.DType.IsIntegral() && !b.DType.IsIntegral()
}

func (l *layer) isMerged() bool { return l.update != nil && l.update.Merged }

// patternKey is what PEFT matches rank_pattern and alpha_pattern with: the path of the module, or of its parameter.
func (l *layer) patternKey(config *Config) string {
	for _, parameter := range config.targetedParameters(l.module) {
		if l.isMerged() && l.update.mayChange(parameter) {
			return unwrapped(l.module) + "." + parameter
		}
	}
	return l.module
}

func (l *layer) hasBias() bool { return l.weights[Bias].Name != "" }

func (l *layer) mayBeTied() bool {
	return strings.Contains(l.weights[A].Path, "lora_embedding") || isOrEndsWith(l.module, "lm_head")
}

func (l *layer) rank() int64 {
	if l.update == nil {
		return l.weights[A].Layout.Sizes[0]
	}
	return l.weights[A].Layout.Sizes[0] / l.update.Stacked
}

// Comparison says how what PEFT computes with an adapter differs from what a program's graph does.
type Comparison struct {
	// Problems cannot be made up for.
	Problems []string
	Warnings []string
	// Ratios holds PEFT's scale over the graph's, for the weights that must make up the difference, by their names.
	Ratios map[string]float64
}

// Compare is the one check for both loading and saving.
func Compare(config *Config, weights []Weight, usage Usage) (*Comparison, error) {
	layers := layersOf(weights, usage)
	c := &Comparison{Ratios: map[string]float64{}}
	if usage.HasUnnamedFactors {
		c.addProblem("the program has frozen LoRA weights with no names; export it with external_constants")
	}
	if config.tiesWeights && (len(config.ModulesToSave) > 0 || slices.ContainsFunc(layers, (*layer).mayBeTied)) {
		c.addProblem("ensure_weight_tying makes PEFT share weights that the program keeps apart")
	}
	for _, target := range config.targets.names {
		isTarget := func(l *layer) bool { return isOrEndsWith(l.module, target) }
		if config.startsAtRandom && !slices.ContainsFunc(layers, isTarget) {
			c.addProblem("init_lora_weights=False gives random LoRA to %s, which has no weights here", system.Quote(target))
		}
	}
	for _, l := range layers {
		problem, err := problemOf(config, l)
		if problem != "" {
			c.addProblem("%s %s", system.Quote(l.module), problem)
		} else if err == nil && l.update != nil {
			err = c.compareScales(config, l)
		}
		if err != nil {
			return nil, err
		}
	}
	return c, nil
}

// CompareAlpha is Compare for an adapter of which only the alpha is known.
func CompareAlpha(alpha float64, weights []Weight, usage Usage) (*Comparison, error) {
	config := &Config{alpha: setting{usual: alpha}}
	c := &Comparison{Ratios: map[string]float64{}}
	for _, l := range layersOf(weights, usage) {
		if !l.isWhole() || l.update == nil {
			continue
		}
		if err := c.compareScales(config, l); err != nil {
			return nil, err
		}
	}
	return c, nil
}

func (c *Comparison) addProblem(format string, args ...any) {
	c.Problems = append(c.Problems, fmt.Sprintf(format, args...))
}

func (c *Comparison) compareScales(config *Config, l *layer) error {
	ours := l.update.Scale
	theirs, err := config.scale(l.patternKey(config), float64(l.rank()))
	if err != nil || math.Abs(theirs-ours) <= l.update.Rounding*math.Abs(ours) {
		return err
	}
	ratio := theirs / ours
	if ratio == 0 || math.IsInf(ratio, 0) || math.IsNaN(ratio) {
		c.addProblem("%s has a scale of %.6g by its lora_alpha, not %.6g", system.Quote(l.module), theirs, ours)
		return nil
	}
	if len(c.Ratios) == 0 {
		c.Warnings = append(c.Warnings, fmt.Sprintf("lora_alpha, alpha_pattern and use_rslora give some modules another "+
			"scale than the program's: %s gets %.6g, and the program has %.6g. Their lora_B weights are rescaled, so that "+
			"PEFT and the program compute the same", system.Quote(l.module), theirs, ours))
	}
	c.Ratios[l.weights[B].Name] = ratio
	if l.hasBias() {
		c.Ratios[l.weights[Bias].Name] = ratio
	}
	return nil
}

func problemOf(config *Config, l *layer) (string, error) {
	if !l.isWhole() {
		return "lacks a matching pair of lora_A and lora_B", nil
	}
	isTarget, err := config.adapts(l.module)
	if err != nil {
		return "", err
	}
	if problem := targetProblemOf(config, l, isTarget); problem != "" {
		return problem, nil
	}
	rank, err := config.rank.of(l.patternKey(config))
	switch {
	case err != nil:
		return "", err
	case rank != float64(l.rank()):
		return fmt.Sprintf("has rank %d, but r and rank_pattern give it %g", l.rank(), rank), nil
	case l.hasBias() && !config.hasBias:
		return "has a bias on lora_B, but lora_bias is off", nil
	case l.update == nil && len(config.alpha.patterns) > 0:
		return "has no scale that can be read from the program's graph, so alpha_pattern cannot be checked", nil
	default:
		return "", nil
	}
}

func targetProblemOf(config *Config, l *layer, isTarget bool) string {
	parameters := config.targetedParameters(l.module)
	switch {
	case isTarget && l.isMerged():
		return "has LoRA on a parameter in the program, so target_parameters must name that, and not target_modules"
	case isTarget:
		return ""
	case len(parameters) == 0 && l.isMerged():
		return "has LoRA on a parameter in the program, but target_parameters names none of its parameters"
	case len(parameters) == 0:
		return "is left out by target_modules, exclude_modules, layers_to_transform or modules_to_save"
	case !l.isMerged():
		return "is adapted through target_parameters, but not so in the program"
	case !slices.ContainsFunc(parameters, l.update.mayChange):
		adapted := system.Quote(cmp.Or(l.update.Base, strings.Join(l.update.Parameters, " or ")))
		return fmt.Sprintf("has LoRA on %s in the program, but target_parameters names %s", adapted, system.QuoteAll(parameters))
	default:
		return ""
	}
}
