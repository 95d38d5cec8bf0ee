package pyext

import (
	"bytes"
	"encoding/json"
	"reflect"
	"strings"
)

// marshal is json.Marshal, but gives [] and {} for nil slices and maps, since Python takes no null for those.
func marshal(reply any) ([]byte, error) {
	text, err := json.Marshal(reply)
	// The search would add a sixth to the time for a plan, which seldom has a null outside of strings.
	nullFields := bytes.Count(text, []byte(`":null`)) - bytes.Count(text, []byte(`\":null`))
	if nullFields == 0 && string(text) != "null" {
		return text, err
	}
	fillNils(reflect.ValueOf(&reply).Elem())
	return json.Marshal(reply)
}

// fillNils does not look inside maps.
func fillNils(value reflect.Value) {
	switch value.Kind() {
	case reflect.Interface:
		if !value.IsNil() {
			// Only a copy of what an interface holds can be set.
			held := reflect.New(value.Elem().Type()).Elem()
			held.Set(value.Elem())
			fillNils(held)
			value.Set(held)
		}
	case reflect.Pointer:
		fillNils(value.Elem())
	case reflect.Struct:
		for declared, field := range value.Fields() {
			tag := declared.Tag.Get("json")
			isLeftOut := tag == "-" || strings.Contains(tag, ",omit") && field.IsZero()
			if (declared.IsExported() || declared.Anonymous) && !isLeftOut {
				fillNils(field)
			}
		}
	case reflect.Map:
		if value.IsNil() {
			value.Set(reflect.MakeMap(value.Type()))
		}
	case reflect.Slice:
		if value.IsNil() {
			value.Set(reflect.MakeSlice(value.Type(), 0, 0))
		}
		for position := range value.Len() {
			fillNils(value.Index(position))
		}
	}
}
