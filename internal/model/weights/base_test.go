package weights

import (
	"strings"
	"testing"
)

func TestMismatch(t *testing.T) {
	digests := func(pairs ...string) map[string]string {
		byGroup := map[string]string{}
		for _, pair := range pairs {
			group, digest, _ := strings.Cut(pair, "=")
			byGroup[group] = digest
		}
		return byGroup
	}
	trainedOn := Base{Name: "tiny", Digests: digests("wide=1", "tall=2")}
	for _, c := range []struct {
		now  Base
		want string
	}{
		{now: Base{Digests: digests("wide=1", "head=3")}},
		{now: Base{Digests: digests("half=4")}},
		{now: Base{}},
		{now: Base{Name: "copy", Checksum: "5", Digests: trainedOn.Digests}},
		{now: Base{Digests: digests("wide=1", "tall=3")}, want: "has other weights"},
		{now: Base{Name: "other", Digests: digests("half=4")}, want: "other dtypes or shapes"},
		{now: Base{Packing: []string{"int4"}, Digests: digests("half=4")}, want: "quantized to 'int4'"},
	} {
		if got := c.now.Mismatch(trainedOn); !strings.Contains(got, c.want) || c.want == "" && got != "" {
			t.Errorf("%+v: got %q", c.now, got)
		}
	}
}
