package export

import (
	"path/filepath"
	"strings"

	"executorch_go/internal/system/paths"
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
func (r *Record) keepPackedBase(folder string) {
	earlier, err := Read(folder)
	if err != nil || earlier.PackedBase == nil {
		return
	}
	if path, found := earlier.PackedBase.Find(folder); found && r.isBase(path) {
		r.Version, r.PackedBase = packedVersion, earlier.PackedBase
	}
}
