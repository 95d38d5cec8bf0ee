package pyext

import (
	"encoding/json"

	"executorch_go/datamap"
	"executorch_go/internal/model/weights"
	"executorch_go/program"
	"executorch_go/pyext/internal/handles"
)

// recordText is the record that LoadModel gives. Python keeps it as text, which unlike a handle can be pickled.
type recordText struct{ *weights.Record }

func (r recordText) MarshalText() ([]byte, error) { return json.Marshal(r.Record) }

func (r *recordText) UnmarshalText(text []byte) error { return json.Unmarshal(text, &r.Record) }

// LocateAdapter finds the file with an adapter's weights.
func (api) LocateAdapter(path []byte) ([]byte, error) {
	file, _, err := weights.LocateAdapter(string(path))
	return []byte(file), err
}

// FitAdapter says where in a program the weights go that were found for a path.
func (api) FitAdapter(p *program.Program, data, found *datamap.Map, record recordText, path []byte, base weights.Base, otherBase bool) (*weights.Transfers, error) {
	adapter := weights.Adapter{Name: string(path), Weights: found}
	_, config, err := weights.LocateAdapter(adapter.Name)
	if config != "" {
		adapter.Config, err = weights.ReadConfig(config)
	}
	if err != nil {
		return nil, err
	}
	transfers, err := weights.FitAdapter(p, data, record.LoRA, adapter)
	if err == nil && !otherBase {
		err = adapter.RequireBase(base)
	}
	return transfers, err
}

// DescribeBase is for a model that reads those keys, and has no program.
func (api) DescribeBase(data *datamap.Map, name string, keys []string) (weights.Base, error) {
	base, err := weights.BaseOfKeys(data, keys)
	base.Name = name
	return base, err
}

// BaseMismatch says how a base differs from the one that some weights were trained on, or "".
func (api) BaseMismatch(now, trainedOn weights.Base) string { return now.Mismatch(trainedOn) }

// AdapterMetadata is what a copy of the weights in a map must keep of its metadata.
func (api) AdapterMetadata(data *datamap.Map) map[string]string {
	kept := map[string]string{}
	if base := data.Metadata(weights.BaseMetadata); base != "" {
		kept[weights.BaseMetadata] = base
	}
	return kept
}

// SupersededFiles lists what a Trainer's checkpoint must lose when it becomes a PEFT folder.
func (api) SupersededFiles(folder []byte) []string {
	return weights.SupersededIn(string(folder))
}

// PlanPEFT says what save_peft must write.
func (api) PlanPEFT(record recordText, request weights.PEFTRequest) (*weights.PEFTFolder, error) {
	return record.PlanPEFT(request)
}

type modelSaveRequest struct {
	weights.SaveRequest
	// Target is a program's handle, or absent.
	Target *int64 `json:"target"`
}

// PlanSave says what Model.save must write.
func (api) PlanSave(record recordText, request modelSaveRequest) (*weights.Transfers, error) {
	if request.Target != nil {
		request.SaveRequest.Target = handles.Get[*program.Program](*request.Target)
	}
	return record.PlanSave(request.SaveRequest)
}
