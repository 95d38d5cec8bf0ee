package weights

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"executorch_go/datamap"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/model/lora"
	"executorch_go/internal/system"
	"executorch_go/program"
)

const (
	// BaseMetadata is the name under which a saved adapter has its Base, as JSON.
	BaseMetadata = "executorch_go.base"
	// BaseMethod is the constant method in which a shipped program has the same. A delegate hides its weights.
	BaseMethod = "get_lora_base"
)

// Base tells which frozen weights an adapter was trained on. docs/reference/formats.md has the format.
type Base struct {
	// Name and Checksum are known of an export's checkpoint. Packing does not change the checksum.
	Name     string `json:"name,omitempty"`
	Checksum string `json:"checksum,omitempty"`
	// Packing lists the encodings of the weights that are packed.
	Packing []string `json:"packing,omitempty"`
	// Digests has one for each group of matrices with the same layout, of the values that the model computes with.
	// Programs of one model differ in their names, and may in their dtypes or by a head. Such groups are not compared.
	Digests map[string]string `json:"digests,omitempty"`
}

// Base describes the main method's frozen weights. It is empty if they have no names.
func (m *Model) Base() (base Base, err error) {
	if IsDelegated(m.program) {
		return statedBase(m.program), nil
	}
	if main := MainMethod(m.program); main != nil {
		return baseOf(namedConstants(main).byName, m.data)
	}
	return base, nil
}

// BaseOfKeys describes some of the weights in a data map.
func BaseOfKeys(data *datamap.Map, keys []string) (Base, error) {
	weights := map[string]*program.Tensor{}
	for _, key := range keys {
		if entry, err := data.Find(key); err == nil && entry.Layout != nil {
			weights[key] = &program.Tensor{Layout: *entry.Layout, Name: key, External: true}
		}
	}
	return baseOf(weights, data)
}

func baseOf(weights map[string]*program.Tensor, data *datamap.Map) (Base, error) {
	base := Base{Digests: map[string]string{}}
	samples := map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(weights)) {
		declared := weights[name]
		if len(declared.Sizes) < 2 || !strings.HasSuffix(name, "weight") || lora.IsAdapterWeight(name) {
			continue
		}
		stored, err := declared.Locate(data)
		if err != nil {
			return base, err
		}
		sample, err := packed.SampleValues(stored)
		if err != nil {
			return base, err
		}
		layout := declared.String()
		samples[layout] = append(samples[layout], string(sample[:]))
		if matrix := packed.At(stored); matrix != nil {
			base.Packing = append(base.Packing, matrix.String())
		}
	}
	for layout, group := range samples {
		digest := sha256.Sum256([]byte(strings.Join(slices.Sorted(slices.Values(group)), "")))
		base.Digests[fmt.Sprintf("%d of %s", len(group), layout)] = hex.EncodeToString(digest[:8])
	}
	base.Packing = slices.Compact(slices.Sorted(slices.Values(base.Packing)))
	return base, nil
}

func (b Base) asMetadata() map[string]string {
	if len(b.Digests) == 0 {
		return nil
	}
	text, _ := json.Marshal(b) // strings cannot fail
	return map[string]string{BaseMetadata: string(text)}
}

// Mismatch says how a base differs from the one that some weights were trained on. It is "" if nothing shows that.
func (b Base) Mismatch(trainedOn Base) string {
	if len(b.Digests) == 0 || len(trainedOn.Digests) == 0 {
		return ""
	}
	areComparable, valuesDiffer := false, false
	for group, digest := range trainedOn.Digests {
		if ours, isInBoth := b.Digests[group]; isInBoth {
			areComparable = true
			valuesDiffer = valuesDiffer || ours != digest
		}
	}
	checksumsDiffer := b.Checksum != "" && trainedOn.Checksum != "" && b.Checksum != trainedOn.Checksum
	packedAlike := slices.Equal(b.Packing, trainedOn.Packing)
	switch {
	case !packedAlike && (valuesDiffer || !areComparable):
		return fmt.Sprintf("it was trained on a base that is %s, and this one is %s", trainedOn.form(), b.form())
	case !packedAlike:
		// One is the other expanded, as by `convert`.
		return ""
	case valuesDiffer && len(b.Packing) > 0 && !checksumsDiffer:
		return "it was trained on another base, or on one that was quantized with other options"
	case (valuesDiffer || checksumsDiffer) && trainedOn.Name != "":
		return fmt.Sprintf("it was trained on the base %s, and this one has other weights", system.Quote(trainedOn.Name))
	case !areComparable && b.Name != "" && trainedOn.Name != "":
		// Exports take their weights as they are stored, so those of one checkpoint have the same groups.
		return fmt.Sprintf("it was trained on the base %s, and this one has other dtypes or shapes", system.Quote(trainedOn.Name))
	case valuesDiffer || checksumsDiffer:
		return "it was trained on a base with other weights"
	default:
		return ""
	}
}

func (b Base) form() string {
	if len(b.Packing) == 0 {
		return "not quantized"
	}
	return "quantized to " + system.QuoteAll(b.Packing)
}
