package quantize

import (
	"math"
	"path"
	"slices"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/format/numbers"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/model/weights"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/lower"
	"executorch_go/internal/planner/passes"
	"executorch_go/internal/system"
	"executorch_go/program"
	"executorch_go/tensor"
)

func isMatrixOrStack(layout tensor.Layout) bool {
	hasRank := len(layout.Sizes) == 2 || len(layout.Sizes) == 3 && layout.Sizes[0]*layout.Sizes[1] <= math.MaxInt32
	return hasRank && layout.Count() > 0 && layout.IsContiguous() && numbers.FitsFloat32(layout.DType)
}

// AsIfPacked is a passes.Runner's Packed, for plans that are only looked at.
func (o Options) AsIfPacked(constant *ir.Value) *packed.Matrix {
	if !constant.Tensor.External || !isMatrixOrStack(constant.Tensor.Layout) {
		return nil
	}
	return &packed.Matrix{Encoding: o.encodingOf(constant.Tensor.Layout)}
}

// packableKeys plans each method as if every matrix were packed, and gives those that no plan would have to expand.
func packableKeys(p *program.Program, options Options) (map[string]bool, error) {
	isPackable, isNeededWhole := map[string]bool{}, weights.MayChange(p)
	for _, method := range weights.UserMethods(p) {
		graph, err := lower.Method(method, lower.Options{})
		if err != nil {
			return nil, weights.InFile(p, err)
		}
		passes.Run(graph, passes.Runner{Packed: options.AsIfPacked})
		for node := range graph.Walk() {
			for _, arg := range node.Args() {
				switch {
				case arg.Kept == nil:
				case arg.Tensor.External:
					isNeededWhole[arg.Kept.Name] = true
				default:
					isPackable[arg.Kept.Name] = true
				}
			}
		}
	}
	for key := range isNeededWhole {
		delete(isPackable, key)
	}
	return isPackable, nil
}

// names reports whether a pattern is a key, some of its dotted parts, or a wildcard that fits it.
func names(pattern, key string) bool {
	// Match would stop a wildcard at a slash.
	withoutSlashes := strings.NewReplacer("/", "\x00")
	fits, _ := path.Match(withoutSlashes.Replace(pattern), withoutSlashes.Replace(key))
	return fits || strings.Contains("."+key+".", "."+pattern+".")
}

func requireMatches(patterns, keys []string) error {
	for _, pattern := range patterns {
		if !slices.ContainsFunc(keys, func(key string) bool { return names(pattern, key) }) {
			return fault.InvalidArgument.Errorf("no key fits %s, which was to be kept; `executorch-go inspect` lists "+
				"the keys, and tied weights have just one", system.Quote(pattern))
		}
	}
	return nil
}
