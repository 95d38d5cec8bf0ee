package pyext

import (
	"executorch_go/internal/system/atomicfile"
)

// NewDraft begins files for a folder, and returns where to write them.
func (api) NewDraft(into handle, folder []byte) ([]byte, error) {
	draft, err := atomicfile.NewDraft(string(folder))
	if err != nil {
		return nil, err
	}
	into.hold(draft)
	return []byte(draft.Path()), nil
}

// PublishDraft moves a draft's files to their folder.
func (api) PublishDraft(draft *atomicfile.Draft, last string, remove []string) error {
	return draft.Publish(last, remove...)
}

// RecoverFolder undoes what a killed PublishDraft did.
func (api) RecoverFolder(folder []byte) error {
	return atomicfile.Recover(string(folder))
}
