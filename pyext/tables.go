package pyext

import (
	"executorch_go/internal/model/export"
	"executorch_go/internal/model/weights"
	"executorch_go/internal/planner/ops"
	"executorch_go/tensor"
)

type dtypeMessage struct {
	Name string `json:"name"`
	// Title is ExecuTorch's name for it.
	Title string `json:"title"`
}

type commonOperator struct {
	NeedsKernel bool  `json:"needs_kernel"`
	Writes      []int `json:"writes,omitempty"`
}

type exportFiles struct {
	Record    string `json:"record"`
	Program   string `json:"program"`
	Adapter   string `json:"adapter"`
	Constants string `json:"constants"`
}

type tablesMessage struct {
	// DTypes is in the order of their codes.
	DTypes          []dtypeMessage            `json:"dtypes"`
	CommonOperators map[string]commonOperator `json:"common_operators"`
	// RefusedOperators is a regular expression.
	RefusedOperators string      `json:"refused_operators"`
	ExportFiles      exportFiles `json:"export_files"`
	AlphaKey         string      `json:"alpha_key"`
	AlphaMethod      string      `json:"alpha_method"`
	BaseMethod       string      `json:"base_method"`
}

// Tables returns what both sides must know, so that only Go states it.
//
//python:cache
func (api) Tables() tablesMessage {
	tables := tablesMessage{
		CommonOperators:  map[string]commonOperator{},
		RefusedOperators: ops.Refused,
		ExportFiles: exportFiles{
			Record:    export.RecordFile,
			Program:   export.ProgramFile,
			Adapter:   export.AdapterFile,
			Constants: export.ConstantsFile,
		},
		AlphaKey:    weights.AlphaKey,
		AlphaMethod: weights.AlphaMethod,
		BaseMethod:  weights.BaseMethod,
	}
	for dtype := tensor.DType(0); dtype.Valid(); dtype++ {
		tables.DTypes = append(tables.DTypes, dtypeMessage{Name: dtype.String(), Title: dtype.ExecuTorchName()})
	}
	for _, name := range ops.Common() {
		op := ops.Lookup(name)
		tables.CommonOperators[name] = commonOperator{NeedsKernel: op.NeedsKernel(), Writes: op.Writes}
	}
	return tables
}
