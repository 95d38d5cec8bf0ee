package pyext

import (
	"context"
	"errors"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/diff"
	"executorch_go/internal/diff/layers"
	"executorch_go/internal/diff/outline"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
	"executorch_go/pyext/internal/handles"
)

// subjectMessage is one side of a comparison. Program is a handle, and Method a number.
type subjectMessage struct {
	Program *int64         `json:"program"`
	Method  *int           `json:"method"`
	Live    []itemMessage  `json:"live"`
	Inputs  []itemMessage  `json:"inputs"`
	Facts   []outline.Fact `json:"facts"`
}

// OpenSubject reads the graphs of one side of a comparison.
func (api) OpenSubject(into handle, data *datamap.Map, m subjectMessage) error {
	sources := diff.Sources{Data: data}
	if m.Program != nil {
		sources.Program = handles.Get[*program.Program](*m.Program)
	}
	if m.Method != nil {
		sources.Method = sources.Program.Methods[*m.Method]
	}
	live, liveErr := itemsOf(m.Live)
	inputs, inputErr := itemsOf(m.Inputs)
	sources.Live = live
	subject, err := diff.Open(sources)
	if err := errors.Join(liveErr, inputErr, err); err != nil {
		return err
	}
	subject.Inputs = generic.Map(inputs, diff.TensorOf)
	subject.Settings = m.Facts
	into.hold(subject)
	return nil
}

// OpenRecorded makes a subject of the record in a golden file.
func (api) OpenRecorded(into handle, golden *datamap.Map) error {
	record := golden.Metadata(diff.RecordKey)
	if record == "" {
		return fault.NotFound.Errorf("it has no record of its inputs, program and weights")
	}
	subject, err := diff.Recorded(record)
	into.hold(subject)
	return err
}

func itemsOf(messages []itemMessage) (items []datamap.Item, err error) {
	for _, message := range messages {
		item, err := message.item()
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	return items, nil
}

// SettingsAt reads those of an export, a PEFT adapter or a checkpoint.
func (api) SettingsAt(path []byte) ([]outline.Fact, error) {
	return diff.SettingsAt(string(path))
}

// NewRecording makes a job that puts a subject's record into a store's metadata.
func (api) NewRecording(into handle, golden *datamap.Store, subject *diff.Subject) {
	holdJob(into, func(ctx context.Context, advance func(int64)) (nothing, error) {
		record, err := diff.Record(diff.Work{Context: ctx, Advance: advance}, subject)
		golden.SetMetadata(diff.RecordKey, record)
		return nil, err
	})
}

// comparison is filled in by a job.
type comparison struct{ *diff.Comparison }

// NewDiff makes a job that gives a diff.Report, and a comparison for later questions. It returns the bytes to go through.
func (api) NewDiff(into, intoComparison handle, before, after *diff.Subject) (total int64) {
	held := &comparison{}
	intoComparison.hold(held)
	holdJob(into, func(ctx context.Context, advance func(int64)) (*diff.Report, error) {
		compared, err := diff.Compare(diff.Work{Context: ctx, Advance: advance}, before, after)
		if err != nil {
			return nil, err
		}
		held.Comparison = compared
		return &compared.Report, nil
	})
	for _, weight := range after.Weights {
		total += weight.Size
	}
	return total
}

// StepPairs lists the steps of a method that belong together.
func (api) StepPairs(compared *comparison, method string) []diff.StepPair {
	return compared.StepPairs(method)
}

// FindParting returns nil if no step differs. outputsDiffer means beyond their tolerances.
func (api) FindParting(compared *comparison, method string, distances diff.Distances, rounding float64, outputsDiffer bool) (orNil *diff.Parting) {
	return compared.FindParting(method, distances, rounding, outputsDiffer)
}

// FindingsText has a line for each difference.
func (api) FindingsText(findings diff.Findings) string { return findings.String() }

// FindingsSummary fits a screen.
func (api) FindingsSummary(findings diff.Findings) string { return findings.Summary() }

type foldItem layers.Item

type foldedGroup layers.Group

// FoldLayers groups the names that differ only in their numbers.
func (api) FoldLayers(items []foldItem) []foldedGroup {
	groups := layers.Fold(generic.Map(items, func(item foldItem) layers.Item { return layers.Item(item) }))
	return generic.Map(groups, func(group layers.Group) foldedGroup { return foldedGroup(group) })
}

// CausesSinceGolden gives the lines that open the failure of a test against a golden file.
func (api) CausesSinceGolden(compared *comparison) []string {
	return compared.Report.CausesSinceGolden()
}

// CausesAgainstEager does so for a test against an eager module.
func (api) CausesAgainstEager(compared *comparison) []string {
	return compared.Report.CausesAgainstEager()
}
