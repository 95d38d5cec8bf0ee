package pyext

import (
	"executorch_go/internal/system/atomicfile"
	"executorch_go/pyext/internal/handles"
)

// NewDraft begins files for a folder, and returns where to write them.
func NewDraft(into int64, folder string) (string, error) {
	return answerRequest(folder, func(folder []byte) ([]byte, error) {
		draft, err := atomicfile.NewDraft(string(folder))
		if err != nil {
			return nil, err
		}
		handles.Hold(into, draft)
		return []byte(draft.Path()), nil
	})
}

type publishDraftRequest struct {
	Last   string   `json:"last"`
	Remove []string `json:"remove"`
}

// PublishDraft moves a draft's files to their folder.
func PublishDraft(draft int64, request string) (string, error) {
	return answerRequest(request, func(request publishDraftRequest) (nothing, error) {
		return nil, handles.Get[*atomicfile.Draft](draft).Publish(request.Last, request.Remove...)
	})
}

// RecoverFolder undoes what a killed PublishDraft did.
func RecoverFolder(folder string) (string, error) {
	return answerRequest(folder, func(folder []byte) (nothing, error) {
		return nil, atomicfile.Recover(string(folder))
	})
}
