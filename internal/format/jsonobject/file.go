package jsonobject

import (
	"bytes"
	"encoding/json"
	"fmt"
	"regexp"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// UnmarshalFile is json.Unmarshal for a file that Python or an editor may have written. It follows a byte order mark,
// and takes NaN and the infinities, which JSON does not allow, for strings.
func UnmarshalFile(text []byte, target any) error {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	if err != nil {
		return err
	}
	return json.Unmarshal(quoteNonFinite(text), target)
}

var stringOrNonFinite = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|-?Infinity|NaN`)

func quoteNonFinite(text []byte) []byte {
	if !bytes.Contains(text, []byte("Infinity")) && !bytes.Contains(text, []byte("NaN")) {
		return text
	}
	return stringOrNonFinite.ReplaceAllFunc(text, func(token []byte) []byte {
		if token[0] == '"' {
			return token
		}
		return fmt.Appendf(nil, "%q", token)
	})
}
