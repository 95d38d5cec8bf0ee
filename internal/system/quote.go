package system

import (
	"strconv"
	"strings"

	"executorch_go/internal/system/generic"
)

// Quote shows a name in a message as Python does, with all that a terminal would act on escaped.
func Quote(name string) string {
	quoted := strconv.Quote(name)
	if strings.ContainsAny(name, `'"`) {
		return quoted
	}
	return "'" + quoted[1:len(quoted)-1] + "'"
}

// QuoteAll shows several, with commas between.
func QuoteAll(names []string) string {
	return strings.Join(generic.Map(names, Quote), ", ")
}
