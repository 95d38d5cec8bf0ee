package checkpoint

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/system/generic"
)

func TestFiles(t *testing.T) {
	const index = "model.safetensors.index.json"
	const shards = `{"weight_map": {"x": "b.safetensors", "y": "a.safetensors", "z": "b.safetensors"}}`
	for _, c := range []struct{ files, index, want string }{
		{files: "model.safetensors a.safetensors b.safetensors", index: shards, want: "= model.safetensors"},
		{files: "a.safetensors b.safetensors consolidated.safetensors", index: shards, want: "= a.safetensors b.safetensors"},
		{files: "a.safetensors b.safetensors", index: "\uFEFF" + shards + "\r\n", want: "= a.safetensors b.safetensors"},
		{files: "only.safetensors ._only.safetensors", want: "= only.safetensors"},
		{files: "a.safetensors b.safetensors", want: "which of 'a.safetensors', 'b.safetensors' are meant"},
		{files: "a.safetensors", index: shards, want: "not beside it: 'b.safetensors'"},
		{index: `{"weight_map": {"x": "../a.safetensors"}}`, want: "outside its folder"},
		{index: `{}`, want: "no weight_map"},
		{index: `{"weight_map`, want: "cannot read the index"},
		{files: "pytorch_model.bin", want: "pickled"},
		{want: "is a folder with no .safetensors files"},
	} {
		folder := fixtures.TempDir(t)
		for name := range strings.FieldsSeq(c.files) {
			fixtures.Must(0, os.WriteFile(filepath.Join(folder, name), nil, 0o666))
		}
		if c.index != "" {
			fixtures.Must(0, os.WriteFile(filepath.Join(folder, index), []byte(c.index), 0o666))
		}
		files, err := Files(folder)
		got := "= " + strings.Join(generic.Map(files, filepath.Base), " ")
		if err == nil && got != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %s, %v", c, got, err)
		}
	}
}

func FuzzIndex(f *testing.F) {
	f.Add([]byte(`{"metadata": {"total_size": 8}, "weight_map": {"x": "b.safetensors", "y": "parts/a.safetensors"}}`))
	f.Add([]byte("\uFEFF" + `{"weight_map": {"x": "parts/../../a"}, "metadata": NaN}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		names, err := shardNames(text)
		if err == nil && len(names) == 0 {
			t.Error("it has no shards, and no error")
		}
		folder := filepath.FromSlash("/models/base/")
		for _, name := range names {
			if !strings.HasPrefix(filepath.Clean(folder+name)+string(filepath.Separator), folder) {
				t.Errorf("%q leaves the folder", name)
			}
		}
	})
}
