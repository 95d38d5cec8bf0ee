package weights

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/format/numbers"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/model/lora"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
	"executorch_go/loader"
	"executorch_go/program"
	"executorch_go/tensor"
)

// AlphaKey holds, in a file that a model of our exports saved, the lora_alpha that its weights were trained with.
const AlphaKey = "__lora_alpha__"

// Adapter is a file of weights that are to go into a program.
type Adapter struct {
	// Name is what the user called it.
	Name    string
	Weights *datamap.Map
	// Config is nil unless the adapter is PEFT's.
	Config *lora.Config
}

// RequireBase refuses an adapter that says it was trained on other frozen weights.
func (a Adapter) RequireBase(base Base) error {
	var trainedOn Base
	text := a.Weights.Metadata(BaseMetadata)
	if text != "" && json.Unmarshal([]byte(text), &trainedOn) != nil {
		return fault.InvalidExternalData.Errorf("adapter %s has a damaged record of its base", system.Quote(a.Name))
	}
	if mismatch := base.Mismatch(trainedOn); mismatch != "" {
		return fault.InvalidExternalData.Errorf("adapter %s would give another model: %s. Use it with its own base, "+
			"or pass other_base=True (--other-base)", system.Quote(a.Name), mismatch)
	}
	return nil
}

// Transfer takes a weight from a file to a program, or the other way.
type Transfer struct {
	// Name is the program's name for the weight, and Key the file's.
	Name string `json:"name"`
	Key  string `json:"key"`
	// Layout is what the receiver needs, if it has a need.
	Layout *tensor.Layout `json:"layout"`
	// Factor is what the weight must be multiplied by on the way.
	Factor float64 `json:"factor"`
}

// Transfers is all that moves at once, and what the user should be told of it.
type Transfers struct {
	Weights  []Transfer `json:"weights,omitempty"`
	Warnings []string   `json:"warnings,omitempty"`
	// Metadata goes into the file that is saved.
	Metadata map[string]string `json:"metadata,omitempty"`
}

// FitAdapter finds the program's name for each weight of an adapter, or says all that does not fit.
func FitAdapter(p *program.Program, data *datamap.Map, usage lora.Usage, adapter Adapter) (*Transfers, error) {
	f := fitter{program: p, data: data, adapter: adapter, keys: map[string]string{}, unused: map[string]bool{}}
	f.modulePaths = usage.OlderPaths()
	problems, err := f.match()
	if err != nil {
		return nil, err
	}
	comparison := &lora.Comparison{}
	if len(problems) == 0 {
		if comparison, err = f.compare(usage); err != nil {
			return nil, err
		}
		problems = comparison.Problems
	}
	if len(problems) > 0 {
		return nil, fault.InvalidExternalData.Errorf("adapter %s does not fit %s:\n%s",
			system.Quote(adapter.Name), nameOf(p), strings.Join(problems, "\n"))
	}

	transfers := &Transfers{Warnings: comparison.Warnings}
	for _, name := range f.found.names {
		transfer := Transfer{Name: name, Key: f.keys[name], Layout: &f.found.byName[name].Layout, Factor: 1}
		if ratio, differs := comparison.Ratios[name]; differs {
			transfer.Factor = ratio
		}
		transfers.Weights = append(transfers.Weights, transfer)
	}
	return transfers, nil
}

// frozenAdapter lists the constants that belong to a method's adapter. Those of a second model, such as a teacher, do not.
func frozenAdapter(method *program.Method) *tensors {
	trainedRoots := map[string]bool{}
	for _, name := range parameterNames(method) {
		if lora.IsAdapterWeight(name) {
			trainedRoots[lora.RootOf(name)] = true
		}
	}
	return namedConstants(method).where(func(name string, _ *program.Tensor) bool {
		return lora.IsAdapterWeight(name) && (!trains(method) || trainedRoots[""] || trainedRoots[lora.RootOf(name)])
	})
}

// replaceable lists the weights that any adapter may set. Where a method has LoRA weights, the rest are its base.
func replaceable(method *program.Method) *tensors {
	frozen := frozenAdapter(method)
	if !trains(method) && len(frozen.names) == 0 {
		return namedConstants(method)
	}
	parameters := setOf(parameterNames(method))
	return namedTensors(method).where(func(name string, _ *program.Tensor) bool { return parameters[name] || frozen.has(name) })
}

type fitter struct {
	program *program.Program
	data    *datamap.Map
	adapter Adapter
	// found holds the program's weights that the adapter sets, and keys the adapter's key for each.
	found tensors
	keys  map[string]string
	// unused keys change nothing: PEFT's files repeat weights of the base, for example when lm_head is adapted.
	unused      map[string]bool
	modulePaths lora.ModulePaths
}

func (f *fitter) entry(key string) datamap.Entry {
	entry, _ := f.adapter.Weights.Find(key) // every key comes from the map
	return entry
}

func (f *fitter) take(name, key string, declared *program.Tensor) {
	f.found.add(name, declared)
	f.keys[name] = key
}

// candidates lists the methods whose weights an adapter sets: the joint graphs, or else all.
func (f *fitter) candidates() []*program.Method {
	methods := UserMethods(f.program)
	anyTrains := slices.ContainsFunc(methods, trains)
	return slices.DeleteFunc(methods, func(method *program.Method) bool {
		return anyTrains && !trains(method) || len(replaceable(method).names) == 0
	})
}

func (f *fitter) match() (problems []string, err error) {
	methods := f.candidates()
	given := slices.DeleteFunc(f.adapter.Weights.Keys(), func(key string) bool { return key == AlphaKey })
	hasAdapter := func(method *program.Method) bool { return len(frozenAdapter(method).names) > 0 }
	if IsDelegated(f.program) && !slices.ContainsFunc(methods, hasAdapter) {
		return []string{heldByDelegates}, nil
	}
	if len(methods) == 0 {
		return []string{"the program names no weights; export it with external_constants"}, nil
	}
	if len(given) == 0 {
		return []string{"it is empty"}, nil
	}
	for _, key := range given {
		if f.entry(key).Layout == nil {
			return []string{system.Quote(key) + " is an opaque blob where a tensor is needed"}, nil
		}
	}
	if f.matchAllMethods(methods, given) {
		return f.layoutProblems(), nil
	}
	for _, method := range methods {
		if err := f.matchMethod(method, given); err != nil {
			return nil, err
		}
	}
	if strays := f.strays(methods[0], given); len(strays) > 0 {
		return []string{"the program has no replaceable weight for " + system.QuoteAll(strays)}, nil
	}
	for _, method := range methods {
		if absent := f.absent(method); len(absent) > 0 {
			problems = append(problems, "it lacks "+system.QuoteAll(absent))
		}
	}
	return append(problems, f.layoutProblems()...), nil
}

// matchAllMethods takes a file of ours for several methods, which holds each one's names.
func (f *fitter) matchAllMethods(methods []*program.Method, given []string) bool {
	var all tensors
	for _, method := range methods {
		targets := replaceable(method)
		for _, name := range targets.names {
			all.add(name, targets.byName[name])
		}
	}
	if len(given) != len(all.names) || slices.ContainsFunc(given, func(key string) bool { return !all.has(key) }) {
		return false
	}
	for _, name := range all.names {
		f.take(name, name, all.byName[name])
	}
	return true
}

func (f *fitter) matchMethod(method *program.Method, given []string) error {
	targets, known := replaceable(method), namedTensors(method)
	guides := slices.DeleteFunc(slices.Clone(given), func(key string) bool { return !lora.IsAdapterWeight(key) })
	if len(guides) == 0 {
		guides = given
	}
	// The names as they are come first, since a program may hold two adapters that PEFT would name alike.
	asItIs := func(name string) string { return name }
	for _, spell := range []func(string) string{asItIs, f.modulePaths.FileForm} {
		spelledTargets, spelledGuides := generic.Map(targets.names, spell), generic.Map(guides, spell)
		nameFor := map[string]string{}
		for position, spelled := range spelledTargets {
			nameFor[spelled] = targets.names[position]
		}
		if len(nameFor) < len(spelledTargets) {
			return nil
		}
		renaming, err := FindRenaming(spelledGuides, spelledTargets)
		if err != nil {
			return err
		}
		if renaming == nil || renaming.movesWeights(spelledGuides, known.names) {
			continue
		}
		for _, key := range given {
			if name, isTarget := nameFor[renaming.Apply(spell(key))]; isTarget {
				err = f.matchTarget(name, key, targets.byName[name])
			} else if !lora.IsAdapterWeight(key) && strings.HasPrefix(key, renaming.Old) {
				name = renaming.Apply(key)
				err = f.matchBaseWeight(method, name, key, known.byName[name])
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	return nil
}

// matchTarget allows a second key for a weight only if it holds the same.
func (f *fitter) matchTarget(name, key string, declared *program.Tensor) error {
	first, isTaken := f.keys[name]
	if !isTaken {
		f.take(name, key, declared)
		return nil
	}
	same, err := numbers.SameBytes(f.entry(first).Data, f.entry(key).Data)
	f.unused[key] = f.unused[key] || same
	return err
}

// matchBaseWeight takes a key that is not the adapter's own. declared is nil if the program has no such name.
func (f *fitter) matchBaseWeight(method *program.Method, name, key string, declared *program.Tensor) error {
	if declared == nil && (strings.Contains(key, ".original_module.") || strings.HasSuffix(key, ".num_batches_tracked")) {
		// Nothing is computed with these.
		f.unused[key] = true
		return nil
	}
	if declared != nil && !declared.Constant() {
		// A buffer that training changes.
		f.take(name, key, declared)
		return nil
	}
	entry := f.entry(key)
	isInBase, err := f.isInBase(method, entry, declared)
	if isInBase {
		f.unused[key] = true
	} else if declared != nil && len(entry.Layout.Sizes) < 2 && f.adapter.Config != nil {
		// PEFT replaces biases and norms too. A matrix may be tied to another, which the file does not show.
		f.take(name, key, declared)
	}
	return err
}

// isInBase compares a weight with the constant of its name. One that is tied or embedded has another name or none,
// so then any constant may be it.
func (f *fitter) isInBase(method *program.Method, entry datamap.Entry, declared *program.Tensor) (bool, error) {
	for _, value := range method.Values {
		constant := value.Tensor
		if constant == nil || !constant.Constant() || declared != nil && constant != declared {
			continue
		}
		converted := *entry.Layout
		converted.DType = constant.DType
		if !converted.Equal(constant.Layout) {
			continue
		}
		stored, err := constant.Locate(f.data)
		if err != nil {
			continue // a static view, which repeats its base's name with another shape
		}
		if same, err := isStoredAs(entry, stored, constant.DType); same || err != nil {
			return same, err
		}
	}
	return false, nil
}

// isStoredAs takes a packed weight for the one that it was made from.
func isStoredAs(entry datamap.Entry, stored loader.Range, dtype tensor.DType) (bool, error) {
	if matrix := packed.At(stored); matrix != nil {
		if isOrigin, err := matrix.WasMadeFrom(entry.Data); isOrigin || err != nil {
			return isOrigin, err
		}
	}
	return numbers.RoundsTo(entry.Data, entry.Layout.DType, stored, dtype)
}

func (f *fitter) strays(method *program.Method, given []string) []string {
	if len(f.keys) == 0 {
		return Unmatched(generic.Map(given, lora.FileForm), generic.Map(replaceable(method).names, lora.FileForm))
	}
	taken := setOf(generic.Map(f.found.names, func(name string) string { return f.keys[name] }))
	return slices.DeleteFunc(slices.Clone(given), func(key string) bool { return taken[key] || f.unused[key] })
}

func (f *fitter) absent(method *program.Method) []string {
	if !slices.ContainsFunc(replaceable(method).names, f.found.has) {
		return nil
	}
	required := slices.Clone(parameterNames(method))
	// Our own files hold only what was trained, while PEFT would run without the rest of the adapter.
	if f.adapter.Config != nil || !trains(method) {
		required = append(required, frozenAdapter(method).names...)
	}
	return slices.DeleteFunc(required, f.found.has)
}

// rankProblem says once what would otherwise be a line for each weight.
func (f *fitter) rankProblem() string {
	for _, name := range f.found.names {
		factor, isFactor := lora.FactorOf(name)
		want, have := f.found.byName[name].Sizes, f.entry(f.keys[name]).Layout.Sizes
		if !isFactor || factor.Role != lora.A || len(want) < 2 || len(have) < 2 {
			continue
		}
		if want[0] != have[0] && slices.Equal(want[1:], have[1:]) {
			return fmt.Sprintf("it has rank %d, and the program has rank %d, as at %s. The rank is fixed in the graph, "+
				"so export again with --rank %d", have[0], want[0], system.Quote(factor.Module), have[0])
		}
	}
	return ""
}

func (f *fitter) layoutProblems() (problems []string) {
	if problem := f.rankProblem(); problem != "" {
		return []string{problem}
	}
	for _, name := range f.found.names {
		want, have := f.found.byName[name].Layout, f.entry(f.keys[name]).Layout
		converts := have.DType == want.DType || isFloating(have.DType) && isFloating(want.DType)
		if !converts || !slices.Equal(have.Sizes, want.Sizes) {
			problems = append(problems, fmt.Sprintf("%s should be %v, but is %v", system.Quote(name), want, have))
		}
		if IsDelegated(f.program) && !f.found.byName[name].External {
			problems = append(problems, system.Quote(name)+" is inside a program with delegates, and so cannot be replaced")
		}
		if declared := f.found.byName[name]; declared.Constant() && PackedIn(f.data, declared) != nil {
			problems = append(problems, system.Quote(name)+" is packed, and so cannot be replaced; quantize with --keep for it")
		}
	}
	return problems
}

func isFloating(dtype tensor.DType) bool { return strings.Contains(dtype.String(), "float") }

// compare checks what the adapter says of itself, if anything, against the graph.
func (f *fitter) compare(usage lora.Usage) (*lora.Comparison, error) {
	if f.adapter.Config != nil {
		return lora.Compare(f.adapter.Config, f.loraWeights(), usage)
	}
	if !slices.Contains(f.adapter.Weights.Keys(), AlphaKey) {
		return &lora.Comparison{}, nil
	}
	entry := f.entry(AlphaKey)
	if entry.Layout == nil || entry.Layout.Count() != 1 || !isFloating(entry.Layout.DType) {
		return &lora.Comparison{Problems: []string{system.Quote(AlphaKey) + " must be one floating number"}}, nil
	}
	alpha, err := numbers.First(entry.Data, entry.Layout.DType)
	if err != nil {
		return nil, err
	}
	return lora.CompareAlpha(alpha, f.loraWeights(), usage)
}

func (f *fitter) loraWeights() []lora.Weight {
	return generic.Map(f.found.names, func(name string) lora.Weight {
		_, path := lora.SplitRoot(f.modulePaths.Current(f.keys[name]))
		return lora.Weight{Name: name, Path: path, Layout: f.found.byName[name].Layout}
	})
}
