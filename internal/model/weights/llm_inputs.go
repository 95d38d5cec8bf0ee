package weights

import (
	"slices"
	"strings"

	"executorch_go/internal/planner/ops"
	"executorch_go/program"
)

// Cache is a KV cache that ExecuTorch's LLM operators write. Their kernels take a negative position for an address.
type Cache struct {
	Length int64 `json:"length"`
	// Input is the position of the input whose first element says where a call writes.
	Input int `json:"input"`
}

// cacheWriters has the positions of those operators' cache and starting position.
var cacheWriters = map[string]struct{ cache, start int }{
	"llama::update_cache.out":       {cache: 1, start: 2},
	"llama::sdpa_with_kv_cache.out": {cache: 3, start: 5},
}

// CachesOf lists, once each, the caches of a method that are written where an input says.
func CachesOf(method *program.Method) (caches []Cache) {
	if !slices.ContainsFunc(method.Operators, writesCache) {
		return nil
	}
	// firstOf takes a value to the input whose first element it has.
	firstOf := inputPositions(method)
	seen := map[Cache]bool{}
	// The file gives a computed number as 0.
	isComputed := map[int]bool{}
	for _, step := range Steps(method) {
		if input, isKnown := firstOf[step.Args[0]]; isKnown && keepsFirstElement(step, isComputed) {
			firstOf[step.ResultIndex()] = input
		}
		isComputed[step.ResultIndex()] = true
		places, writes := cacheWriters[step.Operator]
		declared := step.Arg(places.cache).Tensor
		if !writes || len(step.Args) <= places.start || declared == nil || len(declared.Sizes) < 2 {
			continue
		}
		input, isKnown := firstOf[step.Args[places.start]]
		if cache := (Cache{Length: declared.Sizes[1], Input: input}); isKnown && !seen[cache] {
			seen[cache] = true
			caches = append(caches, cache)
		}
	}
	return caches
}

func writesCache(operator string) bool {
	_, writes := cacheWriters[operator]
	return writes
}

// inputPositions is keyed by the index of each input's value.
func inputPositions(method *program.Method) map[int]int {
	positions := map[int]int{}
	for position, index := range method.Inputs {
		positions[index] = position
	}
	return positions
}

func keepsFirstElement(step Step, isComputed map[int]bool) bool {
	if step.Operator == ops.Select {
		const indexAt = 2
		return step.Arg(indexAt).Literal == int64(0) && !isComputed[step.Args[indexAt]]
	}
	form := ops.Lookup(step.Operator).Form
	return step.Operator == "aten::_local_scalar_dense" || slices.Contains([]ops.Form{ops.Reshape, ops.Regroup}, form)
}

// Lookup is a quantized table whose rows an input chooses. ExecuTorch's kernels for those check no index.
type Lookup struct {
	Rows  int64 `json:"rows"`
	Input int   `json:"input"`
}

// LookupsOf lists a method's.
func LookupsOf(method *program.Method) (lookups []Lookup) {
	const indicesAt = 5
	looksUp := func(operator string) bool { return strings.HasPrefix(operator, "quantized_decomposed::embedding_") }
	if !slices.ContainsFunc(method.Operators, looksUp) {
		return nil
	}
	inputAt := inputPositions(method)
	for _, instruction := range method.Instructions {
		args := instruction.Args
		if !looksUp(instruction.Operator) || len(args) <= indicesAt {
			continue
		}
		table := method.Values[args[0]].Tensor
		if input, isInput := inputAt[args[indicesAt]]; isInput && table != nil && len(table.Sizes) > 0 {
			lookups = append(lookups, Lookup{Rows: table.Sizes[0], Input: input})
		}
	}
	return lookups
}
