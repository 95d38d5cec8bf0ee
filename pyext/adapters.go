package pyext

import (
	"executorch_go/datamap"
	"executorch_go/internal/lora"
	"executorch_go/plan"
	"executorch_go/program"
	"executorch_go/pyext/internal/handles"
)

// wireUpdate is a lora.Update with names for slots. A weight that the file does not name has an empty one.
type wireUpdate struct {
	Factors [2]string `json:"factors"`
	Scale   wireSlot  `json:"scale"`
	Merged  bool      `json:"merged"`
	Stacked int64     `json:"stacked"`
	Base    *string   `json:"base"`
}

// FindUpdates lists the low-rank updates in the forward pass of a method, given by number.
func FindUpdates(handle int64, method int, data int64) (string, error) {
	return answer(func() (any, error) {
		p, err := plan.Lower(handles.Get[*program.Program](handle).Methods[method], plan.Options{UserOutputsOnly: true})
		if err != nil {
			return nil, err
		}
		updates := []wireUpdate{}
		for _, update := range lora.Find(p) {
			scale, err := describeSlot(p.Slots[update.Scale], handles.Get[*datamap.Map](data))
			if err != nil {
				return nil, err
			}
			wire := wireUpdate{
				Factors: [2]string{p.Slots[update.Factors[0]].Weight, p.Slots[update.Factors[1]].Weight},
				Scale:   scale,
				Merged:  update.Merged,
				Stacked: update.Stacked,
			}
			if update.Base != plan.NoSlot {
				wire.Base = &p.Slots[update.Base].Weight
			}
			updates = append(updates, wire)
		}
		return updates, nil
	})
}
