package packed

import (
	"crypto/sha256"
	"hash/crc32"
	"io"

	"executorch_go/loader"
)

// Sample is a digest of the middle of a weight. A little of each weight tells another model at a glance.
type Sample [8]byte

const sampledBytes = 1024

// SampleOf gives, for a packed weight, the sample of the one that it was made from.
func SampleOf(data loader.Range) (Sample, error) {
	if m := At(data); m != nil {
		return m.Origin, nil
	}
	return SampleValues(data)
}

// SampleValues gives, for a packed weight, the sample of its expanded elements.
func SampleValues(data loader.Range) (Sample, error) {
	part := make([]byte, min(sampledBytes, data.Size))
	if _, err := data.ReadAt(part, (data.Size-int64(len(part)))/2); err != nil {
		return Sample{}, err
	}
	digest := sha256.Sum256(part)
	return Sample(digest[:]), nil
}

// ChecksumOf reads a whole weight. For a packed one, it gives the checksum of the one that it was made from.
func ChecksumOf(data loader.Range) (uint32, error) {
	if m := At(data); m != nil {
		return m.Checksum, nil
	}
	const step = 1 << 20
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	_, err := io.CopyBuffer(sum, io.NewSectionReader(data, 0, data.Size), make([]byte, max(1, min(step, data.Size))))
	return sum.Sum32(), err
}

// WasMadeFrom reads all of a weight, since one may differ in a few rows, as an embedding with new tokens does.
func (m *Matrix) WasMadeFrom(data loader.Range) (bool, error) {
	if sample, err := SampleOf(data); sample != m.Origin || err != nil {
		return false, err
	}
	checksum, err := ChecksumOf(data)
	return err == nil && checksum == m.Checksum, err
}
