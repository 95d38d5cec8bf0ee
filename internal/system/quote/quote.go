// Package quote shows names in messages as Python does, with all that a terminal would act on escaped.
package quote

import (
	"strconv"
	"strings"

	"executorch_go/internal/system/lists"
)

// Name quotes one name.
func Name(name string) string {
	quoted := strconv.Quote(name)
	if strings.ContainsAny(name, `'"`) {
		return quoted
	}
	return "'" + quoted[1:len(quoted)-1] + "'"
}

// Names quotes several, with commas between.
func Names(names []string) string {
	return strings.Join(lists.Map(names, Name), ", ")
}
