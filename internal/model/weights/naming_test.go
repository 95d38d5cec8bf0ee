package weights

import (
	"strings"
	"testing"
)

func TestRenamingChangesOnlyAPrefix(t *testing.T) {
	for _, c := range []struct{ names, targets, lastBecomes string }{
		{names: "model.a.w model.b.w", targets: "net.x.a.w net.x.b.w a.w", lastBecomes: "net.x.b.w"},
		{names: "model.a.w", targets: "a.w b.w", lastBecomes: "a.w"},
	} {
		names := strings.Fields(c.names)
		renaming, err := FindRenaming(names, strings.Fields(c.targets))
		if err != nil || renaming == nil || renaming.Apply(names[len(names)-1]) != c.lastBecomes {
			t.Errorf("%+v: got %v, %v", c, renaming, err)
		}
	}
}

func TestNamesUnderTwoPrefixesHaveNoRenaming(t *testing.T) {
	renaming, err := FindRenaming([]string{"a.w", "b.w"}, []string{"net.a.w", "other.b.w"})
	if renaming != nil || err != nil {
		t.Errorf("got %v, %v", renaming, err)
	}
}

func TestTwoRenamingsAreAnError(t *testing.T) {
	_, err := FindRenaming([]string{"model.w"}, []string{"student.w", "teacher.w"})
	if err == nil || !strings.Contains(err.Error(), "ambiguous") {
		t.Errorf("got %v", err)
	}
}

func TestOnlyAWrapperMayChange(t *testing.T) {
	for _, c := range []struct {
		from, to, base string
		moves          bool
	}{
		{from: "model.encoder.q", to: "net.encoder.q"},
		{from: "trainer.model.q", to: "outer.net.q", base: "outer.net.q.weight"},
		{from: "q", to: "0.q"},
		{from: "base_model.model.layers.0.q", to: "net.layers.0.q"},
		{from: "base_model.model.model.layers.0.q", to: "net.layers.0.q"},
		{from: "base_model.model.encoder.0.q", to: "decoder.0.q", moves: true},
		{from: "encoder.0.q", to: "net.base_model.model.decoder.0.q", moves: true},
		{from: "model.encoder.q", to: "model.decoder.q", base: "model.decoder.q.weight", moves: true},
		{from: "model.encoder.q", to: "net.decoder.q", moves: true},
		{from: "encoder.q", to: "decoder.q", base: "encoder.q.weight", moves: true},
		{from: "0.q", to: "1.q", moves: true},
	} {
		names, targets := []string{c.from + ".lora_A.weight"}, []string{c.to + ".lora_A.weight"}
		renaming, err := FindRenaming(names, targets)
		if err != nil || renaming == nil {
			t.Fatalf("%+v: got %v, %v", c, renaming, err)
		}
		if renaming.movesWeights(names, append(targets, strings.Fields(c.base)...)) != c.moves {
			t.Errorf("%+v: got the opposite", c)
		}
	}
}
