package lora

import "strings"

// ModulePaths gives a module's path in a program for a path that it had in an older transformers. Checkpoints and
// adapters keep such paths, and transformers and PEFT rename them as they load.
type ModulePaths map[string]string

// Models that also take images kept their text model in another place until transformers 4.52.
var toOlderTextModel = strings.NewReplacer("model.language_model.", "language_model.model.")

// OlderPaths also takes the key of each adapted weight for a path, since an export keeps its checkpoint's keys.
func (u Usage) OlderPaths() ModulePaths {
	older := ModulePaths{}
	var current []string
	for name, update := range u.Updates {
		root, path := SplitRoot(name)
		factor, isFactor := FactorOf(path)
		if root == "" || !isFactor {
			continue
		}
		current = append(current, factor.Module)
		older[toOlderTextModel.Replace(factor.Module)] = factor.Module
		if stored, isOfModule := strings.CutSuffix(update.Base, ".weight"); isOfModule && RootOf(stored) == "" {
			older[stored] = factor.Module
		}
	}
	for _, module := range current {
		delete(older, module)
	}
	return older
}

// Current is the name of a LoRA weight with the program's path for its module.
func (p ModulePaths) Current(name string) string {
	root, path := SplitRoot(name)
	factor, _ := FactorOf(path)
	if current, isOlder := p[factor.Module]; isOlder && root != "" {
		return root + current + strings.TrimPrefix(path, factor.Module)
	}
	return name
}

// FileForm is the package's function for a name that may have an older path.
func (p ModulePaths) FileForm(name string) string { return FileForm(p.Current(name)) }
