package lora

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/format/jsonobject"
	"executorch_go/internal/system"
)

// Config is an adapter_config.json of plain LoRA. Modules are given to it by their paths in the base model.
type Config struct {
	// ModulesToSave includes the heads of the task.
	ModulesToSave []string

	rank, alpha      setting
	rankStabilized   bool
	targets          selection
	excluded         selection
	layers           layerChoice
	targetParameters []string
	hasBias          bool
	tiesWeights      bool
	// startsAtRandom means that a layer which has no weights in the file changes the model all the same.
	startsAtRandom bool
}

// setting is a number that the first fitting pattern overrides.
type setting struct {
	usual    float64
	patterns []*pattern
	values   []float64
}

func (s setting) of(module string) (float64, error) {
	for position, pattern := range s.patterns {
		if fits, err := pattern.fits(module); fits || err != nil {
			return s.values[position], err
		}
	}
	return s.usual, nil
}

// ParseConfig refuses anything but plain LoRA. origin names the configuration in messages.
func ParseConfig(text []byte, origin string) (*Config, error) {
	r := configReader{origin: origin}
	if err := jsonobject.UnmarshalFile(text, &r.fields); err != nil {
		return nil, fault.InvalidExternalData.Errorf("cannot read %s: %w", origin, err)
	}
	if err := r.refuseVariants(); err != nil {
		return nil, err
	}
	if err := r.refuseUnknown(); err != nil {
		return nil, err
	}
	task, _ := r.value("task_type").(string)
	config := &Config{
		ModulesToSave:    append(r.names("modules_to_save"), taskHeads[task]...),
		rank:             r.setting("r", "rank_pattern", defaultRank),
		alpha:            r.setting("lora_alpha", "alpha_pattern", defaultAlpha),
		rankStabilized:   r.isSet("use_rslora"),
		targets:          r.selection("target_modules"),
		excluded:         r.selection("exclude_modules"),
		layers:           r.layerChoice(),
		targetParameters: r.names("target_parameters"),
		hasBias:          r.isSet("lora_bias"),
		tiesWeights:      r.isSet("ensure_weight_tying"),
		startsAtRandom:   r.value("init_lora_weights") == false,
	}
	return config, r.err
}

// scale is what PEFT multiplies a module's update by.
func (c *Config) scale(module string, rank float64) (float64, error) {
	alpha, err := c.alpha.of(module)
	if c.rankStabilized {
		return alpha / math.Sqrt(rank), err
	}
	return alpha / rank, err
}

// configReader keeps the first error, so that its methods can be used in one expression.
type configReader struct {
	origin string
	fields map[string]json.RawMessage
	err    error
}

func (r *configReader) value(field string) (value any) {
	_ = json.Unmarshal(r.fields[field], &value) // an absent field is nil
	return value
}

// isSet is Python's truth of a field.
func (r *configReader) isSet(field string) bool {
	switch value := r.value(field).(type) {
	case []any:
		return len(value) > 0
	case map[string]any:
		return len(value) > 0
	default:
		return value != nil && value != false && value != "" && value != 0.0
	}
}

// asksFor is true of an empty table too, which asks for a variant with its defaults.
func (r *configReader) asksFor(field string) bool {
	_, isTable := r.value(field).(map[string]any)
	return isTable || r.isSet(field)
}

func (r *configReader) refuse(field, expected string) {
	if r.err == nil {
		r.err = fault.InvalidExternalData.Errorf("in %s, %s must be %s, but is %.200s", r.origin, field, expected, r.shown(field))
	}
}

// shown is a field as JSON on one line, with nothing that a terminal would obey.
func (r *configReader) shown(field string) string {
	text, _ := json.Marshal(r.fields[field]) // it was parsed, and an absent field is null
	return strings.Map(func(letter rune) rune {
		if strconv.IsPrint(letter) {
			return letter
		}
		return '?'
	}, string(text))
}

// decode leaves the target alone if the field is not set.
func (r *configReader) decode(field string, target any, expected string) {
	if r.isSet(field) && json.Unmarshal(r.fields[field], target) != nil {
		r.refuse(field, expected)
	}
}

func (r *configReader) refuseVariants() error {
	unsupported := func(format string, args ...any) error {
		return fault.NotSupported.Errorf("only plain LoRA is supported, and %s %s", r.origin, fmt.Sprintf(format, args...))
	}
	switch kind, isText := r.value("peft_type").(string); {
	case !isText:
		return unsupported("has peft_type %.200s", r.shown("peft_type"))
	case kind != "LORA":
		return unsupported("has peft_type %s", system.Quote(kind))
	}
	for _, variant := range variants {
		if r.asksFor(variant.field) {
			return unsupported("sets %s, for %s", variant.field, variant.name)
		}
	}
	switch start := r.value("init_lora_weights").(type) {
	case nil, bool:
		return nil
	default:
		if slices.Contains(startsThatKeepTheBase, strings.ToLower(fmt.Sprint(start))) {
			return nil
		}
		return unsupported("has init_lora_weights=%s, so its weights belong to a changed base, as with PiSSA and OLoRA. "+
			"PEFT's save_pretrained(path_initial_model_for_weight_conversion=...) makes plain LoRA of most of these",
			system.Quote(fmt.Sprint(start)))
	}
}

// refuseUnknown keeps out the variants that a later PEFT adds.
func (r *configReader) refuseUnknown() error {
	known := slices.Concat(understood, harmless)
	for _, variant := range variants {
		known = append(known, variant.field)
	}
	var unknown []string
	for field := range r.fields {
		// A table of patterns is empty by default, where that of a variant is null.
		isAsked := r.isSet(field) || strings.HasSuffix(field, "_config") && r.asksFor(field)
		if isAsked && !slices.Contains(known, field) {
			unknown = append(unknown, field)
		}
	}
	if len(unknown) == 0 {
		return nil
	}
	slices.Sort(unknown)
	return fault.NotSupported.Errorf("%s sets %s, which this release does not know, so it might not compute what PEFT "+
		"does; upgrade executorch_go, or remove what changes no result", r.origin, system.QuoteAll(unknown))
}

func (r *configReader) names(field string) (names []string) {
	if name, isOne := r.value(field).(string); isOne && name != "" {
		return []string{name}
	}
	const expected = "a list of names"
	var items []any
	r.decode(field, &items, expected)
	for _, item := range items {
		name, isName := item.(string)
		if !isName {
			r.refuse(field, expected)
		}
		names = append(names, name)
	}
	return names
}

func (r *configReader) pattern(field, expression string) *pattern {
	compiled, err := compilePattern(expression)
	if err != nil {
		r.refuse(field, "made of regular expressions")
	}
	return compiled
}

// number reads a field, or a value in its table.
func (r *configReader) number(field string, text json.RawMessage) float64 {
	var number *float64
	if json.Unmarshal(text, &number) != nil || number == nil || math.Abs(*number) >= 1<<63 {
		r.refuse(field, "made of finite numbers")
		return 0
	}
	return *number
}

func (r *configReader) setting(field, patternField string, usual float64) setting {
	s := setting{usual: usual}
	if text, isGiven := r.fields[field]; isGiven {
		s.usual = r.number(field, text)
	}
	var special jsonobject.Object
	r.decode(patternField, &special, "a table")
	for _, member := range special {
		s.patterns = append(s.patterns, r.pattern(patternField, endingPattern(member.Key)))
		s.values = append(s.values, r.number(patternField, member.Value))
	}
	return s
}

func (r *configReader) selection(field string) selection {
	switch value := r.value(field).(type) {
	case nil:
		return selection{isAbsent: true}
	case string:
		if value == "all-linear" {
			return selection{isAllLinear: true}
		}
		return selection{pattern: r.pattern(field, value)}
	default:
		return selection{names: r.names(field)}
	}
}

func (r *configReader) layerChoice() layerChoice {
	const field = "layers_to_transform"
	var choice layerChoice
	if index, isOne := r.value(field).(float64); isOne {
		choice.indices = []float64{index}
	} else {
		r.decode(field, &choice.indices, "a number or a list of them")
	}
	for _, list := range r.names("layers_pattern") {
		choice.patterns = append(choice.patterns, r.pattern("layers_pattern", layerPattern(`(?:.*?\.)??(?:`+list+`)`)))
	}
	if len(choice.patterns) == 0 {
		choice.patterns = []*pattern{r.pattern(field, layerPattern(`.*?\.[^.]*`))}
	}
	return choice
}
