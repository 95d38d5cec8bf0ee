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

type adapterFiles struct {
	// Path is what the user gave. Config is empty unless the adapter is PEFT's.
	Path    []byte `json:"path"`
	Weights []byte `json:"weights"`
	Config  []byte `json:"config"`
}

// LocateAdapter finds the files of an adapter.
func (api) LocateAdapter(path []byte) (adapterFiles, error) {
	weightsPath, configPath, err := weights.LocateAdapter(string(path))
	return adapterFiles{Path: path, Weights: []byte(weightsPath), Config: []byte(configPath)}, err
}

type adapterRequest struct {
	Files adapterFiles `json:"files"`
	// Base is absent if the adapter may have been trained on any.
	Base *weights.Base `json:"base"`
}

// FitAdapter says where in a program the weights in a map go.
func (api) FitAdapter(p *program.Program, data, adapterData *datamap.Map, record recordText, request adapterRequest) (_ *weights.Transfers, err error) {
	adapter := weights.Adapter{Name: string(request.Files.Path), Weights: adapterData}
	if len(request.Files.Config) > 0 {
		if adapter.Config, err = weights.ReadConfig(string(request.Files.Config)); err != nil {
			return nil, err
		}
	}
	transfers, err := weights.FitAdapter(p, data, record.LoRA, adapter)
	if err == nil && request.Base != nil {
		err = adapter.RequireBase(*request.Base)
	}
	return transfers, err
}

type basesRequest struct {
	Now       weights.Base `json:"now"`
	TrainedOn weights.Base `json:"trained_on"`
}

// BaseMismatch says how a base differs from the one that some weights were trained on, or "".
func (api) BaseMismatch(request basesRequest) string {
	return request.Now.Mismatch(request.TrainedOn)
}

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

type peftFolder struct {
	*weights.PEFTFolder
	WeightsFile string `json:"weights_file"`
	ConfigFile  string `json:"config_file"`
}

// PlanPEFT says what save_peft must write.
func (api) PlanPEFT(record recordText, request weights.PEFTRequest) (peftFolder, error) {
	folder, err := record.PlanPEFT(request)
	return peftFolder{PEFTFolder: folder, WeightsFile: weights.PEFTWeights, ConfigFile: weights.PEFTConfig}, err
}

type modelSaveRequest struct {
	Path     []byte          `json:"path"`
	Trained  []weights.Named `json:"trained"`
	Complete bool            `json:"complete"`
	Others   []weights.Named `json:"others"`
	// Target is a program's handle, or absent.
	Target *int64       `json:"target"`
	Alpha  float64      `json:"alpha"`
	Base   weights.Base `json:"base"`
}

// PlanSave says what Model.save must write.
func (api) PlanSave(record recordText, request modelSaveRequest) (*weights.Transfers, error) {
	save := weights.SaveRequest{
		Path:     string(request.Path),
		Trained:  request.Trained,
		Complete: request.Complete,
		Others:   request.Others,
		Alpha:    request.Alpha,
		Base:     request.Base,
	}
	if request.Target != nil {
		save.Target = handles.Get[*program.Program](*request.Target)
	}
	return record.PlanSave(save)
}
