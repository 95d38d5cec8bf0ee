package schedule

import (
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/fixtures/methods"
	"executorch_go/internal/ir"
	"executorch_go/internal/passes"
)

func TestAPassThatPanicsLeavesThePlainPlan(t *testing.T) {
	var b methods.Builder
	b.Outputs = []int{b.Call("aten::sin.out", b.Tensor(2), b.Input(b.Tensor(2)))}
	defer func() { runPasses = passes.Run }()
	runPasses = func(graph *ir.Graph, runner passes.Runner) {
		passes.Run(graph, runner)
		panic("after it has changed the graph")
	}
	got, plain := fixtures.Must(Method(&b.Method, Options{})), fixtures.Must(Method(&b.Method, Options{Plain: true}))
	if got.Print() != plain.Print() {
		t.Errorf("got:\n%s", got.Print())
	}
}
