package datamap

import (
	"io"
	"path/filepath"
	"strings"
	"unicode"
	"unicode/utf8"

	"executorch_go/fault"
	"executorch_go/tensor"
)

const (
	// DefaultTag names the file of items that have no tag.
	DefaultTag = "_default_external_constant"
	// DefaultAlignment is what ExecuTorch's exporter aligns segments to.
	DefaultAlignment = 128
	// MaxAlignment bounds the padding before a segment.
	MaxAlignment = 1 << 30
)

// Item is a tensor or blob to be written. Its data is read when the store is saved, not before.
type Item struct {
	Key string
	// Layout is nil for an opaque blob.
	Layout *tensor.Layout
	Data   io.ReaderAt
	Size   int64
	// Alignment, if not 0, divides the absolute file offset of the data.
	Alignment int64
	// Tag names the file that SaveFolder puts the item in.
	Tag string
}

// Item makes an entry of a map writable to another file.
func (e Entry) Item() Item {
	return Item{Key: e.Key, Layout: e.Layout, Data: e.Data, Size: e.Data.Size}
}

// Store collects items and writes them. It is not safe for concurrent use.
type Store struct {
	alignment int64
	items     []Item
	byKey     map[string]int
	metadata  map[string]string
}

// NewStore returns an empty store whose files align every segment to the given number of bytes.
func NewStore(alignment int64) (*Store, error) {
	if err := checkAlignment(alignment); err != nil {
		return nil, err
	}
	return &Store{alignment: alignment, byKey: map[string]int{}, metadata: map[string]string{}}, nil
}

// Add takes an item. Adding a key again may raise its alignment, and is an error if anything else differs.
func (s *Store) Add(item Item) error {
	item, err := normalized(item)
	if err != nil {
		return fault.InvalidArgument.Errorf("key %q: %w", item.Key, err)
	}
	index, taken := s.byKey[item.Key]
	if !taken {
		if len(s.items) == MaxKeys {
			return fault.InvalidArgument.Errorf("a store holds at most %d keys", MaxKeys)
		}
		s.byKey[item.Key] = len(s.items)
		s.items = append(s.items, item)
		return nil
	}
	first := &s.items[index]
	if first.Tag != item.Tag {
		return fault.InvalidArgument.Errorf("key %q has two tags, %q and %q", item.Key, first.Tag, item.Tag)
	}
	same := (first.Layout == nil) == (item.Layout == nil) && (item.Layout == nil || item.Layout.Equal(*first.Layout))
	if same {
		if same, err = newReader(nil).equal(*first, item); err != nil {
			return err
		}
	}
	if !same {
		return fault.InvalidArgument.Errorf("key %q was already added with different contents", item.Key)
	}
	alignment, err := commonAlignment(first.Alignment, item.Alignment)
	if err == nil {
		first.Alignment = alignment
	}
	return err
}

func normalized(item Item) (Item, error) {
	if item.Alignment == 0 {
		item.Alignment = 1
	}
	if item.Tag = strings.TrimSuffix(item.Tag, ".ptd"); item.Tag == "" {
		item.Tag = DefaultTag
	}
	switch {
	case !utf8.ValidString(item.Key):
		return item, fault.InvalidArgument.Errorf("it is not UTF-8")
	case item.Key == ptdMetadataKey && item.Layout == nil:
		return item, fault.InvalidArgument.Errorf("a blob of that name holds a file's metadata")
	case !isFileName(item.Tag):
		return item, fault.InvalidArgument.Errorf("tag %q is not a plain file name", item.Tag)
	case item.Size < 0:
		return item, fault.InvalidArgument.Errorf("its size is %d", item.Size)
	case item.Layout != nil:
		if err := item.Layout.Check(); err != nil {
			return item, err
		}
		if item.Layout.Bytes() != item.Size {
			return item, fault.InvalidArgument.Errorf("%v needs %d bytes, not %d", item.Layout, item.Layout.Bytes(), item.Size)
		}
	}
	return item, checkAlignment(item.Alignment)
}

// isFileName refuses what any platform would read as a path, so a tag means the same everywhere.
func isFileName(tag string) bool {
	return tag != "." && filepath.IsLocal(tag) && !strings.ContainsAny(tag, `/\:`) && !strings.ContainsFunc(tag, unicode.IsControl)
}

func checkAlignment(alignment int64) error {
	if alignment < 1 || alignment > MaxAlignment {
		return fault.InvalidArgument.Errorf("alignment %d is outside 1 to %d", alignment, MaxAlignment)
	}
	return nil
}

// commonAlignment is the least common multiple.
func commonAlignment(a, b int64) (int64, error) {
	divisor, rest := a, b
	for rest != 0 {
		divisor, rest = rest, divisor%rest
	}
	multiple := a / divisor * b
	return multiple, checkAlignment(multiple)
}
