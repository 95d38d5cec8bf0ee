package pyext

import (
	"executorch_go/datamap"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/model/export"
	"executorch_go/internal/model/quantize"
	"executorch_go/program"
	"executorch_go/pyext/internal/handles"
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
	Range  *rangeMessage `json:"range"`
}

// OpenPacked makes a loader of the elements that a packed range stands for.
func OpenPacked(into int64, blob string) (string, error) {
	return answerRequest(blob, func(blob rangeMessage) (*packedMessage, error) {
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
			Levels:   storedMessage{Layout: matrix.LevelsLayout(), Range: describeRange(matrix.Levels())},
			Scales:   storedMessage{Layout: matrix.ScalesLayout(), Range: describeRange(matrix.Scales())},
		}, nil
	})
}

// PlanQuantizing makes a job, and the store that is to be saved for it.
func PlanQuantizing(into, intoStore, handle, data int64, options string) (string, error) {
	return answerRequest(options, func(options quantize.Options) (nothing, error) {
		job, err := quantize.Plan(handles.Get[*program.Program](handle), handles.Get[*datamap.Map](data), options)
		if err != nil {
			return nil, err
		}
		handles.Hold(into, job)
		handles.Hold(intoStore, job.Store)
		return nil, nil
	})
}

// ReportQuantizing gives a job's sizes and, once its store is saved, its errors.
func ReportQuantizing(job int64) (string, error) {
	return answer(func() (quantize.Report, error) { return handles.Get[*quantize.Job](job).Report(), nil })
}

type packedBaseRequest struct {
	Folder []byte `json:"folder"`
	Path   []byte `json:"path"`
}

// RecordWithPackedBase gives the text that an export's record is to have.
func RecordWithPackedBase(request string) (string, error) {
	return answerRequest(request, func(request packedBaseRequest) (string, error) {
		record, err := export.Read(string(request.Folder))
		if err != nil {
			return "", err
		}
		return record.WithPackedBase(string(request.Folder), string(request.Path))
	})
}
