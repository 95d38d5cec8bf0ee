package program

import (
	"errors"
	"fmt"
	"math"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/format/schema/pte"
	"executorch_go/internal/format/xnnpack"
	"executorch_go/loader"
)

// Blob is a weight that a delegate takes from the data files, as plain bytes.
type Blob struct {
	Key  string
	Size int64
}

const blobInSegment = 1

// blobReader finds what delegates need. Only XNNPACK's say so in a form that is known here.
type blobReader struct {
	stored storage
	// needs holds those of each blob that was read, by its offset and size, since any number of delegates may share one.
	needs map[[2]int64][]xnnpack.Need
	// unread is the number of bytes that blobs may still take up.
	unread int64
	// count is of the needs of all methods.
	count int
}

// delegateData finds the blob of each of a method's delegates.
func (s storage) delegateData(table *pte.Method) (data []loader.Range, err error) {
	var delegate pte.Delegate
	for i := range table.DelegatesLength() {
		table.Delegates(&delegate, i)
		place := delegate.Blob(nil)
		if place == nil {
			return nil, fmt.Errorf("delegate %d is damaged: it has no blob", i)
		}
		blobs := s.inlineBlobs
		if place.Location() == blobInSegment {
			blobs = s.segments
		}
		if int(place.Index()) >= len(blobs) {
			return nil, fmt.Errorf("delegate %d is damaged: it names blob %d of %d", i, place.Index(), len(blobs))
		}
		data = append(data, blobs[place.Index()])
	}
	return data, nil
}

// externalBlobs lists, once each, the keys that a method's delegates need and the program does not hold itself.
func (r *blobReader) externalBlobs(method *Method) (blobs []Blob, err error) {
	sizes := map[string]uint64{}
	for i, backend := range method.Backends {
		if backend != xnnpack.Backend {
			continue
		}
		needs, err := r.needsOf(method.DelegateData[i])
		if err != nil {
			return nil, fmt.Errorf("delegate %d is damaged: %w", i, err)
		}
		if r.count += len(needs); r.count > MaxValues {
			return nil, fmt.Errorf("the program's delegates have more weights than the limit of %d", MaxValues)
		}
		for _, need := range needs {
			size, isKnown := sizes[need.Key]
			if own, isOwn := r.stored.named[need.Key]; isOwn {
				size, isKnown = uint64(own.Size), true
			}
			switch {
			case len(need.Key) > MaxName:
				return nil, checkNames(need.Key)
			case need.Size > math.MaxInt64, isKnown && size != need.Size:
				return nil, fmt.Errorf("delegate %d is damaged: key %q cannot have %d bytes", i, need.Key, need.Size)
			case !isKnown:
				sizes[need.Key] = need.Size
				blobs = append(blobs, Blob{Key: need.Key, Size: int64(need.Size)})
			}
		}
	}
	return blobs, nil
}

func (r *blobReader) needsOf(blob loader.Range) ([]xnnpack.Need, error) {
	span := [2]int64{blob.Offset, blob.Size}
	if needs, wasRead := r.needs[span]; wasRead {
		return needs, nil
	}
	if r.unread -= blob.Size; r.unread < 0 {
		return nil, errors.New("its blob overlaps another")
	}
	needs, err := xnnpack.Needs(blob)
	r.needs[span] = needs
	return needs, err
}

// check finds a blob's key in a map.
func (b Blob) check(data *datamap.Map) error {
	entry, err := data.Find(b.Key)
	if err == nil && entry.Data.Size != b.Size {
		return fault.InvalidExternalData.Errorf("key %q should have %d bytes, but has %d in %q",
			b.Key, b.Size, entry.Data.Size, entry.Data.Source.Name())
	}
	return err
}

// checkBlobs counts the keys that are missing, since their names are hashes and tell a user nothing.
func checkBlobs(data *datamap.Map, methods []*Method) (problems []error) {
	var missing []string
	seen := map[Blob]bool{}
	for _, method := range methods {
		for _, blob := range method.Blobs {
			if seen[blob] {
				continue
			}
			seen[blob] = true
			if err := blob.check(data); errors.Is(err, fault.NotFound) {
				missing = append(missing, blob.Key)
			} else if err != nil {
				problems = append(problems, err)
			}
		}
	}
	if len(missing) == 0 {
		return problems
	}
	return append(problems, fault.NotFound.Errorf("%d of the %d keys that its delegates need are in none of the data "+
		"files, such as %q. Give every .ptd that was exported with it", len(missing), len(seen), missing[0]))
}

// checkScratch sees that the memory which a delegate asks for lies in the method's arenas.
func (m *Method) checkScratch(call *pte.DelegateCall) error {
	var scratch pte.Scratch
	for i := range call.ScratchLength() {
		call.Scratch(&scratch, i)
		place := scratch.Allocation(nil)
		if place == nil || scratch.Size() > MaxMemory {
			return fmt.Errorf("scratch buffer %d has no place", i)
		}
		if _, err := addressOf(place, int64(scratch.Size()), m.arenaSizes); err != nil {
			return fmt.Errorf("scratch buffer %d: %w", i, err)
		}
	}
	return nil
}
