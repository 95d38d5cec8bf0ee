package export

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/model/lora"
	"executorch_go/internal/model/weights"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/system"
	"executorch_go/internal/system/paths"
	"executorch_go/program"
	"executorch_go/tensor"
)

// RequireOwnGraph refuses a folder whose program or constants are not those that the record was written for.
// The adapter may differ, since users save over it.
func (r *Record) RequireOwnGraph(folder string) error {
	for _, name := range []string{ProgramFile, ConstantsFile} {
		// Loading explains a file that cannot be read.
		if digest, err := digestOf(paths.In(folder, name)); err == nil && digest != r.Digests[name] {
			return fault.InvalidExternalData.Errorf("%s is damaged, or is not the file that %s beside it describes; "+
				"export again with --force (force=True)", system.Quote(paths.In(folder, name)), RecordFile)
		}
	}
	return nil
}

// Check refuses settings that a graph was not exported with, as after an edit of the record.
func (s *Settings) Check(p *program.Program, model *weights.Record) error {
	method := weights.MainMethod(p)
	if method == nil || method.Training == nil {
		return fault.InvalidProgram.Errorf("%s has no joint graph", system.Quote(p.File.Source.Name()))
	}
	problem, err := s.disagreement(method, model)
	if problem == "" || err != nil {
		return err
	}
	return fault.InvalidExternalData.Errorf("the %s beside %s does not describe it: %s. Settings are fixed in the "+
		"graph, so export again to change them", RecordFile, system.Quote(p.File.Source.Name()), problem)
}

func (s *Settings) disagreement(method *program.Method, model *weights.Record) (string, error) {
	if dtype := computeDType(method).String(); dtype != s.DType {
		return fmt.Sprintf("it has the dtype %s, and the graph %s", system.Quote(s.DType), dtype), nil
	}
	if rate := dropoutRate(method); rate != s.LoRA.Dropout && slices.ContainsFunc(method.Training.Parameters, followsDropout) {
		return fmt.Sprintf("it has a lora_dropout of %g, and the graph one of %g", s.LoRA.Dropout, rate), nil
	}
	config, err := s.LoRA.config()
	if err != nil {
		return "", err
	}
	comparison, err := model.CompareTrained(config)
	switch {
	case err != nil:
		return "", err
	case len(comparison.Problems) > 0:
		return comparison.Problems[0], nil
	case len(comparison.Ratios) > 0:
		ratio := comparison.Ratios[slices.Min(slices.Collect(maps.Keys(comparison.Ratios)))]
		return fmt.Sprintf("it has a lora_alpha of %g, and the graph one of %.6g", s.LoRA.Alpha, s.LoRA.Alpha/ratio), nil
	default:
		return "", nil
	}
}

func (l LoRA) config() (*lora.Config, error) {
	text, err := json.Marshal(struct {
		Type string `json:"peft_type"`
		LoRA
	}{Type: "LORA", LoRA: l})
	if err != nil {
		return nil, err
	}
	return lora.ParseConfig(text, RecordFile)
}

// computeDType is that of the base's products. LoRA's own are always in float32.
func computeDType(method *program.Method) tensor.DType {
	for _, step := range weights.Steps(method) {
		product, result := ops.Lookup(step.Operator).Product, step.Result()
		if product != nil && product.Matrix && result != nil && result.DType.Size() == 2 {
			return result.DType
		}
	}
	return tensor.Float32
}

// dropoutRate is LoRA's, since the base's own dropout is off in an export.
func dropoutRate(method *program.Method) (rate float64) {
	for _, step := range weights.Steps(method) {
		rate = max(rate, step.DropoutRate())
	}
	return rate
}

// followsDropout is false of an embedding's LoRA, to which PEFT applies none.
func followsDropout(parameter string) bool { return !strings.Contains(parameter, ".lora_embedding_") }

// Vocabulary counts the rows of the first table that a method looks its first input up in. It is 0 if there is none.
func Vocabulary(method *program.Method) int64 {
	if len(method.Inputs) == 0 {
		return 0
	}
	fromTokens := map[int]bool{method.Inputs[0]: true}
	for _, step := range weights.Steps(method) {
		if step.Result() == nil || !slices.ContainsFunc(step.Args, func(index int) bool { return fromTokens[index] }) {
			continue
		}
		if table := step.Arg(0).Tensor; step.Operator == ops.Embedding && table != nil && len(table.Sizes) == 2 {
			return table.Sizes[0]
		}
		fromTokens[step.ResultIndex()] = true
	}
	return 0
}
