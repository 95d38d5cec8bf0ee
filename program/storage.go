package program

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"executorch_go/internal/format/container"
	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/schema/pte"
	"executorch_go/loader"
)

// storage holds where the bytes are that a program's tables name.
type storage struct {
	// These have the start of each data index, up to the end of its segment. Index 0 is reserved.
	constants, mutables []loader.Range
	// The rest is for delegates.
	segments, inlineBlobs []loader.Range
	named                 map[string]loader.Range
}

func readStorage(file loader.Range, data []byte, root *pte.Program, base uint64) (stored storage, err error) {
	segments, err := readSegments(file, root, base)
	if err != nil {
		return stored, err
	}
	if table := root.ConstantSegment(nil); table != nil && table.OffsetsLength() > 1 {
		if root.InlineConstantsLength() > 0 {
			return stored, errors.New("it has both inline constants and a constant segment")
		}
		if stored.constants, err = subsegments(table, segments); err != nil {
			return stored, fmt.Errorf("constants: %w", err)
		}
	}
	stored.constants = append(stored.constants, inlineParts(file, data, root.InlineConstantsLength(), root.InlineConstants)...)
	stored.inlineBlobs = inlineParts(file, data, root.InlineDelegateDataLength(), root.InlineDelegateData)
	stored.segments = segments
	if stored.named, err = namedSegments(root, segments); err != nil {
		return stored, err
	}
	if root.MutableSegmentsLength() > 0 {
		var table pte.Subsegments
		root.MutableSegments(&table, 0)
		if stored.mutables, err = subsegments(&table, segments); err != nil {
			return stored, fmt.Errorf("initial state: %w", err)
		}
	}
	return stored, nil
}

func inlineParts(file loader.Range, data []byte, count int, get func(*pte.Bytes, int) bool) []loader.Range {
	var inline pte.Bytes
	return schema.Collect(count, func(i int) loader.Range {
		get(&inline, i)
		part, _ := file.Part(uint64(schema.OffsetIn(data, inline.DataBytes())), uint64(inline.DataLength()))
		return part
	})
}

func namedSegments(root *pte.Program, segments []loader.Range) (map[string]loader.Range, error) {
	named := map[string]loader.Range{}
	var item pte.NamedData
	for i := range root.NamedDataLength() {
		root.NamedData(&item, i)
		if int(item.Segment()) >= len(segments) {
			return nil, fmt.Errorf("key %.200q names segment %d of %d", item.Key(), item.Segment(), len(segments))
		}
		named[string(item.Key())] = segments[item.Segment()]
	}
	return named, nil
}

func readSegments(file loader.Range, root *pte.Program, base uint64) ([]loader.Range, error) {
	segments := make([]loader.Range, root.SegmentsLength())
	var table pte.Segment
	for i := range segments {
		root.Segments(&table, i)
		if segments[i].Source = file.Source; table.Size() == 0 {
			continue
		}
		if base == 0 || table.Offset() > math.MaxUint64-base {
			return nil, fmt.Errorf("segment %d has no place in the file", i)
		}
		if err := container.Cover(file, base+table.Offset(), table.Size()); err != nil {
			return nil, err
		}
		segments[i], _ = file.Part(base+table.Offset(), table.Size())
	}
	return segments, nil
}

func subsegments(table *pte.Subsegments, segments []loader.Range) ([]loader.Range, error) {
	if int(table.Segment()) >= len(segments) {
		return nil, fmt.Errorf("segment %d of %d", table.Segment(), len(segments))
	}
	segment, parts := segments[table.Segment()], make([]loader.Range, table.OffsetsLength())
	for i := range parts {
		var fits bool
		if parts[i], fits = segment.Part(table.Offsets(i), uint64(segment.Size)-table.Offsets(i)); !fits {
			return nil, fmt.Errorf("offset %d lies outside a segment of %d bytes", table.Offsets(i), segment.Size)
		}
	}
	return parts, nil
}

// locate sets Stored on every tensor whose contents are in the .pte.
func (s storage) locate(methods []*Method) error {
	misfiled := s.misfiledState(methods)
	for _, method := range methods {
		for index, value := range method.Values {
			t := value.Tensor
			if t == nil || t.External || t.dataIndex == 0 {
				continue
			}
			table, what := s.constants, "constant"
			certainly, perhaps := misfiled[stateOf(method, t)]
			if t.ambiguous = perhaps && !certainly; t.Planned() && !certainly {
				table, what = s.mutables, "initial state"
			}
			if t.dataIndex >= len(table) {
				return fmt.Errorf("method %q: value %d names %s %d of %d", method.Name, index, what, t.dataIndex, len(table))
			}
			var fits bool
			if t.Stored, fits = table[t.dataIndex].Part(0, uint64(t.Bytes())); !fits {
				return fmt.Errorf("method %q: value %d is %v, %d bytes, but only %d are stored",
					method.Name, index, t.Layout, t.Bytes(), table[t.dataIndex].Size)
			}
		}
	}
	return nil
}

// stateKey is the same for a piece of state and its static views.
type stateKey struct {
	method  *Method
	address Address
}

func stateOf(method *Method, t *Tensor) stateKey { return stateKey{method, t.Address} }

// misfiledState finds named buffers whose index is a constant's: the exporter looks a named buffer's bytes up
// among the constants that it has seen. A buffer maps to false if the file leaves that open.
func (s storage) misfiledState(methods []*Method) map[stateKey]bool {
	type suspect struct {
		key  stateKey
		name string
	}
	// An index for state has one owner. It is taken if a tensor that cannot be misfiled has it.
	suspects, taken := map[int][]suspect{}, map[int]bool{}
	constantBytes, seen := map[int]int64{}, map[stateKey]bool{}
	for _, method := range methods {
		for _, value := range method.Values {
			switch t := value.Tensor; {
			case t == nil || t.External || t.dataIndex == 0:
			case !t.Planned():
				constantBytes[t.dataIndex] = t.Bytes()
			case !seen[stateOf(method, t)]:
				seen[stateOf(method, t)] = true
				if size, known := constantBytes[t.dataIndex]; t.Name != "" && known && size == t.Bytes() {
					suspects[t.dataIndex] = append(suspects[t.dataIndex], suspect{stateOf(method, t), t.Name})
				} else {
					taken[t.dataIndex] = true
				}
			}
		}
	}
	misfiled := map[stateKey]bool{}
	for index, group := range suspects {
		certain := taken[index] || s.mutableBytes(index) != constantBytes[index]
		if certain || slices.ContainsFunc(group, func(other suspect) bool { return other.name != group[0].name }) {
			for _, member := range group {
				misfiled[member.key] = certain
			}
		}
	}
	return misfiled
}

// mutableBytes is the exact size of an initial state, since these are packed. It is -1 if there is none.
func (s storage) mutableBytes(index int) int64 {
	switch {
	case index >= len(s.mutables):
		return -1
	case index+1 == len(s.mutables):
		return s.mutables[index].Size
	}
	return s.mutables[index].Size - s.mutables[index+1].Size
}
