package layers

import (
	"fmt"
	"reflect"
	"testing"
)

func TestNamesThatDifferOnlyInNumbersAreFolded(t *testing.T) {
	items := []Item{
		{Name: "layers.2.up"}, {Name: "norm"}, {Name: "layers.0.up"}, {Name: "layers.1.up"}, {Name: "layers.10.up"},
		{Name: "layers.3.up", Kind: "wider"}, {Name: "layers.+.up"}, {Name: "layers.04.up"},
		{Name: "layers.5.experts.0"}, {Name: "layers.5.experts.1"}, {Name: ""},
	}
	want := []Group{
		{Name: "layers.{0-2,10}.up", Members: []int{0, 2, 3, 4}},
		{Name: "norm", Members: []int{1}},
		{Name: "layers.3.up", Members: []int{5}},
		{Name: "layers.+.up", Members: []int{6}},
		{Name: "layers.04.up", Members: []int{7}},
		{Name: "layers.5.experts.{0-1}", Members: []int{8, 9}},
		{Name: "", Members: []int{10}},
	}
	if got := Fold(items); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestManyRunsAreCutShort(t *testing.T) {
	var items []Item
	for layer := 0; layer < 30; layer += 2 {
		items = append(items, Item{Name: fmt.Sprint("h.", layer)})
	}
	if got := Fold(items)[0].Name; got != "h.{0,2,...,28}" {
		t.Errorf("got %s", got)
	}
}

func TestAPrefixIsWholePartsAndLeavesANumberItsWord(t *testing.T) {
	for want, names := range map[string][]string{"c.": {"c.b.0.up", "c.b.0.down"}, "a.": {"a.bc.d", "a.b.d"}, "": {"a", "a"}} {
		if got := CommonPrefix(names); got != want {
			t.Errorf("%v have %q", names, got)
		}
	}
}
