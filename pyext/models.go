package pyext

import (
	"maps"
	"slices"

	"executorch_go/datamap"
	"executorch_go/internal/model/weights"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/system/generic"
	"executorch_go/program"
	"executorch_go/tensor"
)

type memberMessage struct {
	Name      string        `json:"name"`
	Layout    tensor.Layout `json:"layout"`
	Trainable bool          `json:"trainable"`
	Aliases   []string      `json:"aliases,omitempty"`
	Keys      []weights.Key `json:"keys"`
	Start     *rangeMessage `json:"start,omitempty"`
}

func describeMember(member *weights.Member) memberMessage {
	return memberMessage{
		Name:      member.Name,
		Layout:    member.Layout,
		Trainable: member.Trainable,
		Aliases:   member.Aliases,
		Keys:      member.Keys,
		Start:     describeRange(member.Start),
	}
}

type modelMessage struct {
	Members []memberMessage `json:"members"`
	Blind   []string        `json:"blind,omitempty"`
	// TrainingModes has one for each method, by its name.
	TrainingModes map[string]weights.TrainingMode `json:"training_modes"`
	Base          weights.Base                    `json:"base"`
	Varying       []string                        `json:"varying,omitempty"`
	Plans         []*planMessage                  `json:"plans,omitempty"`
	Record        recordText                      `json:"record"`
}

// LoadModel decides all that `load` needs, and makes each plan that a call may ask for, once.
func (api) LoadModel(p *program.Program, data *datamap.Map, options runnerOptions) (*modelMessage, error) {
	model, err := weights.Describe(p, data, options.Writes)
	if err != nil {
		return nil, err
	}
	message := &modelMessage{
		Members: generic.Map(model.Members, describeMember),
		Blind:   model.Blind,
		Varying: slices.Sorted(maps.Keys(model.Varying())),
	}
	message.TrainingModes = map[string]weights.TrainingMode{}
	for _, method := range weights.UserMethods(p) {
		message.TrainingModes[method.Name] = weights.TrainingModeOf(method)
	}
	for _, request := range requestsFor(p, options, message.Varying) {
		plan, err := request.plan(p, data)
		if err != nil {
			return nil, err
		}
		described, err := describePlan(request, p, plan, data)
		if err != nil {
			return nil, err
		}
		message.Plans = append(message.Plans, described)
	}
	message.Record.Record, err = model.Record(func(method *program.Method) (*ir.Graph, error) {
		// A fused graph no longer shows how LoRA is scaled.
		unfused := runnerOptions{Writes: options.Writes, Unfused: true}
		request := planRequest{Method: slices.Index(p.Methods, method), Varying: message.Varying, Runner: unfused}
		request.Variant.UserOutputsOnly = true
		plan, err := request.plan(p, nil)
		if err != nil {
			return nil, err
		}
		return plan.Graph, nil
	})
	if err != nil {
		return nil, err
	}
	if message.Base, err = model.Base(); err != nil {
		return nil, err
	}
	return message, nil
}

// requestsFor lists the plans that a model needs.
func requestsFor(p *program.Program, options runnerOptions, varying []string) (requests []planRequest) {
	if weights.IsDelegated(p) {
		return nil
	}
	for number, method := range p.Methods {
		if method.DescribesTraining() {
			continue
		}
		request := planRequest{Method: number, Varying: varying, Runner: options}
		requests = append(requests, request)
		if method.Training != nil {
			request.Variant.UserOutputsOnly = true
			requests = append(requests, request)
		}
	}
	return requests
}

// Rename gives each name its target, which differs by the attribute of a wrapper. It leaves out those that have none.
func (api) Rename(names, targets []string) (map[string]string, error) {
	renaming, err := weights.FindRenaming(names, targets)
	if renaming == nil && err == nil {
		unmatched := weights.Unmatched(names, targets)
		names = slices.DeleteFunc(names, func(name string) bool { return slices.Contains(unmatched, name) })
		renaming, err = weights.FindRenaming(names, targets)
	}
	renamed := map[string]string{}
	if renaming != nil {
		for _, name := range names {
			renamed[name] = renaming.Apply(name)
		}
	}
	return renamed, err
}
