package weights

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/format/jsonobject"
	"executorch_go/internal/model/lora"
	"executorch_go/internal/system"
	"executorch_go/internal/system/generic"
)

// PEFTRequest is what a user asks save_peft for.
type PEFTRequest struct {
	// Replaced lists the constants that an adapter has been loaded into.
	Replaced []Named `json:"replaced"`
	// Submodule is the attribute of the exported module that PEFT will wrap, for LoRA that PEFT did not add.
	Submodule string            `json:"submodule"`
	Options   jsonobject.Object `json:"options"`
	Base      Base              `json:"base"`
}

// PEFTFolder says what to write.
type PEFTFolder struct {
	Transfers
	Config      string `json:"config"`
	WeightsFile string `json:"weights_file"`
	ConfigFile  string `json:"config_file"`
}

// PlanPEFT works out a folder that PEFT loads as the same model, or says why there can be none.
func (r *Record) PlanPEFT(request PEFTRequest) (*PEFTFolder, error) {
	adapter := r.adapter(request.Replaced)
	root, err := rootFor(namesOf(adapter), request.Submodule)
	if err != nil {
		return nil, err
	}
	buffers, err := r.trainedBuffers(root)
	if err != nil {
		return nil, err
	}
	weights, err := weightsUnder(root, slices.Concat(adapter, r.frozenBiases(root, request.Options), buffers))
	if err != nil {
		return nil, err
	}
	text, err := lora.WriteConfig(weights, r.LoRA, request.Options)
	if err != nil {
		return nil, err
	}
	config, err := lora.ParseConfig(text, "the configuration")
	if err != nil {
		return nil, err
	}
	comparison, err := lora.Compare(config, weights, r.LoRA)
	if err != nil {
		return nil, err
	}
	if problems := slices.Concat(comparison.Problems, r.unsavedModules(config, root, weights)); len(problems) > 0 {
		return nil, fault.NotSupported.Errorf("PEFT would not load this as the same model:\n%s", strings.Join(problems, "\n"))
	}

	folder := &PEFTFolder{Config: string(text), WeightsFile: PEFTWeights, ConfigFile: PEFTConfig}
	folder.Metadata = request.Base.asMetadata()
	folder.Warnings = comparison.Warnings
	if len(request.Base.Packing) > 0 {
		folder.Warnings = append(folder.Warnings, "this model's base is quantized, and PEFT will put the adapter on the "+
			"original one, which is another model; as_peft() and `executorch-go convert` give the weights that it was trained on")
	}
	for _, weight := range weights {
		transfer := Transfer{Name: weight.Name, Key: lora.Root + weight.Path, Factor: 1}
		if ratio, differs := comparison.Ratios[weight.Name]; differs {
			transfer.Factor = 1 / ratio
		}
		folder.Weights = append(folder.Weights, transfer)
	}
	return folder, nil
}

// adapter lists the parameters, what was loaded, and the frozen rest of the adapter. A name may repeat.
func (r *Record) adapter(replaced []Named) []Named {
	var weights []Named
	for _, member := range r.Members {
		if member.Trainable {
			weights = append(weights, Named{Name: member.Name, Layout: &member.Layout})
		}
	}
	isFrozenAdapter := setOf(r.FrozenAdapter)
	return slices.Concat(weights, replaced, r.frozenWhere(func(name string) bool { return isFrozenAdapter[name] }))
}

func (r *Record) frozenWhere(passes func(name string) bool) []Named {
	return slices.DeleteFunc(slices.Clone(r.Frozen), func(constant Named) bool { return !passes(constant.Name) })
}

// rootFor is the prefix of the program's names that leads to the model which PEFT will wrap.
func rootFor(names []string, submodule string) (string, error) {
	found := map[string]bool{}
	for _, name := range names {
		if lora.IsFactor(name) {
			found[lora.RootOf(name)] = true
		}
	}
	switch roots := slices.Sorted(maps.Keys(found)); {
	case len(names) == 0:
		return "", fault.NotFound.Errorf("the program names no LoRA weights to save")
	case len(roots) == 0:
		return "", notPlain(names[0])
	case len(roots) > 1:
		return "", fault.NotSupported.Errorf("there are adapters under %s, and a PEFT folder holds one", system.QuoteAll(roots))
	case roots[0] == "" && submodule != "":
		return submodule + ".", nil
	default:
		return roots[0], nil
	}
}

func isFromPEFT(root string) bool { return lora.RootOf(root) != "" }

func notPlain(name string) error {
	return fault.NotSupported.Errorf("%s is not a plain LoRA weight, so a PEFT folder cannot hold it", system.Quote(name))
}

// frozenBiases lists the constants that the option "bias" makes part of the adapter.
func (r *Record) frozenBiases(root string, options jsonobject.Object) []Named {
	var choice string
	for _, option := range options {
		if option.Key == "bias" {
			_ = json.Unmarshal(option.Value, &choice) // anything but a known word chooses none
		}
	}
	ending, isChosen := map[string]string{"all": ".bias", "lora_only": ".base_layer.bias"}[choice]
	return r.frozenWhere(func(name string) bool {
		return isChosen && isFromPEFT(root) && strings.HasPrefix(name, root) && strings.HasSuffix(name, ending)
	})
}

// trainedBuffers lists what training changes besides the parameters, such as running statistics.
func (r *Record) trainedBuffers(root string) (buffers []Named, err error) {
	var lost []string
	for _, member := range r.Members {
		isUnderRoot := strings.HasPrefix(member.Name, root)
		switch {
		case !member.Trained:
		case isUnderRoot && isFromPEFT(root):
			buffers = append(buffers, Named{Name: member.Name, Layout: &member.Layout})
		case isUnderRoot || len(member.Aliases) == 0:
			lost = append(lost, member.Name)
		}
	}
	if len(lost) > 0 {
		return nil, fault.NotSupported.Errorf("training changes the buffers %s, and PEFT would load another model without "+
			"them. Export a model from get_peft_model with emit_mutable_buffer_names, or keep the state_dict", system.QuoteAll(lost))
	}
	return buffers, nil
}

// weightsUnder gives each weight its key in PEFT's file.
func weightsUnder(root string, named []Named) ([]lora.Weight, error) {
	var weights []lora.Weight
	nameAt := map[string]string{}
	for _, weight := range named {
		inBase, isUnderRoot := strings.CutPrefix(weight.Name, root)
		if !isUnderRoot {
			return nil, fault.NotSupported.Errorf("%s lies outside the model at %s, so PEFT cannot load it",
				system.Quote(weight.Name), system.Quote(root))
		}
		// PEFT loads any weight of its own modules, such as a bias, but a foreign model's are named otherwise.
		isOrdinary := isFromPEFT(root) && !lora.IsAdapterWeight(inBase)
		savedModule := lora.SavedModuleOf(inBase)
		if !lora.IsFactor(inBase) && savedModule == "" && !isOrdinary {
			return nil, notPlain(weight.Name)
		}
		path := lora.FileForm(inBase)
		switch first, isTaken := nameAt[path]; {
		case !isTaken:
			nameAt[path] = weight.Name
			weights = append(weights, lora.Weight{Name: weight.Name, Path: path, Layout: *weight.Layout, SavedModule: savedModule})
		case first != weight.Name:
			return nil, fault.NotSupported.Errorf("%s and %s are of two adapters, and a PEFT folder holds one",
				system.Quote(first), system.Quote(weight.Name))
		}
	}
	return weights, nil
}

// unsavedModules finds what PEFT would fail on: a module in modules_to_save whose weights are not in the file.
func (r *Record) unsavedModules(config *lora.Config, root string, weights []lora.Weight) []string {
	isSaved := setOf(generic.Map(weights, func(weight lora.Weight) string { return weight.Name }))
	lacking := namesOf(r.frozenWhere(func(name string) bool {
		inBase, isUnderRoot := strings.CutPrefix(name, root)
		module := inBase[:max(strings.LastIndex(inBase, "."), 0)]
		return isUnderRoot && !isSaved[name] && !strings.Contains(name, ".original_module.") && config.SavesWhole(module)
	}))
	if len(r.Frozen) == 0 {
		lacking = config.ModulesWithoutWeights(generic.Map(weights, func(weight lora.Weight) string { return weight.Path }))
	}
	if len(lacking) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("modules_to_save or task_type asks for %s, which the program keeps in its base", system.QuoteAll(lacking))}
}
