// Package export reads and publishes the folders that `executorch-go export` makes. docs/reference/formats.md has their format.
package export

import (
	"errors"
	"fmt"

	"executorch_go/fault"
	"executorch_go/internal/format/jsonobject"
	"executorch_go/internal/system"
	"executorch_go/internal/system/paths"
)

// The files of an export.
const (
	RecordFile    = "export.json"
	ProgramFile   = "train.pte"
	AdapterFile   = "adapter.ptd"
	ConstantsFile = "constants.ptd"
)

const (
	// A record has the lowest version whose readers would not misread it. They ignore fields that they do not know.
	plainVersion, packedVersion = 1, 2
	maxRecordBytes              = 100_000_000
)

// Record is what a graph cannot show.
type Record struct {
	Version int `json:"executorch_go_export"`
	Settings
	Fingerprints
	// Digests has one for each other file of the folder, as it was exported.
	Digests map[string]string `json:"digests"`
	// PackedBase is set once the base is quantized. That file then stands in for the checkpoint.
	PackedBase *PackedBase `json:"packed_base,omitempty"`
}

// Settings is the part of a record that the exporter supplies.
type Settings struct {
	Base  Base   `json:"base"`
	DType string `json:"dtype"`
	LoRA  LoRA   `json:"lora"`
	// Inputs repeats the program's names, for those who read the record alone.
	Inputs []string `json:"inputs"`
	// CacheLength is set if the user chose no length. The graph's is then far more than a device should reserve.
	CacheLength int64 `json:"cache_length,omitempty"`
}

// Base says which checkpoint the frozen weights are in.
type Base struct {
	// HubName and Revision are empty for a checkpoint that was given as a folder.
	HubName  string `json:"hub_name"`
	Revision string `json:"revision"`
	// Path is where it was. RelativePath leads there from the export, with slashes, for when the two move together.
	Path         string `json:"path"`
	RelativePath string `json:"relative_path,omitempty"`
	// Config and GenerationConfig are the text of those files. The second may be empty.
	Config           string `json:"config"`
	GenerationConfig string `json:"generation_config"`
	// SavedConfig is Config as transformers would write it again, with its defaults. Early records have none.
	SavedConfig string `json:"saved_config,omitempty"`
	// Name is HubName, or else Path. It is filled in for Python, and is in no file.
	Name string `json:"name,omitempty"`
}

// LoRA has fields of PEFT's LoraConfig, under its names.
type LoRA struct {
	Rank          int64    `json:"r"`
	Alpha         float64  `json:"lora_alpha"`
	Dropout       float64  `json:"lora_dropout"`
	TargetModules []string `json:"target_modules"`
	FanInFanOut   bool     `json:"fan_in_fan_out"`
	// PEFT sets the rest for experts and their routers. It doubles the rank and the alpha where one weight stands for two.
	TargetParameters []string           `json:"target_parameters,omitempty"`
	RankPattern      map[string]int64   `json:"rank_pattern,omitempty"`
	AlphaPattern     map[string]float64 `json:"alpha_pattern,omitempty"`
}

// IsFolder reports whether a path is an export's folder, and not a checkpoint with a file of the record's name.
func IsFolder(path string) bool {
	has := func(name string) bool { return paths.Exists(paths.In(path, name)) }
	return path != "" && has(RecordFile) && (has(ProgramFile) || !has(configFile))
}

// Read reads the record in a folder.
func Read(folder string) (*Record, error) {
	path := paths.In(folder, RecordFile)
	text, err := paths.ReadSmall(path, maxRecordBytes)
	if err != nil {
		return nil, err
	}
	record, err := parse(text)
	if err != nil {
		return nil, fault.InvalidExternalData.Errorf("cannot read %s: %w", system.Quote(path), err)
	}
	return record, nil
}

func parse(text []byte) (*Record, error) {
	var record Record
	// A field of another type does not stop the rest, and a newer version may well have one.
	err := jsonobject.UnmarshalFile(text, &record)
	switch {
	case record.Version > packedVersion:
		return nil, fmt.Errorf("it has version %d, and the newest that this release reads is %d; upgrade executorch_go",
			record.Version, packedVersion)
	case err != nil:
		return nil, err
	case record.Version < 1:
		return nil, errors.New("it is not the record of an export")
	case record.LoRA.Rank < 1 || record.LoRA.Alpha <= 0 || len(record.LoRA.TargetModules)+len(record.LoRA.TargetParameters) == 0:
		return nil, errors.New("it lacks the rank, the alpha or the targets")
	case record.DType == "" || len(record.Inputs) == 0 || record.Base.Path == "":
		return nil, errors.New("it lacks the dtype, the inputs or the base")
	case len(record.Samples) == 0:
		return nil, errors.New("it lacks the samples of its base")
	}
	return &record, nil
}
