package lora

import (
	"math"
	"os"
	"strings"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/tensor"
)

func parse(fields string) (*Config, error) {
	return ParseConfig([]byte(`{"peft_type": "LORA", `+fields+`}`), "the file")
}

func TestInvalidFieldsAreNamed(t *testing.T) {
	for fields, message := range map[string]string{
		`"lora_alpha": null`:            `lora_alpha must be made of finite numbers, but is null`,
		`"lora_alpha": 1e300`:           `lora_alpha must be made of finite numbers, but is 1e300`,
		`"lora_alpha": NaN`:             `lora_alpha must be made of finite numbers, but is "NaN"`,
		`"r": "16"`:                     `r must be made of finite numbers, but is "16"`,
		`"alpha_pattern": {"q": null}`:  `alpha_pattern must be made of finite numbers, but is {"q":null}`,
		`"target_modules": ["q", null]`: `target_modules must be a list of names, but is ["q",null]`,
		`"target_modules": "x)|(.*"`:    `target_modules must be made of regular expressions`,
		"\"r\": \"\u009b2J\"":           `but is "?2J"`,
	} {
		if _, err := parse(fields); err == nil || !strings.Contains(err.Error(), message) {
			t.Errorf("%s: got %v", fields, err)
		}
	}
}

func TestFieldsMeanWhatTheyDoInPython(t *testing.T) {
	for fields, adapts := range map[string]bool{
		`"target_modules": ["NaN"], "eva_config": {"rho": -Infinity}`:           true,
		`"target_modules": ["NaN"], "rank_pattern": [], "alpha_pattern": false`: true,
		`"target_modules": ["NaN"], "layers_to_transform": [12.0]`:              true,
		`"target_modules": ["NaN"], "layers_to_transform": 0`:                   false,
		`"target_modules": "model.layers.\\d{,2}.NaN"`:                          true,
		`"target_modules": "model.layers.\\d{,1}.NaN"`:                          false,
		`"target_modules": "(?!.*vision).*NaN"`:                                 true,
		`"target_modules": "(?!.*layers).*NaN"`:                                 false,
	} {
		if got := fixtures.Must(fixtures.Must(parse(fields)).adapts("model.layers.12.NaN")); got != adapts {
			t.Errorf("%s: got %v", fields, got)
		}
	}
}

func FuzzConfig(f *testing.F) {
	f.Add(fixtures.Must(os.ReadFile("../../../tests/data/formats/ours_1_peft/adapter_config.json")))
	f.Add([]byte(`{"peft_type": "LORA", "r": 2, "target_modules": "(?!v).*\\d{,2}.q", "exclude_modules": ["k"],
		"alpha_pattern": {"^a.1.q": 4}, "rank_pattern": {"q": 2}, "layers_to_transform": [1], "layers_pattern": "a",
		"use_rslora": true, "modules_to_save": ["head"], "eva_config": {"rho": NaN}}`))
	weights := []Weight{
		{Name: "a", Path: "a.1.q.lora_A.weight", Layout: tensor.Contiguous(tensor.Float32, 2, 3)},
		{Name: "b", Path: "a.1.q.lora_B.weight", Layout: tensor.Contiguous(tensor.Float32, 3, 2)},
	}
	usage := Usage{Updates: map[string]Update{"b": {Scale: 2, Stacked: 1}}}
	f.Fuzz(func(t *testing.T, text []byte) {
		config, err := ParseConfig(text, "the file")
		if err != nil {
			return
		}
		comparison, err := Compare(config, weights, usage)
		if err != nil {
			return
		}
		for _, ratio := range comparison.Ratios {
			if ratio == 0 || math.IsNaN(ratio) || math.IsInf(ratio, 0) {
				t.Errorf("lora_B would be multiplied by %v", ratio)
			}
		}
	})
}
