package schedule

import (
	"os"
	"strings"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/planner/lower"
	"executorch_go/loader"
	"executorch_go/program"
)

func TestTheDocsShowWhatPlanningGives(t *testing.T) {
	page := string(fixtures.Must(os.ReadFile("../../../docs/internals/planner.md")))
	file := loader.FromBytes("model.pte", fixtures.Read(t, "programs/cache_read_before_in_place_write/model.pte"))
	method := fixtures.Must(program.Open(file)).Methods[0]
	for _, block := range []string{
		"```graph\n" + fixtures.Must(lower.Method(method, lower.Options{})).Print() + "```",
		"```steps\n" + fixtures.Must(Method(method, Options{})).Print() + "```",
	} {
		if !strings.Contains(page, block) {
			t.Errorf("docs/internals/planner.md should have:\n%s", block)
		}
	}
}
