package export

import (
	"bytes"
	"os"
	"reflect"
	"slices"
	"testing"

	"executorch_go/internal/fixtures"
)

func FuzzRecord(f *testing.F) {
	for _, path := range []string{"export_1/run/export.json", "export_2/export.json"} {
		text := fixtures.Must(os.ReadFile("../../../tests/data/formats/" + path))
		f.Add(text)
		f.Add(append([]byte("\uFEFF"), bytes.ReplaceAll(text, []byte("\n"), []byte("\r\n"))...))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		record, err := parse(text)
		if err != nil {
			return
		}
		_, _ = record.LoRA.config()
		if changed := record.Base.changedFields(record.Base.Config); len(changed) > 0 {
			t.Errorf("a configuration differs from itself in %q", changed)
		}
		// Quantizing writes a record again.
		var written bytes.Buffer
		_ = record.write(&written)
		again, err := parse(written.Bytes())
		if err != nil || !reflect.DeepEqual(again.Settings, record.Settings) || !reflect.DeepEqual(again.Samples, record.Samples) {
			t.Errorf("it was written as %+v: %v", again, err)
		}
	})
}

func TestChangedFields(t *testing.T) {
	base := Base{
		Config:      `{"theta": 1, "window": null, "limit": Infinity, "text": {"dtype": "a", "size": 2}}`,
		SavedConfig: `{"rope": {"theta": 1}, "bias": false, "window": null, "limit": Infinity, "text": {"size": 2}}`,
	}
	const rest = `"limit": Infinity, "text": {"dtype": "b", "size": 2}}`
	for now, want := range map[string][]string{
		"\uFEFF" + base.Config: nil,
		base.SavedConfig:       nil,
		`{"theta": 1, "window": null, "bias": false, ` + rest: nil,
		`{"theta": 1, "window": null, "bias": true, ` + rest:  {"bias"},
		`{"theta": 1, "window": null, "scaling": 4, ` + rest:  {"scaling"},
		`{"theta": 2, "window": null, ` + rest:                {"theta"},
		`{"window": null, ` + rest:                            {"theta"},
		`{"theta": 1, ` + rest:                                {"window"},
		`{"theta": 1, "window": nu`:                           {"limit", "text", "theta", "window"},
	} {
		if got := base.changedFields(now); !slices.Equal(got, want) {
			t.Errorf("%s: got %q", now, got)
		}
	}
}
