package weights

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/format/container"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
	"executorch_go/loader"
	"executorch_go/program"
)

// SaveRequest is what a user asks Model.save for.
type SaveRequest struct {
	Path []byte `json:"path"`
	// Trained lists the parameters, and any constants that an adapter has replaced.
	Trained []Named `json:"trained"`
	// Complete asks for Others too, which are the rest of the model's data.
	Complete bool    `json:"complete"`
	Others   []Named `json:"others"`
	// Target is another export of the model, whose keys are to be used. It may be nil.
	Target *program.Program `json:"-"`
	// Alpha is the lora_alpha that the weights were trained with, or 0 if that is not known.
	Alpha float64 `json:"alpha"`
	Base  Base    `json:"base"`
}

// PlanSave chooses what to write and under which keys, and refuses to write over what the model needs.
func (r *Record) PlanSave(request SaveRequest) (*Transfers, error) {
	pool := newPool(slices.Concat(request.Others, request.Trained))
	if len(pool.names) == 0 {
		return nil, fault.NotFound.Errorf("the model has no trainable weights and no adapter to save")
	}
	precious := setOf(r.DataKeys)
	transfers := generic.Map(pool.names, func(name string) Transfer { return Transfer{Name: name, Key: name, Factor: 1} })
	if request.Target != nil {
		var err error
		if transfers, err = forTarget(request, pool); err != nil {
			return nil, err
		}
		for _, key := range neededKeys(request.Target) {
			precious[key] = true
		}
	}
	for _, transfer := range transfers {
		delete(precious, transfer.Key)
	}
	if request.Alpha != 0 {
		delete(precious, AlphaKey)
	}
	return &Transfers{Weights: transfers, Metadata: request.Base.asMetadata()}, refuseToDestroy(string(request.Path), precious)
}

// pool is what there is to save. A later entry replaces an earlier one of its name.
type pool struct {
	names  []string
	byName map[string]Named
}

func newPool(entries []Named) pool {
	p := pool{byName: map[string]Named{}}
	for _, entry := range entries {
		if _, isKnown := p.byName[entry.Name]; !isKnown {
			p.names = append(p.names, entry.Name)
		}
		p.byName[entry.Name] = entry
	}
	return p
}

func forTarget(request SaveRequest, available pool) ([]Transfer, error) {
	target := request.Target
	if alpha, isStated := statedAlpha(target); isStated && request.Alpha != 0 && request.Alpha != alpha {
		return nil, misfit(target, fmt.Sprintf("it has a lora_alpha of %g, and this model one of %g. load_adapter "+
			"rescales an adapter, so load this one into that program, and save it from there", alpha, request.Alpha))
	}
	if mismatch := statedBase(target).Mismatch(request.Base); mismatch != "" {
		return nil, misfit(target, mismatch+". Ship this model's own export")
	}
	hasBlobs := slices.ContainsFunc(target.Methods, func(method *program.Method) bool { return len(method.Blobs) > 0 })
	if hasBlobs && request.Complete {
		return nil, misfit(target, "its delegates need weights in a form of their own. Save without complete=True, and "+
			"merge that with its base by `executorch-go convert`")
	}
	guides := namesOf(request.Trained)
	if len(guides) == 0 {
		guides = available.names
	}
	nameFor, err := renamedFor(target, guides, available.names)
	if err != nil {
		return nil, err
	}
	var needed tensors
	for _, declared := range program.ExternalTensors(target.Methods...) {
		needed.add(declared.Name, declared)
	}
	switch {
	case IsDelegated(target) && len(nameFor) == 0:
		return nil, misfit(target, heldByDelegates)
	case len(needed.names) == 0:
		return nil, misfit(target, "it reads no .ptd; export it with external_constants")
	case len(nameFor) == 0:
		return nil, misfit(target, "it has no keys for "+system.QuoteAll(Unmatched(guides, needed.names)))
	}

	var transfers []Transfer
	var absent, problems []string
	for _, key := range needed.names {
		name, isRenamed := nameFor[key]
		if !isRenamed {
			name = key
		}
		have, isAvailable := available.byName[name]
		want := &needed.byName[key].Layout
		switch {
		case !isRenamed && !request.Complete:
		case !isAvailable:
			absent = append(absent, key)
		case have.Layout == nil:
			problems = append(problems, fmt.Sprintf("key %s should be %v, but is an opaque blob", system.Quote(key), want))
		case have.Layout.DType != want.DType || !slices.Equal(have.Layout.Sizes, want.Sizes):
			problems = append(problems, fmt.Sprintf("key %s should be %v, but is %v", system.Quote(key), want, have.Layout))
		case have.Layout.Equal(*want):
			transfers = append(transfers, Transfer{Name: name, Key: key, Factor: 1})
		default:
			transfers = append(transfers, Transfer{Name: name, Key: key, Layout: want, Factor: 1})
		}
	}
	if len(absent) > 0 {
		problems = append(problems, fmt.Sprintf("it also needs %s, which this model's data files do not hold", system.QuoteAll(absent)))
	}
	if len(problems) > 0 {
		return nil, misfit(target, problems...)
	}
	return transfers, nil
}

// renamedFor gives the name of the weight for each key of a target's methods that the guides fit.
func renamedFor(target *program.Program, guides, names []string) (map[string]string, error) {
	nameFor := map[string]string{}
	for _, method := range target.Methods {
		keys := generic.Map(program.ExternalTensors(method), func(t *program.Tensor) string { return t.Name })
		renaming, err := FindRenaming(guides, keys)
		if err != nil {
			return nil, err
		}
		if renaming == nil || renaming.movesWeights(guides, namedTensors(method).names) {
			continue
		}
		isKey := setOf(keys)
		for _, name := range names {
			if key := renaming.Apply(name); isKey[key] {
				nameFor[key] = name
			}
		}
	}
	return nameFor, nil
}

func misfit(target *program.Program, problems ...string) error {
	return fault.InvalidExternalData.Errorf("the weights do not fit %s:\n%s", nameOf(target), strings.Join(problems, "\n"))
}

// refuseToDestroy keeps an adapter from being saved over the base. It goes by contents, since files are renamed and linked.
func refuseToDestroy(path string, precious map[string]bool) error {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil //nolint:nilerr // there is nothing to lose, and the save itself says what is wrong
	}
	file, err := loader.OpenMmap(path, loader.NoLock)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	kind, _, err := container.Identify(loader.Whole(file))
	if err != nil {
		return err
	}
	if kind == container.Program || kind == container.Bundle {
		return fault.InvalidArgument.Errorf("saving to %s would replace the program itself", system.Quote(path))
	}
	held, err := datamap.OpenAny(file)
	if errors.Is(err, fault.InvalidExternalData) {
		return nil
	}
	if err != nil {
		return err
	}
	if lost := slices.DeleteFunc(held.Keys(), func(key string) bool { return !precious[key] }); len(lost) > 0 {
		return fault.InvalidArgument.Errorf("saving to %s would lose %d other keys that it holds, such as %s; "+
			"save elsewhere, or with complete=True", system.Quote(path), len(lost), system.Quote(lost[0]))
	}
	return nil
}
