package datamap

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"

	"executorch_go/fault"
	"executorch_go/internal/format/container"
	"executorch_go/internal/format/jsonobject"
	"executorch_go/loader"
	"executorch_go/tensor"
)

const (
	maxSafetensorsHeader = 100_000_000
	metadataKey          = "__metadata__"
)

var safetensorsDTypes = map[string]string{
	"BOOL": "bool", "U8": "uint8", "I8": "int8", "I16": "int16", "U16": "uint16", "I32": "int32", "U32": "uint32",
	"I64": "int64", "U64": "uint64", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
	"C64": "complex64", "F8_E5M2": "float8_e5m2", "F8_E4M3": "float8_e4m3fn",
	"F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E4M3FNUZ": "float8_e4m3fnuz",
}

type safetensor struct {
	DType   string    `json:"dtype"`
	Shape   []int64   `json:"shape"`
	Offsets [2]uint64 `json:"data_offsets"`
}

// OpenAny opens a .ptd or a safetensors file, going by its contents.
func OpenAny(source loader.Loader) (*Map, error) {
	file := loader.Whole(source)
	kind, head, err := container.Identify(file)
	if err != nil || kind != container.Safetensors {
		return Open(source)
	}
	result, err := readSafetensors(file, binary.LittleEndian.Uint64(head))
	if err != nil {
		return nil, container.Refuse(fault.InvalidExternalData, file, container.Safetensors, err)
	}
	return result, nil
}

func readSafetensors(file loader.Range, headerSize uint64) (*Map, error) {
	if headerSize > maxSafetensorsHeader {
		return nil, fmt.Errorf("its header of %d bytes is past the limit of %d", headerSize, maxSafetensorsHeader)
	}
	var header map[string]json.RawMessage
	base := 8 + headerSize
	err := container.Decode(file, base, func(data []byte) (err error) {
		header, err = decodeObject(data[8:])
		return err
	})
	if err != nil {
		return nil, err
	}
	result := &Map{}
	// Metadata that is not text is left out, and does not make the tensors unreadable.
	_ = json.Unmarshal(header[metadataKey], &result.metadata)
	delete(header, metadataKey)
	for _, key := range slices.Sorted(maps.Keys(header)) {
		entry, err := decodeSafetensor(file, base, header[key])
		if err != nil {
			return nil, fmt.Errorf("key %q: %w", key, err)
		}
		entry.Key = key
		if err := result.addFromFile(entry); err != nil {
			return nil, err
		}
	}
	if err := checkNoOverlap(result.Entries()); err != nil {
		return nil, err
	}
	return result, nil
}

// decodeObject refuses a repeated key, of which json.Unmarshal would keep the last.
func decodeObject(text []byte) (map[string]json.RawMessage, error) {
	var object jsonobject.Object
	if err := json.Unmarshal(text, &object); err != nil {
		return nil, err
	}
	members := make(map[string]json.RawMessage, len(object))
	for _, member := range object {
		if members[member.Key] != nil {
			return nil, fmt.Errorf("key %q occurs twice", member.Key)
		}
		members[member.Key] = member.Value
	}
	return members, nil
}

// checkNoOverlap holds the file to its format's rule. Unlike a .ptd, it never stores two keys in one place.
func checkNoOverlap(entries []Entry) error {
	entries = slices.DeleteFunc(entries, func(entry Entry) bool { return entry.Data.Size == 0 })
	slices.SortStableFunc(entries, func(a, b Entry) int { return cmp.Compare(a.Data.Offset, b.Data.Offset) })
	for i := 1; i < len(entries); i++ {
		earlier, later := entries[i-1], entries[i]
		if later.Data.Offset < earlier.Data.Offset+earlier.Data.Size {
			return fmt.Errorf("the bytes of keys %q and %q overlap", earlier.Key, later.Key)
		}
	}
	return nil
}

func decodeSafetensor(file loader.Range, base uint64, description []byte) (Entry, error) {
	if _, err := decodeObject(description); err != nil {
		return Entry{}, err
	}
	var item safetensor
	if err := json.Unmarshal(description, &item); err != nil {
		return Entry{}, err
	}
	layout := tensor.Contiguous(0, item.Shape...)
	if err := layout.DType.UnmarshalText([]byte(cmp.Or(safetensorsDTypes[item.DType], item.DType))); err != nil {
		return Entry{}, err
	}
	if err := layout.Check(); err != nil {
		return Entry{}, err
	}
	start, end := item.Offsets[0], item.Offsets[1]
	if end < start || end-start != uint64(layout.Bytes()) {
		return Entry{}, fmt.Errorf("offsets %v do not span %v", item.Offsets, layout)
	}
	if err := container.Cover(file, base, end); err != nil {
		return Entry{}, err
	}
	data, _ := file.Part(base+start, end-start)
	return Entry{Layout: &layout, Data: data}, nil
}

func writeSafetensors(dst io.Writer, items []Item, metadata map[string]string, source *reader) error {
	names := map[string]string{}
	for name, dtype := range safetensorsDTypes {
		names[dtype] = name
	}
	for _, item := range items {
		switch {
		case item.Layout == nil:
			return fault.NotSupported.Errorf("key %q is an opaque blob, which safetensors cannot hold", item.Key)
		case names[item.Layout.DType.String()] == "" || item.Key == metadataKey:
			return fault.NotSupported.Errorf("safetensors cannot hold key %q, %v", item.Key, item.Layout)
		}
	}
	// The format allows no padding, so wider elements go first to stay aligned.
	items = slices.SortedStableFunc(slices.Values(items), func(a, b Item) int {
		return cmp.Compare(b.Layout.DType.Size(), a.Layout.DType.Size())
	})
	// transformers asks which framework a file is for.
	stated := map[string]string{"format": "pt"}
	maps.Copy(stated, metadata)
	header, end := map[string]any{metadataKey: stated}, uint64(0)
	for _, item := range items {
		shape := append([]int64{}, item.Layout.Sizes...)
		header[item.Key] = safetensor{names[item.Layout.DType.String()], shape, [2]uint64{end, end + uint64(item.Size)}}
		end += uint64(item.Size)
	}
	text, err := json.Marshal(header)
	if err != nil {
		return err
	}
	text = append(text, bytes.Repeat([]byte(" "), -len(text)&7)...)
	if _, err := dst.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...)); err != nil {
		return err
	}
	for _, item := range items {
		if err := copyRowMajor(dst, item, source); err != nil {
			return err
		}
	}
	return nil
}

func copyRowMajor(dst io.Writer, item Item, source *reader) error {
	if item.Layout.IsContiguous() {
		return source.copyTo(dst, item)
	}
	// Reordering needs random access, so this one tensor is held in memory.
	stored, err := source.chunk(1, item, 0, item.Size)
	if err != nil {
		return err
	}
	strides := item.Layout.Strides()
	for dim := range strides {
		strides[dim] *= item.Layout.DType.Size()
	}
	item.Data = tensor.Strided{Layout: tensor.Contiguous(item.Layout.DType, item.Layout.Sizes...), Memory: stored, ByteStrides: strides}
	return source.copyTo(dst, item)
}
