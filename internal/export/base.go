package export

import (
	"bytes"
	"encoding/json"
	"maps"
	"path/filepath"
	"reflect"
	"slices"

	"executorch_go/datamap"
	"executorch_go/internal/checkpoint"
	"executorch_go/internal/paths"
	"executorch_go/loader"
)

const configFile = "config.json"

// idleFields of a configuration change no value that a model computes.
var idleFields = []string{"_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache"}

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
	if len(places) == 0 {
		return "", false
	}
	isUnchanged := func(place string) bool {
		c := r.Compare([]string{place})
		return c.Found == len(r.Samples) && len(c.Keys) == 0 && len(c.Fields) == 0
	}
	return places[max(0, slices.IndexFunc(places, isUnchanged))], true
}

// Comparison says how some data differs from the base that an export was made with.
type Comparison struct {
	// Folder is the checkpoint that the data is or lies in. It is empty if there is none.
	Folder []byte `json:"folder"`
	// Found counts the keys of the base that the data has, and Keys lists those of them with other values.
	Found int      `json:"found"`
	Keys  []string `json:"keys,omitempty"`
	// Fields are those of config.json that differ.
	Fields []string `json:"fields,omitempty"`
}

// Compare takes files and folders. It passes over what it cannot read, since loading will explain that.
func (r *Record) Compare(data []string) Comparison {
	var c Comparison
	for _, path := range data {
		before := c.Found
		files, _ := checkpoint.Files(path)
		for _, file := range files {
			r.compareWeights(file, &c)
		}
		folder := path
		if !paths.IsFolder(path) {
			folder = filepath.Dir(path)
		}
		if config, err := paths.ReadSmall(paths.In(folder, configFile), maxRecordBytes); err == nil && c.Found > before {
			c.Folder = []byte(folder)
			c.Fields = changedFields([]byte(r.Base.Config), config)
		}
	}
	slices.Sort(c.Keys)
	return c
}

func (r *Record) compareWeights(path string, c *Comparison) {
	file, err := loader.OpenFile(path)
	if err != nil {
		return
	}
	defer func() { _ = file.Close() }()
	weights, err := datamap.OpenAny(file)
	if err != nil {
		return
	}
	for _, entry := range weights.Entries() {
		recorded, isOfBase := r.Samples[entry.Key]
		if !isOfBase {
			continue
		}
		c.Found++
		if sample, err := sampleOf(entry); err == nil && sample != recorded {
			c.Keys = append(c.Keys, entry.Key)
		}
	}
}

// changedFields leaves out those that only one side has, since saving a model again writes out its defaults.
func changedFields(recorded, now []byte) []string {
	var before, after map[string]any
	const byteOrderMark = "\uFEFF"
	if json.Unmarshal(recorded, &before) != nil || json.Unmarshal(bytes.TrimPrefix(now, []byte(byteOrderMark)), &after) != nil {
		return nil
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(before)), func(field string) bool {
		value, isInBoth := after[field]
		return !isInBoth || slices.Contains(idleFields, field) || reflect.DeepEqual(before[field], value)
	})
}
