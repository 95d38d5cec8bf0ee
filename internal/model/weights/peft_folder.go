package weights

import (
	"path/filepath"
	"slices"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/model/lora"
	"executorch_go/internal/system"
	"executorch_go/internal/system/atomicfile"
	"executorch_go/internal/system/paths"
	"executorch_go/loader"
)

// The files of a PEFT folder.
const (
	PEFTWeights = "adapter_model.safetensors"
	PEFTConfig  = "adapter_config.json"
	peftPickle  = "adapter_model.bin"
)

// MaxConfigBytes bounds the JSON that describes an adapter or a model.
const MaxConfigBytes = 10_000_000

// What transformers' Trainer saves of a model that it does not take for PEFT's.
const (
	trainerWeights   = "model.safetensors"
	trainerArguments = "training_args.bin"
)

// LocateAdapter finds an adapter's weights, and its configuration if the path is a PEFT folder or the weights in one.
// Otherwise config is "".
func LocateAdapter(path string) (weights, config string, err error) {
	if err := atomicfile.Recover(folderOfAdapter(path)); err != nil {
		return "", "", err
	}
	if !paths.IsFolder(path) {
		folder, name := filepath.Split(path)
		if name == PEFTWeights && paths.Exists(folder+PEFTConfig) {
			return path, folder + PEFTConfig, nil
		}
		return path, "", nil
	}
	if paths.Exists(paths.In(path, PEFTWeights)) {
		return paths.In(path, PEFTWeights), paths.In(path, PEFTConfig), nil
	}
	if paths.Exists(paths.In(path, trainerWeights)) && paths.Exists(paths.In(path, trainerArguments)) {
		return paths.In(path, trainerWeights), "", nil
	}
	hint := ""
	if paths.Exists(paths.In(path, peftPickle)) {
		hint = "; " + peftPickle + " is a pickle, so save it with safe_serialization=True"
	}
	return "", "", fault.AccessFailed.Errorf("%s has no %s%s", system.Quote(path), PEFTWeights, hint)
}

// SupersededIn lists the files of a Trainer's checkpoint that it would resume from in place of a PEFT folder's, and that
// hold nothing but an earlier adapter.
func SupersededIn(folder string) []string {
	file, err := loader.OpenFile(paths.In(folder, trainerWeights))
	if err != nil {
		return nil
	}
	defer func() { _ = file.Close() }()
	held, err := datamap.OpenAny(file)
	if err != nil || slices.ContainsFunc(held.Keys(), func(key string) bool { return !lora.IsFactor(key) }) {
		return nil
	}
	return []string{trainerWeights}
}

func folderOfAdapter(path string) string {
	if folder, name := filepath.Split(path); name == PEFTWeights {
		return folder + "."
	}
	return path
}

// ReadConfig reads an adapter_config.json.
func ReadConfig(path string) (*lora.Config, error) {
	text, err := paths.ReadSmall(path, MaxConfigBytes)
	if err != nil {
		return nil, fault.InvalidExternalData.Errorf("cannot read the adapter's configuration: %w", err)
	}
	return lora.ParseConfig(text, system.Quote(path))
}
