package export

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"executorch_go/internal/format/checkpoint"
	"executorch_go/internal/system"
	"executorch_go/internal/system/paths"
)

// FindBase looks where the base was, and where it would be had it moved with the export in a folder.
// If both places hold a checkpoint, it prefers one that is unchanged. If neither does, it returns nil.
func (r *Record) FindBase(folder string) *Comparison {
	places := []string{r.Base.Path}
	if r.Base.RelativePath != "" {
		places = append(places, paths.In(folder, filepath.FromSlash(r.Base.RelativePath)))
	}
	places = slices.DeleteFunc(places, func(place string) bool {
		_, err := checkpoint.Files(place)
		return err != nil || !paths.Exists(place)
	})
	var first *Comparison
	for _, place := range slices.CompactFunc(places, isSamePlace) {
		found := r.compareAt(place)
		if found.isSame() {
			return found
		}
		first = cmp.Or(first, found)
	}
	return first
}

func isSamePlace(one, other string) bool {
	first, _ := os.Stat(one)
	second, _ := os.Stat(other)
	return os.SameFile(first, second)
}

// Comparison says how some data differs from the base that an export was made with. Making one may read all of the data.
type Comparison struct {
	// Path is the data, if that was looked for and not given.
	Path []byte `json:"path,omitempty"`
	// Folder is the checkpoint that the data is or lies in. It is empty if there is none.
	Folder []byte `json:"folder,omitempty"`
	// HasKeys means any of those of the base.
	HasKeys bool `json:"has_keys"`
	// Changes names the weights and the fields of config.json that have other values. It is empty if none has.
	Changes string `json:"changes"`
	// Checksum stands for all weights as they are now. It is empty if the data lacks some, or the record has none.
	Checksum string `json:"checksum"`

	hasAllKeys bool
}

func (c *Comparison) isSame() bool { return c.hasAllKeys && c.Changes == "" }

func (r *Record) compareAt(path string) *Comparison {
	c := r.Compare([]string{path})
	c.Path = []byte(path)
	return c
}

// Compare takes files and folders. It passes over what it cannot read, since loading will explain that.
func (r *Record) Compare(data []string) *Comparison {
	c := &Comparison{}
	var fields, changes []string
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
			fields = r.Base.changedFields(string(text))
		}
	}
	if keys := now.changedFrom(r.Fingerprints); len(keys) > 0 {
		changes = append(changes, fmt.Sprintf("%d weights, such as %s", len(keys), system.Quote(keys[0])))
	}
	if len(fields) > 0 {
		changes = append(changes, system.QuoteAll(fields)+" in "+configFile)
	}
	c.Changes = strings.Join(changes, " and ")
	c.HasKeys, c.hasAllKeys = len(now.Samples) > 0, len(now.Samples) == len(r.Samples)
	if c.hasAllKeys {
		c.Checksum = now.checksum()
	}
	return c
}
