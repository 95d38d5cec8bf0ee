package weights

import (
	"slices"

	"executorch_go/internal/model/lora"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
	"executorch_go/tensor"
)

// Record is all that saving needs to know of a model. It is plain data, so it outlasts the model's files.
type Record struct {
	Members []*Member
	// Frozen holds the main method's named constants, and FrozenAdapter those of them that belong to its adapter.
	Frozen        []Named
	FrozenAdapter []string
	// DataKeys are the keys that the program reads, and any others in its data files.
	DataKeys []string
	LoRA     lora.Usage
}

// Named is a tensor, or a blob if it has no layout.
type Named struct {
	Name   string         `json:"name"`
	Layout *tensor.Layout `json:"layout"`
}

// Record asks for the graph of each method that has LoRA weights, to see how they are used.
func (m *Model) Record(graphOf func(*program.Method) (*ir.Graph, error)) (*Record, error) {
	record := &Record{Members: m.Members, DataKeys: append(neededKeys(m.program), m.data.Keys()...)}
	if main := MainMethod(m.program); main != nil {
		constants := namedConstants(main)
		for _, name := range constants.names {
			record.Frozen = append(record.Frozen, Named{Name: name, Layout: &constants.byName[name].Layout})
		}
		record.FrozenAdapter = frozenAdapter(main).names
	}
	if IsDelegated(m.program) {
		record.LoRA = statedUsage(m.program)
		return record, nil
	}
	for _, method := range m.program.Methods {
		if method.DescribesTraining() || !slices.ContainsFunc(namedTensors(method).names, lora.IsFactor) {
			continue
		}
		graph, err := graphOf(method)
		if err == nil {
			err = record.LoRA.Read(graph, m.data)
		}
		if err != nil {
			return nil, err
		}
	}
	return record, nil
}

// CompareTrained says how what PEFT would compute with the trainable weights differs from what the graph does.
func (r *Record) CompareTrained(config *lora.Config) (*lora.Comparison, error) {
	trained, err := weightsUnder(lora.Root, r.adapter(nil))
	if err != nil {
		return nil, err
	}
	return lora.Compare(config, trained, r.LoRA)
}

func neededKeys(p *program.Program) []string {
	keys := generic.Map(program.ExternalTensors(p.Methods...), func(t *program.Tensor) string { return t.Name })
	for _, method := range p.Methods {
		keys = append(keys, generic.Map(method.Blobs, func(blob program.Blob) string { return blob.Key })...)
	}
	return keys
}

func namesOf(items []Named) []string {
	return generic.Map(items, func(item Named) string { return item.Name })
}
