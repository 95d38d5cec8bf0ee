package export

import (
	"path/filepath"

	"executorch_go/fault"
	"executorch_go/internal/system"
	"executorch_go/internal/system/atomicfile"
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

// FindPackedBase is FindBase for a record that has one.
func (r *Record) FindPackedBase(folder string) (*Comparison, error) {
	path, found := r.PackedBase.Find(folder)
	if !found {
		return nil, fault.AccessFailed.Errorf("the export %s was quantized, and its packed base is no longer at %s. "+
			"Quantize it again, or remove packed_base from %s to use the checkpoint",
			system.Quote(folder), system.Quote(path), system.Quote(paths.In(folder, RecordFile)))
	}
	return r.compareAt(path), nil
}

// NamePackedBase rewrites the record in a folder to name such a file. Both paths must be absolute and free of links.
func NamePackedBase(folder, path string) error {
	record, err := Read(folder)
	if err != nil {
		return err
	}
	record.Version = packedVersion
	record.PackedBase = &PackedBase{Path: path, RelativePath: relativePath(folder, path)}
	return atomicfile.Write(paths.In(folder, RecordFile), record.write)
}

// keepPackedBase takes over that of an earlier export of the same weights. Otherwise exporting again, as for another
// rank, would change the model that is trained without a word.
func (r *Record) keepPackedBase(folder string) {
	earlier, err := Read(folder)
	if err != nil || earlier.PackedBase == nil {
		return
	}
	if path, found := earlier.PackedBase.Find(folder); found && r.compareAt(path).isSame() {
		r.Version, r.PackedBase = packedVersion, earlier.PackedBase
	}
}
