// Package lora knows low-rank adapters: how their weights are named, how a graph applies them,
// and what PEFT's configuration makes of them.
package lora

import (
	"regexp"
	"slices"
	"strings"
)

// Root is the two attributes that PEFT wraps a model in. Its files keep them.
const Root = "base_model.model."

// Role is what a weight is to its layer.
type Role string

// The roles.
const (
	A Role = "A"
	B Role = "B"
	// Bias belongs to B.
	Bias Role = "bias"
)

// In memory, PEFT adds the adapter's name, usually "default". torchtune writes lora_a and lora_b.
var (
	layerFactor     = regexp.MustCompile(`(?s)^(.+)\.lora_([AaBb])(?:\.[^.]+)?\.(weight|bias)$`)
	embeddingFactor = regexp.MustCompile(`(?s)^(.+)\.lora_embedding_([AB])(?:\.[^.]+)?$`)
	savedCopy       = regexp.MustCompile(`(?s)^(.+?)\.modules_to_save(?:\.[^.]+)?\.(.+)$`)

	adapterParts = []string{
		"lora_a", "lora_b", "lora_embedding_a", "lora_embedding_b",
		"lora_magnitude_vector", "lora_diag", "lora_monteclora_sampler", "trainable_tokens_delta", "modules_to_save",
	}
)

// Factor is a weight of plain LoRA.
type Factor struct {
	Module string
	Role   Role
	// Key is its name as PEFT would write it.
	Key string
}

// FactorOf reads a name.
func FactorOf(name string) (factor Factor, isFactor bool) {
	if !strings.Contains(name, ".lora_") {
		return factor, false
	}
	if parts := embeddingFactor.FindStringSubmatch(name); parts != nil {
		module, side := parts[1], parts[2]
		return Factor{Module: module, Role: Role(side), Key: module + ".lora_embedding_" + side}, true
	}
	parts := layerFactor.FindStringSubmatch(name)
	if parts == nil {
		return factor, false
	}
	module, side, attribute := parts[1], strings.ToUpper(parts[2]), parts[3]
	factor = Factor{Module: module, Role: Role(side), Key: module + ".lora_" + side + "." + attribute}
	if attribute == "bias" {
		factor.Role = Bias
		return factor, side == "B"
	}
	return factor, true
}

// IsFactor reports whether a name is that of a weight of plain LoRA.
func IsFactor(name string) bool {
	_, isFactor := FactorOf(name)
	return isFactor
}

// SavedModuleOf returns the module that a weight is PEFT's trainable copy of, or "".
func SavedModuleOf(name string) string {
	if parts := savedCopy.FindStringSubmatch(name); parts != nil {
		return parts[1]
	}
	return ""
}

// IsAdapterWeight is true of the weights of LoRA and its variants, and of the copies that modules_to_save makes.
func IsAdapterWeight(name string) bool {
	for part := range strings.SplitSeq(strings.ToLower(name), ".") {
		if slices.Contains(adapterParts, part) {
			return true
		}
	}
	return false
}

// FileForm is a name as PEFT would write it, with the prefix that it had.
func FileForm(name string) string {
	if factor, isFactor := FactorOf(name); isFactor {
		return factor.Key
	}
	if parts := savedCopy.FindStringSubmatch(name); parts != nil {
		return parts[1] + "." + parts[2]
	}
	return name
}

// SplitRoot cuts a name where the model that PEFT wrapped begins. The root is "" if the name is not from PEFT.
func SplitRoot(name string) (root, path string) {
	start := strings.Index("."+name, "."+Root)
	if start < 0 {
		return "", name
	}
	return name[:start+len(Root)], name[start+len(Root):]
}

// RootOf is the first result of SplitRoot.
func RootOf(name string) string {
	root, _ := SplitRoot(name)
	return root
}

// isOrEndsWith is how PEFT matches a module's path against a list of names.
func isOrEndsWith(path string, names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return strings.HasSuffix("."+path, "."+name) })
}

// isWithin reports whether a module, or one around it, matches a list of names.
func isWithin(module string, names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return strings.Contains("."+module+".", "."+name+".") })
}
