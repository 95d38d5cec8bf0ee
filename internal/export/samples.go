package export

import (
	"crypto/sha256"
	"encoding/hex"

	"executorch_go/datamap"
)

// A base is too large to read at each load. Training changes every part of a weight, so a little of each tells it.
const (
	sampleBytes = 1024
	digestBytes = 8
)

func sampleOf(entry datamap.Entry) (string, error) {
	part := make([]byte, min(sampleBytes, entry.Data.Size))
	middle := (entry.Data.Size - int64(len(part))) / 2
	if err := entry.Data.Source.LoadInto(entry.Data.Offset+middle, part); err != nil {
		return "", err
	}
	digest := sha256.Sum256(part)
	return hex.EncodeToString(digest[:digestBytes]), nil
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
