package pyext

import (
	"context"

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

// NewQuantizing makes a job that writes a .ptd and gives a quantize.Report. It returns the bytes to write.
// If folder is not empty, that export then uses the result, at realPath. Ctrl-C cannot come between the two.
func (api) NewQuantizing(into handle, p *program.Program, data *datamap.Map, options quantize.Options, path, folder, realPath []byte) (int64, error) {
	job, err := quantize.Plan(p, data, options)
	if err != nil {
		return 0, err
	}
	holdJob(into, func(ctx context.Context, advance func(int64)) (quantize.Report, error) {
		err := job.Save(ctx, string(path), func(written int) { advance(int64(written)) })
		if err == nil && len(folder) > 0 {
			err = export.NamePackedBase(string(folder), string(realPath))
		}
		return job.Report, err
	})
	return job.Report.BytesAfter, nil
}

// NewPacking is NewQuantizing for a caller that has no program, and knows which keys are to be packed.
func (api) NewPacking(into handle, data *datamap.Map, keys []string, options quantize.Options, path []byte) (int64, error) {
	isChosen := map[string]bool{}
	for _, key := range keys {
		isChosen[key] = true
	}
	job, err := quantize.PlanKeys(data, isChosen, options)
	if err != nil {
		return 0, err
	}
	holdJob(into, func(ctx context.Context, advance func(int64)) (quantize.Report, error) {
		err := job.Save(ctx, string(path), func(written int) { advance(int64(written)) })
		return job.Report, err
	})
	return job.Report.BytesAfter, nil
}
