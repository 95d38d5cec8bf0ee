package weights

import (
	"os"
	"path/filepath"

	"executorch_go/fault"
	"executorch_go/internal/lora"
	"executorch_go/internal/quote"
)

// The files of a PEFT folder.
const (
	PEFTWeights = "adapter_model.safetensors"
	PEFTConfig  = "adapter_config.json"
	peftPickle  = "adapter_model.bin"
)

// LocateAdapter finds an adapter's weights, and its configuration if the path is a PEFT folder or the weights in one.
// Otherwise config is "".
func LocateAdapter(path string) (weights, config string, err error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		folder, name := filepath.Split(path)
		if name == PEFTWeights && exists(folder+PEFTConfig) {
			return path, folder + PEFTConfig, nil
		}
		return path, "", nil
	}
	// Join would drop "link/..", which need not lead back.
	folder := path + string(filepath.Separator)
	if exists(folder + PEFTWeights) {
		return folder + PEFTWeights, folder + PEFTConfig, nil
	}
	hint := ""
	if exists(folder + peftPickle) {
		hint = "; " + peftPickle + " is a pickle, so save it with safe_serialization=True"
	}
	return "", "", fault.AccessFailed.Errorf("%s has no %s%s", quote.Name(path), PEFTWeights, hint)
}

// ReadConfig reads an adapter_config.json.
func ReadConfig(path string) (*lora.Config, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fault.InvalidExternalData.Errorf("cannot read %s: %w", quote.Name(path), err)
	}
	return lora.ParseConfig(text, quote.Name(path))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
