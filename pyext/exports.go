package pyext

import (
	"executorch_go/internal/format/checkpoint"
	"executorch_go/internal/model/export"
	"executorch_go/internal/model/weights"
	"executorch_go/internal/system/atomicfile"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
	"executorch_go/pyext/internal/handles"
)

// CheckpointFiles lists the files that a data path stands for.
func CheckpointFiles(path string) (string, error) {
	return answerRequest(path, func(path []byte) ([][]byte, error) {
		files, err := checkpoint.Files(string(path))
		return generic.Map(files, func(file string) []byte { return []byte(file) }), err
	})
}

type exportMessage struct {
	Settings export.Settings `json:"settings"`
	// Base is absent if the checkpoint is in none of the places that the record gives.
	Base []byte `json:"base"`
	// PackedBase is absent unless the base is quantized. If that file is gone, it says where it was.
	PackedBase []byte `json:"packed_base"`
}

// ReadExport describes an export's folder. For any other path it returns null.
func ReadExport(folder string) (string, error) {
	return answerRequest(folder, func(folder []byte) (*exportMessage, error) {
		if err := atomicfile.Recover(string(folder)); err != nil {
			return nil, err
		}
		if !export.IsFolder(string(folder)) {
			return nil, nil
		}
		record, err := export.Read(string(folder))
		if err != nil {
			return nil, err
		}
		if err := record.RequireOwnGraph(string(folder)); err != nil {
			return nil, err
		}
		message := &exportMessage{Settings: record.Settings}
		if base, found := record.FindBase(string(folder)); found {
			message.Base = []byte(base)
		}
		if record.PackedBase != nil {
			path, _ := record.PackedBase.Find(string(folder))
			message.PackedBase = []byte(path)
		}
		return message, nil
	})
}

type compareRequest struct {
	Folder []byte   `json:"folder"`
	Data   [][]byte `json:"data"`
}

// CompareBase says how some files differ from the base that an export was made with.
func CompareBase(request string) (string, error) {
	return answerRequest(request, func(request compareRequest) (export.Comparison, error) {
		record, err := export.Read(string(request.Folder))
		if err != nil {
			return export.Comparison{}, err
		}
		return record.Compare(generic.Map(request.Data, func(path []byte) string { return string(path) })), nil
	})
}

// RequireReplaceable fails if exporting to a folder would lose something.
func RequireReplaceable(folder string) (string, error) {
	return answerRequest(folder, func(folder []byte) (nothing, error) {
		return nil, export.RequireReplaceable(string(folder))
	})
}

type publishRequest struct {
	Folder   []byte          `json:"folder"`
	Settings export.Settings `json:"settings"`
	Keys     []string        `json:"keys"`
}

// PublishExport finishes an export whose other files are in a draft.
func PublishExport(draft int64, request string) (string, error) {
	return answerRequest(request, func(request publishRequest) (nothing, error) {
		return nil, export.Publish(handles.Get[*atomicfile.Draft](draft), string(request.Folder), request.Settings, request.Keys)
	})
}

type checkedExport struct {
	Vocabulary int64 `json:"vocabulary"`
}

// CheckExport fails unless an export's settings are those of its program.
func CheckExport(handle int64, record, settings string) (string, error) {
	return answerWithRecord(record, settings, func(record *weights.Record, settings export.Settings) (checkedExport, error) {
		p := handles.Get[*program.Program](handle)
		if err := settings.Check(p, record); err != nil {
			return checkedExport{}, err
		}
		return checkedExport{Vocabulary: export.Vocabulary(weights.MainMethod(p))}, nil
	})
}
