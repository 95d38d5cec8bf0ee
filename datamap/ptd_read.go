package datamap

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/format/container"
	"executorch_go/internal/format/packed"
	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/schema/ptd"
	"executorch_go/internal/format/verify"
	"executorch_go/loader"
)

const (
	headerMagic  = "FH01"
	headerLength = 40
)

var ptdSchema = verify.Parse(schema.PTD)

// Open verifies a .ptd file of any release and reads its keys.
func Open(source loader.Loader) (*Map, error) {
	file, reader := loader.Whole(source), ptdReader{}
	if err := reader.read(file); err != nil {
		return nil, container.Refuse(fault.InvalidExternalData, file, container.NamedData, err)
	}
	return &reader.result, nil
}

type ptdReader struct {
	area     loader.Range
	segments []loader.Range
	result   Map
}

func (r *ptdReader) read(file loader.Range) error {
	head, err := container.Expect(file, container.NamedData)
	if err == nil {
		err = container.Cover(file, 0, 8+headerLength)
	}
	if err != nil {
		return err
	}
	if string(head[8:12]) != headerMagic || binary.LittleEndian.Uint32(head[12:]) < headerLength {
		return errors.New("its header is damaged")
	}
	number := func(at int) uint64 { return binary.LittleEndian.Uint64(head[at:]) }
	tablesOffset, tablesSize, base, dataSize := number(16), number(24), number(32), number(40)
	if dataSize > 0 {
		if err := container.Cover(file, base, dataSize); err != nil {
			return err
		}
	}
	if err := container.Cover(file, tablesOffset, tablesSize); err != nil {
		return err
	}
	// Some writers understate the data size, so the file's end is the limit.
	base = min(base, uint64(file.Size))
	r.area, _ = file.Part(base, uint64(file.Size)-base)
	return container.Decode(file, tablesOffset+tablesSize, func(data []byte) error {
		if verify.RootHasSlot(data, schema.LegacySegmentsSlot) {
			return r.decodeLegacy(data)
		}
		return r.decode(data)
	})
}

func (r *ptdReader) decode(data []byte) error {
	if err := ptdSchema.Verify(data, "File"); err != nil {
		return fmt.Errorf("it is damaged: %w", err)
	}
	root := ptd.GetRootAsFile(data, 0)
	if err := r.readSegments(root.Version(), root.SegmentsLength(), root.Segments); err != nil {
		return err
	}
	return r.readEntries(root.EntriesLength(), root.Entries)
}

func (r *ptdReader) decodeLegacy(data []byte) error {
	if err := ptdSchema.Verify(data, "LegacyFile"); err != nil {
		return fmt.Errorf("it is damaged: %w", err)
	}
	root := ptd.GetRootAsLegacyFile(data, 0)
	if err := r.readSegments(root.Version(), root.SegmentsLength(), root.Segments); err != nil {
		return err
	}
	var item ptd.LegacyTensor
	for i := range root.TensorsLength() {
		root.Tensors(&item, i)
		if err := r.add(string(item.Key()), item.Segment(), item.Offset(), &item); err != nil {
			return err
		}
	}
	return r.readEntries(root.BlobsLength(), root.Blobs)
}

func (r *ptdReader) readSegments(version uint32, count int, get func(*ptd.Segment, int) bool) error {
	if version != 0 {
		return fmt.Errorf("it has format version %d, and only version 0 is known", version)
	}
	var segment ptd.Segment
	for i := range count {
		get(&segment, i)
		part, fits := r.area.Part(segment.Offset(), segment.Size())
		if !fits && segment.Size() > 0 {
			return fmt.Errorf("segment %d (%d bytes at offset %d) lies outside the %d bytes of data",
				i, segment.Size(), segment.Offset(), r.area.Size)
		}
		part.Source = r.area.Source
		r.segments = append(r.segments, part)
	}
	return nil
}

func (r *ptdReader) readEntries(count int, get func(*ptd.Entry, int) bool) error {
	var item ptd.Entry
	for i := range count {
		get(&item, i)
		var shaped schema.Shaped
		if layout := item.Layout(nil); layout != nil {
			shaped = layout
		}
		if err := r.add(string(item.Key()), item.Segment(), 0, shaped); err != nil {
			return err
		}
	}
	return nil
}

func (r *ptdReader) add(key string, segment uint32, offset uint64, shaped schema.Shaped) error {
	if int(segment) >= len(r.segments) {
		return fmt.Errorf("key %q names segment %d of %d", key, segment, len(r.segments))
	}
	entry := Entry{Key: key, Data: r.segments[segment]}
	if shaped != nil {
		layout, err := schema.Layout(shaped)
		if err != nil {
			return fmt.Errorf("key %q: %w", key, err)
		}
		part, fits := entry.Data.Part(offset, uint64(layout.Bytes()))
		if !fits {
			return fmt.Errorf("key %q is %v, %d bytes, but its segment has %d", key, layout, layout.Bytes(), entry.Data.Size)
		}
		entry.Layout, entry.Data = &layout, part
	} else if key == ptdMetadataKey {
		return r.result.readMetadata(entry.Data)
	} else if own, isPacked := strings.CutPrefix(key, packed.KeyPrefix); isPacked {
		matrix, err := packed.Open(entry.Data)
		if err != nil {
			return fmt.Errorf("key %q: %w", own, err)
		}
		layout := matrix.Layout()
		entry = Entry{Key: own, Layout: &layout, Data: loader.Whole(matrix)}
	}
	return r.result.addFromFile(entry)
}

func (m *Map) addFromFile(entry Entry) error {
	if len(m.entries) == MaxKeys {
		return fmt.Errorf("it has more keys than the limit of %d", MaxKeys)
	}
	if _, added := m.add(entry); !added {
		return fmt.Errorf("key %q occurs twice", entry.Key)
	}
	return nil
}
