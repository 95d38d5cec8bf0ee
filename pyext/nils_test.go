package pyext

import "testing"

func TestOnlyAPointerCrossesAsNull(t *testing.T) {
	type part struct {
		Counts map[string]int `json:"counts"`
	}
	type whole struct {
		part
		Parts   []*part `json:"parts"`
		Names   []int   `json:"names"`
		Omitted []int   `json:"omitted,omitempty"`
		Absent  *part   `json:"absent"`
	}
	for want, reply := range map[string]any{
		`null`: nil,
		`[]`:   []string(nil),
		`{"counts":{},"parts":[{"counts":{}}],"names":[],"absent":null}`: whole{Parts: []*part{{}}},
	} {
		if text, err := marshal(reply); string(text) != want {
			t.Errorf("got %s and %v, want %s", text, err, want)
		}
	}
}
