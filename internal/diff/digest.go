package diff

import (
	"bytes"
	"hash/crc32"

	"executorch_go/internal/format/numbers"
)

// Digest stands for a tensor's contents in a golden file. Both parts go by row-major order.
type Digest struct {
	// Checksum is the CRC-32C of all bytes. It says whether the tensor has changed.
	Checksum uint32 `json:"checksum"`
	// Sample has the bytes of a few elements. It says roughly how.
	Sample []byte `json:"sample"`
}

const sampledElements = 16

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func (d *Digest) equals(other *Digest) bool {
	return d.Checksum == other.Checksum && bytes.Equal(d.Sample, other.Sample)
}

func (r *reader) digest(t *Tensor) (*Digest, error) {
	ordered, err := elementsOf(t)
	if err != nil {
		return nil, err
	}
	digest := &Digest{}
	for start := int64(0); start < ordered.count; start += chunkElements {
		if err := r.context.Err(); err != nil {
			return nil, err
		}
		if err := r.new.read(ordered, start, chunkElements); err != nil {
			return nil, err
		}
		digest.Checksum = crc32.Update(digest.Checksum, castagnoli, r.new.stored)
	}
	// The odd stride keeps the samples out of one column.
	stride := max(ordered.count/sampledElements-1, 0) | 1
	for number := range min(sampledElements, ordered.count) {
		if err := r.new.read(ordered, number*stride, 1); err != nil {
			return nil, err
		}
		digest.Sample = append(digest.Sample, r.new.stored...)
	}
	return digest, nil
}

// digestOf returns nil for a tensor whose contents are not known.
func (r *reader) digestOf(t *Tensor) (*Digest, error) {
	if t.Data == nil {
		return t.Digest, nil
	}
	return r.digest(t)
}

// estimate is measure for a tensor of which only a digest is left.
func (r *reader) estimate(before, after *Tensor) (*Movement, error) {
	digest, err := r.digest(after)
	if err != nil || digest.equals(before.Digest) {
		return nil, err
	}
	if before.Layout == nil {
		return &Movement{Sampled: true}, nil
	}
	oldType, newType := before.Layout.DType, after.Layout.DType
	old, now := buffer{stored: before.Digest.Sample}, buffer{stored: digest.Sample}
	var total sums
	total.add(old.decode(oldType), now.decode(newType), numbers.Parts(oldType))
	moved := total.movement(epsilonOf(oldType, newType))
	moved.Sampled = moved.Elements < before.Layout.Count()
	return moved, nil
}
