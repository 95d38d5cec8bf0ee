package pyext

import (
	"executorch_go/datamap"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/model/export"
	"executorch_go/internal/model/quantize"
	"executorch_go/program"
	"executorch_go/tensor"
)

type packedMessage struct {
	// Size is that of the expanded elements.
	Size     int64  `json:"size"`
	Encoding string `json:"encoding"`
	Bits     int    `json:"bits"`
	Group    int    `json:"group"`
	// Levels and Scales are the tensors that it is stored as.
	Levels storedMessage `json:"levels"`
	Scales storedMessage `json:"scales"`
}

type storedMessage struct {
	Layout tensor.Layout `json:"layout"`
	Range  rangeMessage  `json:"range"`
}

// OpenPacked makes a loader of the elements that a packed range stands for.
func (api) OpenPacked(into handle, blob rangeMessage) (*packedMessage, error) {
	matrix, err := packed.Open(blob.inLoader())
	if err != nil {
		return nil, err
	}
	holdSource(into, matrix)
	return &packedMessage{
		Size:     matrix.Size(),
		Encoding: matrix.String(),
		Bits:     matrix.Bits,
		Group:    matrix.Group,
		Levels:   storedMessage{Layout: matrix.LevelsLayout(), Range: *describeRange(matrix.Levels())},
		Scales:   storedMessage{Layout: matrix.ScalesLayout(), Range: *describeRange(matrix.Scales())},
	}, nil
}

// PlanQuantizing makes a job, and the store that is to be saved for it.
func (api) PlanQuantizing(into, intoStore handle, p *program.Program, data *datamap.Map, options quantize.Options) error {
	job, err := quantize.Plan(p, data, options)
	if err != nil {
		return err
	}
	into.hold(job)
	intoStore.hold(job.Store)
	return nil
}

// ReportQuantizing gives a job's sizes and, once its store is saved, its errors.
func (api) ReportQuantizing(job *quantize.Job) quantize.Report { return job.Report() }

type packedBaseRequest struct {
	Folder []byte `json:"folder"`
	Path   []byte `json:"path"`
}

// RecordWithPackedBase gives the text that an export's record is to have.
func (api) RecordWithPackedBase(request packedBaseRequest) (string, error) {
	record, err := export.Read(string(request.Folder))
	if err != nil {
		return "", err
	}
	return record.WithPackedBase(string(request.Folder), string(request.Path))
}
