package export

import (
	"maps"
	"reflect"
	"slices"

	"executorch_go/internal/format/jsonobject"
)

const configFile = "config.json"

// idleFields of a configuration change no value that a model computes.
var idleFields = []string{"_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version", "use_cache"}

type config map[string]any

// parseConfig gives no fields for a text that is not JSON, which then differs in all of them.
func parseConfig(text string) (fields config) {
	_ = jsonobject.UnmarshalFile([]byte(text), &fields)
	dropIdleFields(fields)
	return fields
}

func dropIdleFields(fields config) {
	for field, value := range fields {
		if slices.Contains(idleFields, field) {
			delete(fields, field)
		} else if part, isNested := value.(map[string]any); isNested {
			dropIdleFields(part)
		}
	}
}

// agreesWith tells null from an absent field, which stands for a default.
func (c config) agreesWith(other config, field string) bool {
	value, isSet := c[field]
	otherValue, isSetInOther := other[field]
	return isSet == isSetInOther && reflect.DeepEqual(value, otherValue)
}

// changedFields lists what a config.json now sets otherwise, adds or lacks.
func (b *Base) changedFields(text string) []string {
	now, recorded, saved := parseConfig(text), parseConfig(b.Config), parseConfig(b.SavedConfig)
	if len(saved) > 0 && reflect.DeepEqual(now, saved) {
		return nil
	}
	fields := slices.AppendSeq(slices.Collect(maps.Keys(now)), maps.Keys(recorded))
	slices.Sort(fields)
	return slices.DeleteFunc(slices.Compact(fields), func(field string) bool {
		_, wasSet := recorded[field]
		statesTheDefault := !wasSet && now.agreesWith(saved, field)
		return statesTheDefault || now.agreesWith(recorded, field)
	})
}
