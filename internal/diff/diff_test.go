package diff

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"

	"executorch_go/datamap"
	"executorch_go/internal/diff/outline"
	"executorch_go/internal/fixtures"
	"executorch_go/loader"
	"executorch_go/program"
)

var quietly = Work{Context: context.Background(), Advance: func(int64) {}}

// subjectOf has no data files, so it has the contents of only the weights that the program holds.
func subjectOf(file []byte) (*Subject, error) {
	opened, err := program.Open(loader.FromBytes("model.pte", file))
	if err != nil {
		return nil, err
	}
	return Open(Sources{Program: opened, Data: fixtures.Must(datamap.Merge())})
}

func phi3(t testing.TB) *Subject {
	return fixtures.Must(subjectOf(fixtures.Read(t, "programs/phi3_lora/model.pte")))
}

func requireEqual(t *testing.T, before, after *Subject) {
	t.Helper()
	report := fixtures.Must(Compare(quietly, before, after)).Report
	if len(report.Methods)+len(report.Keys) > 0 {
		t.Fatalf("they differ: %s", fixtures.Must(json.Marshal(report)))
	}
}

func TestARecordStandsForItsProgram(t *testing.T) {
	fixtures.Each(t, "programs/*/model.pte", func(folder string, file []byte) {
		t.Run(folder, func(t *testing.T) {
			record := fixtures.Must(Record(quietly, fixtures.Must(subjectOf(file))))
			requireEqual(t, fixtures.Must(Recorded(record)), fixtures.Must(subjectOf(file)))
		})
	})
}

func TestARecordNoticesAByteOutsideItsSample(t *testing.T) {
	recorded, now := fixtures.Must(Recorded(fixtures.Must(Record(quietly, phi3(t))))), phi3(t)
	weight := now.Weights[slices.IndexFunc(now.Weights, func(w *Tensor) bool { return w.Name != "" })]
	contents := make([]byte, weight.Size)
	fixtures.Must(weight.Data.ReadAt(contents, 0))
	contents[len(contents)-4] ^= 1
	weight.Data = bytes.NewReader(contents)

	keys := fixtures.Must(Compare(quietly, recorded, now)).Report.Keys
	if len(keys) != 1 || keys[0].Key != weight.Name || keys[0].Values.Differing != 0 || !keys[0].Values.Sampled {
		t.Fatalf("got %s", fixtures.Must(json.Marshal(keys)))
	}
}

func TestStepsArePairedAcrossOneThatWasAdded(t *testing.T) {
	steps := func(operators ...string) *outline.Method {
		method := &outline.Method{}
		for _, operator := range append(operators, outline.Return) {
			method.Steps = append(method.Steps, outline.Step{Operator: operator})
		}
		return method
	}
	paired := align(steps("mm", "add", "mm", "relu", "sum"), steps("mm", "add", "tanh", "mm", "sum"))
	if want := []int{0, 1, unpaired, 2, 4, 5}; !slices.Equal(paired.oldOf, want) {
		t.Fatalf("got %v, want %v", paired.oldOf, want)
	}
}

func TestAComparisonCanBeStopped(t *testing.T) {
	stopped, stop := context.WithCancel(context.Background())
	stop()
	if _, err := Compare(Work{Context: stopped, Advance: quietly.Advance}, phi3(t), phi3(t)); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
}

func TestDamagedRecordsAreRefused(t *testing.T) {
	for record, want := range map[string]string{
		`{"weights": [null]}`:          "null",
		`{"methods": [{"steps": []}]}`: "no steps",
		`{"methods": [{"steps": [{"operands": [{"kind": "computed"}]}]}]}`: "does not exist",
		`{"methods": [{"steps": [{"operands": [{"kind": "weight"}]}]}]}`:   "does not exist",
	} {
		if _, err := parseRecord([]byte(record)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", record, err, want)
		}
	}
}

func FuzzRecord(f *testing.F) {
	file := fixtures.Read(f, "programs/train_conv_maxpool/model.pte")
	seed := fixtures.Must(subjectOf(file))
	fixtures.Must(Record(quietly, seed))
	f.Add(fixtures.Must(json.Marshal(seed)))
	f.Fuzz(func(t *testing.T, plain []byte) {
		recorded, err := parseRecord(plain)
		if err != nil {
			return
		}
		compared, err := Compare(quietly, recorded, fixtures.Must(subjectOf(file)))
		if err == nil {
			_, err = json.Marshal(compared.Report)
		}
		if err != nil {
			t.Fatal(err)
		}
	})
}

func FuzzOutline(f *testing.F) {
	fixtures.Seed(f, "programs/*/model.pte")
	other := fixtures.Read(f, "programs/two_conds/model.pte")
	f.Fuzz(func(t *testing.T, file []byte) {
		subject, err := subjectOf(file)
		if err != nil {
			return
		}
		requireEqual(t, subject, fixtures.Must(subjectOf(file)))
		fixtures.Must(Compare(quietly, fixtures.Must(subjectOf(other)), subject))
	})
}

func TestASummaryOfManyMethodsFitsAScreen(t *testing.T) {
	var found Findings
	for range 30 {
		found.Methods = append(found.Methods, MethodChange{Name: "m", Change: Changed, Operators: make([]OperatorCount, 20)})
	}
	summary := found.Summary()
	if strings.Count(summary, "\n") >= screenLines || !strings.Contains(summary, "more lines\nand 27 more methods\n") {
		t.Errorf("got %s", summary)
	}
}
