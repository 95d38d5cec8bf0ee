package schedule

import (
	"errors"
	"strings"
	"testing"

	"executorch_go/fault"
	"executorch_go/internal/fixtures/methods"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/passes"
)

func TestAPassThatPanicsIsAnErrorWithAWayOut(t *testing.T) {
	var b methods.Builder
	weight := b.Weight("weight", 2, 2)
	b.Outputs = []int{b.Call(ops.MM, b.Tensor(2, 2), b.Input(b.Tensor(2, 2)), weight)}
	broken := passes.Runner{Packed: func(*ir.Value) *packed.Matrix { panic("on purpose") }}

	_, err := Method(&b.Method, Options{Runner: broken})
	if !errors.Is(err, fault.Internal) {
		t.Fatalf("got %v", err)
	}
	for _, part := range []string{"the pass read_packed", "on purpose", "EXECUTORCH_GO_PASSES=0"} {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("%q lacks %q", err, part)
		}
	}
	if _, err := Method(&b.Method, Options{Runner: broken, Plain: true}); err != nil {
		t.Errorf("the plain plan: %v", err)
	}
}
