package pyext

import (
	"encoding/json"

	"executorch_go/datamap"
	"executorch_go/internal/model/weights"
	"executorch_go/program"
	"executorch_go/pyext/internal/handles"
)

// answerWithRecord is answerRequest for a call that also takes the record which LoadModel gave.
func answerWithRecord[Request, Reply any](record, request string, work func(*weights.Record, Request) (Reply, error)) (string, error) {
	return answerRequest(request, func(request Request) (reply Reply, err error) {
		var decoded weights.Record
		if err := json.Unmarshal([]byte(record), &decoded); err != nil {
			return reply, err
		}
		return work(&decoded, request)
	})
}

type adapterFiles struct {
	// Path is what the user gave. Config is empty unless the adapter is PEFT's.
	Path    []byte `json:"path"`
	Weights []byte `json:"weights"`
	Config  []byte `json:"config"`
}

// LocateAdapter finds the files of an adapter.
func LocateAdapter(path string) (string, error) {
	return answerRequest(path, func(path []byte) (adapterFiles, error) {
		weightsPath, configPath, err := weights.LocateAdapter(string(path))
		return adapterFiles{Path: path, Weights: []byte(weightsPath), Config: []byte(configPath)}, err
	})
}

type adapterRequest struct {
	Files adapterFiles `json:"files"`
	// Base is absent if the adapter may have been trained on any.
	Base *weights.Base `json:"base"`
}

// FitAdapter says where in a program the weights in a map go.
func FitAdapter(handle, data, adapterData int64, record, request string) (string, error) {
	return answerWithRecord(record, request, func(record *weights.Record, request adapterRequest) (_ *weights.Transfers, err error) {
		adapter := weights.Adapter{Name: string(request.Files.Path), Weights: handles.Get[*datamap.Map](adapterData)}
		if len(request.Files.Config) > 0 {
			if adapter.Config, err = weights.ReadConfig(string(request.Files.Config)); err != nil {
				return nil, err
			}
		}
		transfers, err := weights.FitAdapter(handles.Get[*program.Program](handle), handles.Get[*datamap.Map](data), record.LoRA, adapter)
		if err == nil && request.Base != nil {
			err = adapter.RequireBase(*request.Base)
		}
		return transfers, err
	})
}

type basesRequest struct {
	Now       weights.Base `json:"now"`
	TrainedOn weights.Base `json:"trained_on"`
}

// BaseMismatch says how a base differs from the one that some weights were trained on, or "".
func BaseMismatch(request string) (string, error) {
	return answerRequest(request, func(request basesRequest) (string, error) {
		return request.Now.Mismatch(request.TrainedOn), nil
	})
}

// AdapterMetadata is what a copy of the weights in a map must keep of its metadata.
func AdapterMetadata(data int64) (string, error) {
	return answer(func() (map[string]string, error) {
		kept := map[string]string{}
		if base := handles.Get[*datamap.Map](data).Metadata(weights.BaseMetadata); base != "" {
			kept[weights.BaseMetadata] = base
		}
		return kept, nil
	})
}

// SupersededFiles lists what a Trainer's checkpoint must lose when it becomes a PEFT folder.
func SupersededFiles(folder string) (string, error) {
	return answerRequest(folder, func(folder []byte) ([]string, error) {
		return append([]string{}, weights.SupersededIn(string(folder))...), nil
	})
}

type peftMessage struct {
	*weights.PEFTFolder
	WeightsFile string `json:"weights_file"`
	ConfigFile  string `json:"config_file"`
}

// PlanPEFT says what save_peft must write.
func PlanPEFT(record, request string) (string, error) {
	return answerWithRecord(record, request, func(record *weights.Record, request weights.PEFTRequest) (peftMessage, error) {
		folder, err := record.PlanPEFT(request)
		return peftMessage{PEFTFolder: folder, WeightsFile: weights.PEFTWeights, ConfigFile: weights.PEFTConfig}, err
	})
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
func PlanSave(record, request string) (string, error) {
	return answerWithRecord(record, request, func(record *weights.Record, request modelSaveRequest) (*weights.Transfers, error) {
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
	})
}
