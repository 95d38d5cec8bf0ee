// Package jsonobject reads JSON as files hold it, where the order of keys or a repeated one may matter.
package jsonobject

import (
	"bytes"
	"encoding/json"
)

// Member is one key of an object, with its value still to be decoded.
type Member struct {
	Key   string
	Value json.RawMessage
}

// Object is members in their order.
type Object []Member

// UnmarshalJSON implements json.Unmarshaler. It takes null for an empty object.
func (o *Object) UnmarshalJSON(text []byte) error {
	// This refuses anything but an object, so the walk below has nothing to stumble on.
	if err := json.Unmarshal(text, &struct{}{}); err != nil {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	if _, err := decoder.Token(); err != nil {
		return err
	}
	for decoder.More() {
		token, err := decoder.Token()
		if err != nil {
			return err
		}
		var member Member
		member.Key, _ = token.(string)
		if err := decoder.Decode(&member.Value); err != nil {
			return err
		}
		*o = append(*o, member)
	}
	return nil
}
