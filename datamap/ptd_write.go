package datamap

import (
	"encoding/binary"
	"io"

	flatbuffers "github.com/google/flatbuffers/go"

	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/schema/ptd"
	"executorch_go/internal/system/generic"
)

// paddedHeader keeps the tables after the header 16-byte aligned.
const paddedHeader = 48

type segment struct {
	Item
	// offset counts from the start of the segment area.
	offset int64
}

func writePTD(dst io.Writer, items []Item, alignment int64, source *reader) error {
	segments, segmentOf, err := shareSegments(items, alignment, source)
	if err != nil {
		return err
	}
	// The tables' length does not depend on the offsets in them, so a draft finds where the data starts.
	base := generic.RoundUp(int64(len(encodeTables(items, segments, segmentOf)))+paddedHeader, alignment)
	end := base
	for i := range segments {
		start := generic.RoundUp(end, segments[i].Alignment)
		segments[i].offset, end = start-base, start+segments[i].Size
	}
	front := spliceHeader(encodeTables(items, segments, segmentOf), base, end-base)
	if _, err := dst.Write(front); err != nil {
		return err
	}
	written := int64(len(front))
	for _, segment := range segments {
		if err := pad(dst, base+segment.offset-written); err != nil {
			return err
		}
		if err := source.copyTo(dst, segment.Item); err != nil {
			return err
		}
		written = base + segment.offset + segment.Size
	}
	return pad(dst, end-written)
}

// shareSegments gives equal bytes one segment, aligned for every key that uses it.
func shareSegments(items []Item, alignment int64, source *reader) (segments []segment, segmentOf []int, err error) {
	first, err := source.firstEqual(items)
	if err != nil {
		return nil, nil, err
	}
	segmentOf = make([]int, len(items))
	for i, item := range items {
		if segmentOf[i] = segmentOf[first[i]]; first[i] == i {
			segmentOf[i] = len(segments)
			segments = append(segments, segment{Item: Item{Data: item.Data, Size: item.Size, Alignment: alignment}})
		}
		shared := &segments[segmentOf[i]]
		if shared.Alignment, err = commonAlignment(shared.Alignment, item.Alignment); err != nil {
			return nil, nil, err
		}
	}
	return segments, segmentOf, nil
}

func encodeTables(items []Item, segments []segment, segmentOf []int) []byte {
	b := flatbuffers.NewBuilder(1 << 10)
	entryTables := schema.Collect(len(items), func(i int) flatbuffers.UOffsetT { return encodeEntry(b, items[i], segmentOf[i]) })
	segmentTables := schema.Collect(len(segments), func(i int) flatbuffers.UOffsetT {
		ptd.SegmentStart(b)
		// The generated adder leaves out a zero, which would make the length depend on the offset.
		b.PrependUint64(uint64(segments[i].offset))
		b.Slot(0)
		ptd.SegmentAddSize(b, uint64(segments[i].Size))
		return ptd.SegmentEnd(b)
	})
	entryVector := schema.Vector(b, 4, entryTables, b.PrependUOffsetT)
	segmentVector := schema.Vector(b, 4, segmentTables, b.PrependUOffsetT)
	ptd.FileStart(b)
	ptd.FileAddSegments(b, segmentVector)
	ptd.FileAddEntries(b, entryVector)
	b.FinishWithFileIdentifier(ptd.FileEnd(b), []byte(ptd.FileIdentifier))
	return b.FinishedBytes()
}

func encodeEntry(b *flatbuffers.Builder, item Item, segment int) flatbuffers.UOffsetT {
	var layout flatbuffers.UOffsetT
	if item.Layout != nil {
		sizes := schema.Vector(b, 4, item.Layout.Sizes, func(size int64) { b.PrependInt32(int32(size)) })
		order := schema.Vector(b, 1, item.Layout.DimOrder, func(dim int) { b.PrependByte(byte(dim)) })
		ptd.LayoutStart(b)
		ptd.LayoutAddDtype(b, int8(item.Layout.DType))
		ptd.LayoutAddSizes(b, sizes)
		ptd.LayoutAddDimOrder(b, order)
		layout = ptd.LayoutEnd(b)
	}
	key := b.CreateString(item.Key)
	ptd.EntryStart(b)
	ptd.EntryAddKey(b, key)
	ptd.EntryAddSegment(b, uint32(segment))
	ptd.EntryAddLayout(b, layout)
	return ptd.EntryEnd(b)
}

// spliceHeader puts the header after the identifier, and moves the root offset past it.
func spliceHeader(tables []byte, base, dataSize int64) []byte {
	order := binary.LittleEndian
	front := order.AppendUint32(nil, order.Uint32(tables)+paddedHeader)
	front = append(append(front, tables[4:8]...), headerMagic...)
	front = order.AppendUint32(front, headerLength)
	for _, number := range []int64{paddedHeader, int64(len(tables)), base, dataSize, 0} {
		front = order.AppendUint64(front, uint64(number))
	}
	return append(front, tables[8:]...)
}

var zeros [4096]byte

func pad(dst io.Writer, count int64) error {
	for ; count > 0; count -= int64(len(zeros)) {
		if _, err := dst.Write(zeros[:min(count, int64(len(zeros)))]); err != nil {
			return err
		}
	}
	return nil
}
