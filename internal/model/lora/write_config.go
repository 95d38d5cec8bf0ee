package lora

import (
	"encoding/json"
	"regexp"
	"slices"

	"executorch_go/internal/format/jsonobject"
)

// WriteConfig returns the adapter_config.json for some weights. The user's options override what is worked out here.
func WriteConfig(weights []Weight, usage Usage, options jsonobject.Object) ([]byte, error) {
	fields := derivedFields(weights, usage)
	for _, option := range options {
		if _, isDerived := fields[option.Key]; !isDerived || string(option.Value) != "null" {
			fields[option.Key] = option.Value
		}
	}
	text, err := json.MarshalIndent(fields, "", "  ")
	return append(text, '\n'), err
}

func derivedFields(weights []Weight, usage Usage) map[string]any {
	layers := slices.DeleteFunc(layersOf(weights, usage), func(l *layer) bool { return !l.isWhole() })
	rank := commonestRank(layers)
	targets := []string{}
	otherRanks := map[string]int64{}
	for _, l := range layers {
		if !l.isMerged() {
			targets = append(targets, l.module)
		}
		if l.rank() != rank {
			otherRanks[patternFor(l.module, layers)] = l.rank()
		}
	}
	slices.Sort(targets)
	fields := map[string]any{
		"peft_type":      "LORA",
		"r":              rank,
		"target_modules": targets,
		"rank_pattern":   otherRanks,
		"inference_mode": true,
	}
	if saved := savedModules(weights); len(saved) > 0 {
		fields["modules_to_save"] = saved
	}
	if slices.ContainsFunc(layers, (*layer).hasBias) {
		fields["lora_bias"] = true
	}
	return fields
}

func commonestRank(layers []*layer) int64 {
	counts := map[int64]int{}
	for _, l := range layers {
		counts[l.rank()]++
	}
	commonest := int64(defaultRank)
	most := 0
	for _, l := range layers {
		if counts[l.rank()] > most {
			commonest = l.rank()
			most = counts[commonest]
		}
	}
	return commonest
}

func savedModules(weights []Weight) []string {
	var modules []string
	for _, weight := range weights {
		if weight.SavedModule != "" {
			modules = append(modules, weight.SavedModule)
		}
	}
	slices.Sort(modules)
	return slices.Compact(modules)
}

var plainPath = regexp.MustCompile(`^[\w.]+$`)

// patternFor is a key of rank_pattern for one module. PEFT takes a key for a regular expression that may match the end
// of any module's path.
func patternFor(module string, layers []*layer) string {
	if plainPath.MatchString(module) {
		asPattern := regexp.MustCompile("^" + endingPattern(module) + "$")
		if !slices.ContainsFunc(layers, func(l *layer) bool { return l.module != module && asPattern.MatchString(l.module) }) {
			return module
		}
	}
	return "^" + regexp.QuoteMeta(module)
}
