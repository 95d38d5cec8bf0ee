package export

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/format/checkpoint"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/system"
	"executorch_go/loader"
)

// Fingerprints tell the weights that a program takes from its base from any others.
type Fingerprints struct {
	// Samples has a digest of a part of each weight, and Checksums one of all of it. Early records have only samples.
	Samples   map[string]string `json:"samples"`
	Checksums map[string]string `json:"checksums,omitempty"`
	// Stamps stand for the files as they were when the checksums were taken. One that is untouched is not read again.
	Stamps []string `json:"stamps,omitempty"`
}

func newFingerprints() Fingerprints {
	return Fingerprints{Samples: map[string]string{}, Checksums: map[string]string{}}
}

// fingerprintsOf reads some keys of a checkpoint in full.
func fingerprintsOf(path string, keys []string) (Fingerprints, error) {
	wanted, found := newFingerprints(), newFingerprints()
	for _, key := range keys {
		wanted.Samples[key], wanted.Checksums[key] = "", ""
	}
	files, err := checkpoint.Files(path)
	if err != nil {
		return found, err
	}
	for _, file := range files {
		if err := found.addFile(file, wanted); err != nil {
			return found, err
		}
	}
	if len(found.Samples) < len(wanted.Samples) {
		return found, fault.InvalidState.Errorf("%s changed during the export", system.Quote(path))
	}
	return found, nil
}

// addFile takes from a file the same kinds of fingerprints as known has, for the same keys.
func (f *Fingerprints) addFile(path string, known Fingerprints) error {
	// If the file is replaced after this, the stamp is of no file that exists.
	stamp, err := stampOf(path)
	if err != nil {
		return err
	}
	file, err := loader.OpenFile(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	weights, err := datamap.OpenAny(file)
	if err != nil {
		return err
	}
	isUntouched := slices.Contains(known.Stamps, stamp)
	for _, entry := range weights.Entries() {
		if _, isWanted := known.Samples[entry.Key]; !isWanted {
			continue
		}
		sample, err := packed.SampleOf(entry.Data)
		if err != nil {
			return err
		}
		checksum, hasChecksum := known.Checksums[entry.Key]
		if hasChecksum && !isUntouched {
			sum, err := packed.ChecksumOf(entry.Data)
			if err != nil {
				return err
			}
			checksum = fmt.Sprintf("%08x", sum)
		}
		f.Samples[entry.Key] = hex.EncodeToString(sample[:])
		if hasChecksum {
			f.Checksums[entry.Key] = checksum
		}
	}
	f.Stamps = append(f.Stamps, stamp)
	return nil
}

// changedFrom lists its keys that have other values in known.
func (f *Fingerprints) changedFrom(known Fingerprints) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(f.Samples)), func(key string) bool {
		return f.Samples[key] == known.Samples[key] && f.Checksums[key] == known.Checksums[key]
	})
}

// checksum is one for all weights, whatever their keys are. It is empty if they have none.
func (f *Fingerprints) checksum() string {
	if len(f.Checksums) == 0 {
		return ""
	}
	return shortDigest(slices.Compact(slices.Sorted(maps.Values(f.Checksums))))
}

func stampOf(path string) (string, error) {
	status, err := fileStatus(path)
	if err != nil {
		return "", fault.AccessFailed.Errorf("cannot examine %s: %w", system.Quote(path), err)
	}
	return shortDigest(status), nil
}

func shortDigest(list any) string {
	digest := sha256.Sum256(fmt.Append(nil, list))
	return hex.EncodeToString(digest[:8])
}
