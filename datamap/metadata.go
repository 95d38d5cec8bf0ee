package datamap

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"

	"executorch_go/loader"
)

// A .ptd has no field for metadata, so it is a JSON object in a blob, which other readers take for an unused key.
const (
	ptdMetadataKey = "executorch_go.metadata"
	maxPTDMetadata = 10_000_000
)

// Metadata returns the text that a file has under a name, or "". Of merged files, the last one counts.
func (m *Map) Metadata(name string) string { return m.metadata[name] }

// SetMetadata gives SavePTD and SaveSafetensors text to write under a name.
func (s *Store) SetMetadata(name, text string) { s.metadata[name] = text }

func (m *Map) readMetadata(blob loader.Range) error {
	if blob.Size > maxPTDMetadata {
		return fmt.Errorf("its metadata of %d bytes is past the limit of %d", blob.Size, maxPTDMetadata)
	}
	text := make([]byte, blob.Size)
	if _, err := blob.ReadAt(text, 0); err != nil {
		return err
	}
	if err := json.Unmarshal(text, &m.metadata); err != nil {
		return fmt.Errorf("its metadata is damaged: %w", err)
	}
	return nil
}

func (s *Store) itemsAndMetadata() []Item {
	if len(s.metadata) == 0 {
		return s.items
	}
	text, _ := json.Marshal(s.metadata) // strings cannot fail
	blob := Item{Key: ptdMetadataKey, Data: bytes.NewReader(text), Size: int64(len(text)), Alignment: 1}
	return append(slices.Clone(s.items), blob)
}
