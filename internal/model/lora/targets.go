package lora

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dlclark/regexp2/v2"

	"executorch_go/fault"
	"executorch_go/internal/system"
)

// pattern is a regular expression of Python's that must match a whole path. Real ones use lookaheads,
// which package regexp lacks.
type pattern struct{ *regexp2.Regexp }

const patternTimeLimit = time.Second

// upTo is Python's x{,2}, which regexp2 would take for plain text.
var upTo = regexp.MustCompile(`([^\\])\{,(\d*)\}`)

func compilePattern(expression string) (*pattern, error) {
	expression = upTo.ReplaceAllString(expression, `${1}{0,${2}}`)
	// Alone first, since the group below would balance "a)|(b".
	if _, err := regexp2.Compile(expression, regexp2.RE2); err != nil {
		return nil, err
	}
	compiled, err := regexp2.Compile(`\A(?:`+expression+`)\z`, regexp2.RE2)
	if err != nil {
		return nil, err
	}
	compiled.MatchTimeout = patternTimeLimit
	return &pattern{compiled}, nil
}

// endingPattern is how PEFT reads a key of rank_pattern or alpha_pattern.
func endingPattern(key string) string { return `(?:.*\.)?(?:` + key + `)` }

func layerPattern(list string) string { return list + `\.(?P<index>\d+)\..*` }

func (p *pattern) find(path string) (*regexp2.Match, error) {
	found, err := p.FindStringMatch(path)
	if err != nil {
		return nil, fault.InvalidExternalData.Errorf("the pattern %s takes too long to match", system.Quote(p.String()))
	}
	return found, nil
}

func (p *pattern) fits(path string) (bool, error) {
	found, err := p.find(path)
	return found != nil, err
}

// selection is target_modules or exclude_modules. At most one of its fields is set.
type selection struct {
	isAbsent    bool
	isAllLinear bool
	pattern     *pattern
	names       []string
}

func (s selection) has(module string) (bool, error) {
	if s.pattern != nil {
		return s.pattern.fits(module)
	}
	return isOrEndsWith(module, s.names...), nil
}

// layerChoice is layers_to_transform, with the patterns that find a layer's index in a path.
type layerChoice struct {
	indices  []float64
	patterns []*pattern
}

func (l layerChoice) has(module string) (bool, error) {
	if len(l.indices) == 0 {
		return true, nil
	}
	for _, pattern := range l.patterns {
		found, err := pattern.find(module)
		if err != nil {
			return false, err
		}
		if found != nil {
			index, err := strconv.ParseFloat(found.GroupByName("index").String(), 64)
			return err == nil && slices.Contains(l.indices, index), nil
		}
	}
	return false, nil
}

// adapts reports whether PEFT gives a module LoRA. It drops the weights of one that it does not.
func (c *Config) adapts(module string) (bool, error) {
	isExcluded, err := c.excluded.has(module)
	if err != nil || isExcluded || c.SavesWhole(module) {
		return false, err
	}
	// In these two cases PEFT chooses by the model's classes, as it did when the weights were made.
	if c.targets.isAbsent {
		return len(c.targetParameters) == 0, nil
	}
	if c.targets.isAllLinear {
		return true, nil
	}
	isTarget, err := c.targets.has(module)
	if !isTarget || c.targets.pattern != nil || slices.Contains(c.targets.names, module) {
		return isTarget, err
	}
	return c.layers.has(module)
}

// SavesWhole reports whether a module lies within one of ModulesToSave.
func (c *Config) SavesWhole(module string) bool { return isWithin(module, c.ModulesToSave...) }

// ModulesWithoutWeights lists the names in ModulesToSave that no path has. A model has only some of the classifiers,
// so one of those will do.
func (c *Config) ModulesWithoutWeights(paths []string) []string {
	var absent []string
	hasClassifier := false
	for _, name := range c.ModulesToSave {
		if slices.ContainsFunc(paths, func(path string) bool { return isWithin(path, name) }) {
			hasClassifier = hasClassifier || slices.Contains(classifiers, name)
		} else {
			absent = append(absent, name)
		}
	}
	return slices.DeleteFunc(absent, func(name string) bool { return hasClassifier && slices.Contains(classifiers, name) })
}

// targetedParameters lists the parameters of a module that target_parameters names.
func (c *Config) targetedParameters(module string) []string {
	var leaves []string
	for _, target := range c.targetParameters {
		leaf := target[strings.LastIndex(target, ".")+1:]
		if isOrEndsWith(unwrapped(module)+"."+leaf, target) {
			leaves = append(leaves, leaf)
		}
	}
	return leaves
}

// unwrapped drops PEFT's names for a wrapped module, and for a parameter while LoRA is added to it.
func unwrapped(path string) string {
	isWrapping := func(part string) bool {
		return part == "base_layer" || part == "parametrizations" || part == "original"
	}
	return strings.Join(slices.DeleteFunc(strings.Split(path, "."), isWrapping), ".")
}
