package datamap

import (
	"bytes"
	"errors"
	"hash/maphash"
	"io"

	"executorch_go/internal/system/guard"
)

const (
	chunkSize  = 4 << 20
	sampleSize = 256
)

// reader streams items through two fixed buffers.
type reader struct {
	buffers [2][]byte
	// interrupted, if set, is asked before each chunk.
	interrupted func() error
	seed        maphash.Seed
}

func newReader(interrupted func() error) *reader {
	return &reader{interrupted: interrupted, seed: maphash.MakeSeed()}
}

// chunk returns up to limit bytes of an item, valid until the next call with the same buffer.
func (r *reader) chunk(buffer int, item Item, offset, limit int64) ([]byte, error) {
	if r.interrupted != nil {
		if err := r.interrupted(); err != nil {
			return nil, err
		}
	}
	size := min(limit, item.Size-offset)
	if source, ok := item.Data.(interface{ Dense() []byte }); ok {
		if dense := source.Dense(); dense != nil {
			return dense[offset : offset+size], nil
		}
	}
	if int64(len(r.buffers[buffer])) < size {
		r.buffers[buffer] = make([]byte, size)
	}
	data := r.buffers[buffer][:size]
	count, err := item.Data.ReadAt(data, offset)
	if count == len(data) {
		return data, nil
	}
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return nil, err
}

func (r *reader) copyTo(dst io.Writer, item Item) error {
	for offset := int64(0); offset < item.Size; offset += chunkSize {
		data, err := r.chunk(0, item, offset, chunkSize)
		if err == nil {
			_, err = dst.Write(data)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *reader) equal(a, b Item) (bool, error) {
	return guard.Value(func() (bool, error) {
		for offset := int64(0); a.Size == b.Size && offset < a.Size; offset += chunkSize {
			left, err := r.chunk(0, a, offset, chunkSize)
			if err != nil {
				return false, err
			}
			right, err := r.chunk(1, b, offset, chunkSize)
			if err != nil || !bytes.Equal(left, right) {
				return false, err
			}
		}
		return a.Size == b.Size, nil
	})
}

// fingerprint is equal for equal items.
type fingerprint struct {
	size int64
	hash uint64
}

// sample fingerprints an item's ends and middle, which tells nearly all weights apart without reading them.
func (r *reader) sample(item Item) (fingerprint, error) {
	var hash maphash.Hash
	hash.SetSeed(r.seed)
	for _, offset := range []int64{0, item.Size / 2, max(item.Size-sampleSize, 0)} {
		if item.Size == 0 {
			break
		}
		data, err := r.chunk(0, item, offset, sampleSize)
		if err != nil {
			return fingerprint{}, err
		}
		_, _ = hash.Write(data)
	}
	return fingerprint{item.Size, hash.Sum64()}, nil
}

// firstEqual gives, for each item, the index of the first item with the same bytes.
func (r *reader) firstEqual(items []Item) ([]int, error) {
	prints, alike := make([]fingerprint, len(items)), map[fingerprint]int{}
	for i, item := range items {
		var err error
		if prints[i], err = r.sample(item); err != nil {
			return nil, err
		}
		alike[prints[i]]++
	}
	first, candidates := make([]int, len(items)), map[fingerprint][]int{}
	for i, item := range items {
		key := prints[i]
		// Hashing a crowd whole keeps the comparisons linear.
		if alike[key] > 2 {
			var hash maphash.Hash
			hash.SetSeed(r.seed)
			if err := r.copyTo(&hash, item); err != nil {
				return nil, err
			}
			key.hash = hash.Sum64()
		}
		first[i] = i
		for _, earlier := range candidates[key] {
			if same, err := r.equal(items[earlier], item); err != nil {
				return nil, err
			} else if same {
				first[i] = earlier
				break
			}
		}
		if first[i] == i {
			candidates[key] = append(candidates[key], i)
		}
	}
	return first, nil
}
