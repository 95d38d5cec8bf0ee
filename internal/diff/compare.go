package diff

import (
	"slices"

	"executorch_go/internal/diff/outline"
)

// Report lists only what differs.
type Report struct {
	Settings []FactChange    `json:"settings"`
	Inputs   []*TensorChange `json:"inputs"`
	Methods  []MethodChange  `json:"methods"`
	Keys     []*TensorChange `json:"keys"`
}

// Comparison remembers which steps belong together, for when both sides are run.
type Comparison struct {
	Report   Report
	old, new *Subject
	methods  map[string]*methodComparison
}

// Compare reads all weights that both sides have. Only the old side may be a record.
func Compare(work Work, before, after *Subject) (*Comparison, error) {
	c := &Comparison{old: before, new: after, methods: map[string]*methodComparison{}}
	c.Report.Settings = compareFacts(before.Settings, after.Settings)
	c.compareMethods()
	var err error
	if c.Report.Inputs, err = compareTensors(work, pairByName(before.Inputs, after.Inputs)); err != nil {
		return nil, err
	}
	c.Report.Keys, err = compareTensors(work, c.weightPairs())
	return c, err
}

func (c *Comparison) compareMethods() {
	changes := []MethodChange{}
	earlier := map[string]*outline.Method{}
	for _, method := range c.old.Methods {
		earlier[method.Name] = method
	}
	lackName := func(old, now int) bool { return c.old.Weights[old].Name == "" || c.new.Weights[now].Name == "" }
	for _, method := range c.new.Methods {
		if earlier[method.Name] == nil {
			changes = append(changes, newMethodChange(method.Name, Added))
			continue
		}
		compared := compareMethods(earlier[method.Name], method, lackName)
		c.methods[method.Name] = compared
		if !compared.change.isEmpty() {
			changes = append(changes, compared.change)
		}
	}
	for _, method := range c.old.Methods {
		if c.methods[method.Name] == nil {
			changes = append(changes, newMethodChange(method.Name, Dropped))
		}
	}
	c.Report.Methods = changes
}

// weightPairs goes by names, and by places in the graph where a side has no name.
func (c *Comparison) weightPairs() []tensorPair {
	var byPlace []tensorPair
	seen := map[[2]int]bool{}
	isPlaced := map[*Tensor]bool{}
	for _, method := range c.new.Methods {
		if c.methods[method.Name] == nil {
			continue
		}
		for _, found := range c.methods[method.Name].weightPairs {
			if key := [2]int{found.old, found.new}; !seen[key] {
				seen[key] = true
				pair := tensorPair{old: c.old.Weights[found.old], new: c.new.Weights[found.new], place: &found.place}
				isPlaced[pair.old], isPlaced[pair.new] = true, true
				byPlace = append(byPlace, pair)
			}
		}
	}
	byName := slices.DeleteFunc(pairByName(c.old.Weights, c.new.Weights), func(pair tensorPair) bool {
		return pair.old == nil && isPlaced[pair.new] || pair.new == nil && isPlaced[pair.old]
	})
	return append(byName, byPlace...)
}
