package export

import (
	"maps"
	"path/filepath"
	"strings"

	"executorch_go/datamap"
	"executorch_go/internal/numbers"
	"executorch_go/internal/packed"
	"executorch_go/internal/paths"
	"executorch_go/loader"
)

// PackedBase says where the quantized base is, as Base does for the checkpoint.
type PackedBase struct {
	Path         string `json:"path"`
	RelativePath string `json:"relative_path"`
}

// Find prefers the file that has moved with the export, so that a copy of a folder does not use the original's.
func (p *PackedBase) Find(folder string) (path string, found bool) {
	if near := paths.In(folder, filepath.FromSlash(p.RelativePath)); p.RelativePath != "" && paths.Exists(near) {
		return near, true
	}
	return p.Path, paths.Exists(p.Path)
}

// WithPackedBase is the text of the record once it names such a file. Both paths must be absolute and free of links.
func (r Record) WithPackedBase(folder, path string) (string, error) {
	r.Version = packedVersion
	r.PackedBase = &PackedBase{Path: path, RelativePath: relativePath(folder, path)}
	var text strings.Builder
	err := r.write(&text)
	return text.String(), err
}

// keepPackedBase takes over that of an earlier export of the same weights. Otherwise exporting again, as for another
// rank, would change the model that is trained without a word.
func (r *Record) keepPackedBase(folder string, base *datamap.Map) {
	earlier, err := Read(folder)
	if err != nil || earlier.PackedBase == nil || !maps.Equal(earlier.Samples, r.Samples) {
		return
	}
	if path, found := earlier.PackedBase.Find(folder); found && r.isPackedFrom(path, base) {
		r.Version, r.PackedBase = packedVersion, earlier.PackedBase
	}
}

// isPackedFrom is false of a file that cannot be read.
func (r *Record) isPackedFrom(path string, base *datamap.Map) bool {
	file, err := loader.OpenFile(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	stored, err := datamap.Open(file)
	if err != nil {
		return false
	}
	for key := range r.Samples {
		original, _ := base.Find(key) // the samples were taken from it
		entry, err := stored.Find(key)
		if err != nil || !standsFor(entry, original) {
			return false
		}
	}
	return true
}

func standsFor(entry, original datamap.Entry) (same bool) {
	if matrix := packed.At(entry.Data); matrix != nil {
		same, _ = matrix.WasMadeFrom(original.Data)
	} else {
		same, _ = numbers.SameBytes(entry.Data, original.Data)
	}
	return same
}
