// Package checkpoint finds the safetensors files of a Hugging Face checkpoint.
package checkpoint

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/format/jsonobject"
	"executorch_go/internal/system"
	"executorch_go/internal/system/paths"
)

const (
	weightsEnding = ".safetensors"
	indexEnding   = ".safetensors.index.json"
	maxIndexBytes = 100_000_000
)

// Files lists the weights that a folder or a sharded index stands for. Any other path stands for itself.
func Files(path string) ([]string, error) {
	if paths.IsFolder(path) {
		name, err := mainFileOf(path)
		if err != nil {
			return nil, err
		}
		path = paths.In(path, name)
	}
	if strings.HasSuffix(path, indexEnding) {
		return shardsOf(path)
	}
	return []string{path}, nil
}

// mainFileOf chooses as transformers does. A file of another name is taken only if it has no rival.
func mainFileOf(folder string) (string, error) {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return "", fault.AccessFailed.Errorf("cannot read the folder %s: %w", system.Quote(folder), paths.Cause(err))
	}
	endingIn := func(ending string) (names []string) {
		for _, entry := range entries {
			// macOS leaves a hidden twin of each file on foreign disks.
			if strings.HasSuffix(entry.Name(), ending) && !strings.HasPrefix(entry.Name(), ".") {
				names = append(names, entry.Name())
			}
		}
		return names
	}
	indices, weights := endingIn(indexEnding), endingIn(weightsEnding)
	for _, usual := range []string{"model" + weightsEnding, "model" + indexEnding} {
		if slices.Contains(slices.Concat(indices, weights), usual) {
			return usual, nil
		}
	}

	candidates := indices
	if len(candidates) == 0 {
		candidates = weights
	}
	switch {
	case len(candidates) == 1:
		return candidates[0], nil
	case len(candidates) > 1:
		return "", fault.AccessFailed.Errorf("the folder %s has no model%s or model%s to say which of %s are meant; "+
			"give the files themselves", system.Quote(folder), weightsEnding, indexEnding, system.QuoteAll(candidates))
	case len(endingIn(".bin")) > 0:
		return "", fault.AccessFailed.Errorf("%s is a folder with pickled weights, which cannot be mapped; load the model "+
			"in transformers, and save_pretrained writes it as safetensors", system.Quote(folder))
	default:
		return "", fault.AccessFailed.Errorf("%s is a folder with no %s files", system.Quote(folder), weightsEnding)
	}
}

func shardsOf(index string) ([]string, error) {
	text, err := paths.ReadSmall(index, maxIndexBytes)
	if err != nil {
		return nil, err
	}
	names, err := shardNames(text)
	if err != nil {
		return nil, fault.InvalidExternalData.Errorf("cannot read the index %s: %w", system.Quote(index), err)
	}
	folder, _ := filepath.Split(index)
	var shards, absent []string
	for _, name := range names {
		shards = append(shards, folder+name)
		if !paths.Exists(folder + name) {
			absent = append(absent, name)
		}
	}
	if len(absent) > 0 {
		return nil, fault.AccessFailed.Errorf("%s lists shards that are not beside it: %s", system.Quote(index), system.QuoteAll(absent))
	}
	return shards, nil
}

func shardNames(text []byte) ([]string, error) {
	var index struct {
		ShardOf map[string]string `json:"weight_map"`
	}
	if err := jsonobject.UnmarshalFile(text, &index); err != nil {
		return nil, err
	}
	names := slices.Compact(slices.Sorted(maps.Values(index.ShardOf)))
	if len(names) == 0 {
		return nil, fault.InvalidExternalData.Errorf("it has no weight_map")
	}
	for _, name := range names {
		if !filepath.IsLocal(name) {
			return nil, fault.InvalidExternalData.Errorf("the shard %s lies outside its folder", system.Quote(name))
		}
	}
	return names, nil
}
