package pyext

import (
	"encoding/json"

	"executorch_go/datamap"
	"executorch_go/internal/weights"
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

// FitAdapter says where in a program the weights in a map go.
func FitAdapter(handle, data, adapterData int64, record, files string) (string, error) {
	return answerWithRecord(record, files, func(record *weights.Record, files adapterFiles) (_ *weights.Transfers, err error) {
		adapter := weights.Adapter{Name: string(files.Path), Weights: handles.Get[*datamap.Map](adapterData)}
		if len(files.Config) > 0 {
			if adapter.Config, err = weights.ReadConfig(string(files.Config)); err != nil {
				return nil, err
			}
		}
		return weights.FitAdapter(handles.Get[*program.Program](handle), handles.Get[*datamap.Map](data), record.LoRA, adapter)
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
	Target *int64  `json:"target"`
	Alpha  float64 `json:"alpha"`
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
		}
		if request.Target != nil {
			save.Target = handles.Get[*program.Program](*request.Target)
		}
		return record.PlanSave(save)
	})
}
