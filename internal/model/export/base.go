package export

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"executorch_go/internal/format/checkpoint"
	"executorch_go/internal/system/paths"
)

// FindBase looks where the base was, and where it would be had it moved with the export in a folder.
// If both places hold a checkpoint, it prefers one that is unchanged.
func (r *Record) FindBase(folder string) (path string, found bool) {
	places := []string{r.Base.Path}
	if r.Base.RelativePath != "" {
		places = append(places, paths.In(folder, filepath.FromSlash(r.Base.RelativePath)))
	}
	places = slices.DeleteFunc(places, func(place string) bool {
		_, err := checkpoint.Files(place)
		return err != nil || !paths.Exists(place)
	})
	switch places = slices.CompactFunc(places, isSamePlace); len(places) {
	case 0:
		return "", false
	case 1:
		return places[0], true
	default:
		return places[max(0, slices.IndexFunc(places, r.isBase))], true
	}
}

func isSamePlace(one, other string) bool {
	first, _ := os.Stat(one)
	second, _ := os.Stat(other)
	return os.SameFile(first, second)
}

// isBase reports whether a path holds all of the base, unchanged.
func (r *Record) isBase(path string) bool {
	c := r.Compare([]string{path})
	return c.Found == len(r.Samples) && len(c.Keys) == 0 && len(c.Fields) == 0
}

// Comparison says how some data differs from the base that an export was made with.
type Comparison struct {
	// Folder is the checkpoint that the data is or lies in. It is empty if there is none.
	Folder []byte `json:"folder,omitempty"`
	// Found counts the keys of the base that the data has, and Keys lists those of them with other values.
	Found int      `json:"found"`
	Keys  []string `json:"keys,omitempty"`
	// Fields are those of config.json that differ.
	Fields []string `json:"fields,omitempty"`
	// Checksum stands for all weights as they are now. It is empty if the data lacks some, or the record has none.
	Checksum string `json:"checksum"`
}

// Compare takes files and folders. It passes over what it cannot read, since loading will explain that.
func (r *Record) Compare(data []string) Comparison {
	var c Comparison
	now := newFingerprints()
	for _, path := range data {
		before := len(now.Samples)
		files, _ := checkpoint.Files(path)
		for _, file := range files {
			_ = now.addFile(file, r.Fingerprints)
		}
		folder := path
		if !paths.IsFolder(path) {
			folder = filepath.Dir(path)
		}
		// A .ptd is no part of a checkpoint, whatever lies beside it.
		holdsWeights := len(now.Samples) > before && !strings.EqualFold(filepath.Ext(path), ".ptd")
		if text, err := paths.ReadSmall(paths.In(folder, configFile), maxRecordBytes); err == nil && holdsWeights {
			c.Folder = []byte(folder)
			c.Fields = r.Base.changedFields(string(text))
		}
	}
	c.Found = len(now.Samples)
	c.Keys = now.changedFrom(r.Fingerprints)
	if c.Found == len(r.Samples) {
		c.Checksum = now.checksum()
	}
	return c
}
