package diff

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"executorch_go/fault"
	"executorch_go/internal/diff/outline"
	"executorch_go/internal/model/export"
	"executorch_go/internal/model/weights"
	"executorch_go/internal/system"
	"executorch_go/internal/system/paths"
)

// idleFields say where or by what a configuration was written, and change no result.
var idleFields = []string{"_name_or_path", "transformers_version", "peft_version", "base_model_name_or_path", "revision"}

// SettingsAt reads those of an export's folder, a PEFT adapter or a checkpoint's folder. Any other path has none.
func SettingsAt(path string) ([]outline.Fact, error) {
	if export.IsFolder(path) {
		record, err := export.Read(path)
		if err != nil {
			return nil, err
		}
		adapter, _ := json.Marshal(record.LoRA)
		dtype := outline.Fact{What: "dtype", Text: record.DType}
		return slices.Concat(fieldsOf(adapter, ""), []outline.Fact{dtype}, fieldsOf([]byte(record.Base.Config), "the base's ")), nil
	}
	_, config, _ := weights.LocateAdapter(path)
	if !paths.Exists(config) {
		config = filepath.Join(path, "config.json")
	}
	if !paths.Exists(config) {
		return nil, nil
	}
	text, err := paths.ReadSmall(config, weights.MaxConfigBytes)
	if err == nil && !json.Valid(text) {
		err = fault.InvalidExternalData.Errorf("%s is not JSON", system.Quote(config))
	}
	return fieldsOf(text, ""), err
}

// fieldsOf leaves out those that are null, as another release may not write them at all.
func fieldsOf(object []byte, prefix string) (facts []outline.Fact) {
	var fields map[string]any
	_ = json.Unmarshal(object, &fields)
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		if fields[name] == nil || slices.Contains(idleFields, name) {
			continue
		}
		// PEFT writes this set in any order.
		if names, isList := fields[name].([]any); isList && name == "target_modules" {
			slices.SortFunc(names, func(a, b any) int { return cmp.Compare(fmt.Sprint(a), fmt.Sprint(b)) })
		}
		text, _ := json.Marshal(fields[name])
		facts = append(facts, outline.Fact{What: prefix + name, Text: string(text)})
	}
	return facts
}
