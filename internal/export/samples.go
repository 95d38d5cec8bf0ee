package export

import (
	"encoding/hex"

	"executorch_go/datamap"
	"executorch_go/internal/packed"
)

func sampleOf(entry datamap.Entry) (string, error) {
	sample, err := packed.SampleOf(entry.Data)
	return hex.EncodeToString(sample[:]), err
}

func samplesOf(base *datamap.Map, keys []string) (map[string]string, error) {
	samples := map[string]string{}
	for _, key := range keys {
		entry, err := base.Find(key)
		if err != nil {
			return nil, err
		}
		if samples[key], err = sampleOf(entry); err != nil {
			return nil, err
		}
	}
	return samples, nil
}
