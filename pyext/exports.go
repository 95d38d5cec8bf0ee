package pyext

import (
	"cmp"

	"executorch_go/internal/format/checkpoint"
	"executorch_go/internal/model/export"
	"executorch_go/internal/model/weights"
	"executorch_go/internal/system/atomicfile"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
)

// CheckpointFiles lists the files that a data path stands for.
func (api) CheckpointFiles(path []byte) ([][]byte, error) {
	files, err := checkpoint.Files(string(path))
	return generic.Map(files, func(file string) []byte { return []byte(file) }), err
}

type exportMessage struct {
	Settings export.Settings `json:"settings"`
	// PackedBase is absent unless the base is quantized. If that file is gone, it says where it was.
	PackedBase []byte `json:"packed_base,omitempty"`
}

// ReadExport describes an export's folder. For any other path it returns nil.
func (api) ReadExport(folder []byte) (orNil *exportMessage, _ error) {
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
	message.Settings.Base.Name = cmp.Or(record.Base.HubName, record.Base.Path)
	if record.PackedBase != nil {
		path, _ := record.PackedBase.Find(string(folder))
		message.PackedBase = []byte(path)
	}
	return message, nil
}

// FindBase compares the base that an export's record names, or with unpacked its checkpoint, if that is at hand.
func (api) FindBase(folder []byte, unpacked bool) (orNil *export.Comparison, _ error) {
	record, err := export.Read(string(folder))
	if err != nil {
		return nil, err
	}
	if record.PackedBase != nil && !unpacked {
		return record.FindPackedBase(string(folder))
	}
	return record.FindBase(string(folder)), nil
}

// CompareBase says how some files differ from the base that an export was made with.
func (api) CompareBase(folder []byte, data [][]byte) (*export.Comparison, error) {
	record, err := export.Read(string(folder))
	if err != nil {
		return nil, err
	}
	return record.Compare(generic.Map(data, func(path []byte) string { return string(path) })), nil
}

// RequireReplaceable fails if exporting to a folder would lose something.
func (api) RequireReplaceable(folder []byte) error {
	return export.RequireReplaceable(string(folder))
}

type publishRequest struct {
	Folder   []byte          `json:"folder"`
	Settings export.Settings `json:"settings"`
	Keys     []string        `json:"keys"`
}

// PublishExport finishes an export whose other files are in a draft.
func (api) PublishExport(draft *atomicfile.Draft, request publishRequest) error {
	return export.Publish(draft, string(request.Folder), request.Settings, request.Keys)
}

type checkedExport struct {
	Vocabulary int64 `json:"vocabulary"`
}

// CheckExport fails unless an export's settings are those of its program.
func (api) CheckExport(p *program.Program, record recordText, settings export.Settings) (checkedExport, error) {
	if err := settings.Check(p, record.Record); err != nil {
		return checkedExport{}, err
	}
	return checkedExport{Vocabulary: export.Vocabulary(weights.MainMethod(p))}, nil
}
