// Package verify checks a FlatBuffer against a schema, so that generated accessors can trust it.
package verify

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"unicode/utf8"
)

const (
	// MaxTables is the most tables that one buffer may hold.
	MaxTables = 20_000_000
	// MaxBytes is the reach of the format's 32-bit offsets.
	MaxBytes = math.MaxInt32
	// Honest writers store each object once. Sharing may cost this many times the buffer's length.
	sharingFactor = 4
)

var errTooMuchSharing = errors.New("its tables point at the same data too often")

type walk struct {
	data   []byte
	tables int
	budget int
}

// Verify checks every offset, length and string reachable from the root table, in linear time.
// Our schemas have no cycles, so the depth is bounded.
func (s *Schema) Verify(data []byte, root string) error {
	if len(data) > MaxBytes {
		return fmt.Errorf("its %d bytes of metadata are past the limit of %d", len(data), MaxBytes)
	}
	w := walk{data: data, budget: sharingFactor*len(data) + 1<<16}
	at, err := w.follow(0)
	if err != nil {
		return err
	}
	return w.table(at, s.tables[root])
}

// RootHasSlot reports whether the root table of a verified or unverified buffer has a field in a slot.
func RootHasSlot(data []byte, slot int) bool {
	w := walk{data: data}
	at, err := w.follow(0)
	if err != nil {
		return false
	}
	slots, err := w.vtable(at)
	return err == nil && fieldOffset(slots, slot) != 0
}

// RootVersion returns the 32-bit number in the first slot of an unverified buffer's root, or 0 if there is none.
func RootVersion(data []byte) uint32 {
	w := walk{data: data}
	at, err := w.follow(0)
	if err != nil {
		return 0
	}
	slots, err := w.vtable(at)
	if err != nil {
		return 0
	}
	offset := fieldOffset(slots, 0)
	if offset == 0 || w.need(at+offset, 4) != nil {
		return 0
	}
	return binary.LittleEndian.Uint32(data[at+offset:])
}

func (w *walk) need(at, size int) error {
	if at < 0 || size > len(w.data)-at {
		return fmt.Errorf("%d bytes at offset %d lie outside the %d bytes of metadata", size, at, len(w.data))
	}
	return nil
}

func (w *walk) spend(size int) error {
	if w.budget -= size; w.budget < 0 {
		return errTooMuchSharing
	}
	return nil
}

func (w *walk) word(at int) int { return int(binary.LittleEndian.Uint32(w.data[at:])) }

// follow resolves the offset stored at a position. Every target starts with a 4-byte word.
func (w *walk) follow(at int) (int, error) {
	if err := w.need(at, 4); err != nil {
		return 0, err
	}
	target := at + w.word(at)
	return target, w.need(target, 4)
}

// vtable returns the slots of the table at a position.
func (w *walk) vtable(at int) ([]byte, error) {
	start := at - int(int32(w.word(at)))
	if err := w.need(start, 4); err != nil {
		return nil, err
	}
	size := int(binary.LittleEndian.Uint16(w.data[start:]))
	if size < 4 || size%2 != 0 {
		return nil, fmt.Errorf("the table at offset %d has a vtable of %d bytes", at, size)
	}
	if err := w.need(start, size); err != nil {
		return nil, err
	}
	return w.data[start+4 : start+size], nil
}

func fieldOffset(slots []byte, slot int) int {
	if 2*slot >= len(slots) {
		return 0
	}
	return int(binary.LittleEndian.Uint16(slots[2*slot:]))
}

func (w *walk) table(at int, kind *table) error {
	if w.tables++; w.tables > MaxTables {
		return fmt.Errorf("it has more tables than the limit of %d", MaxTables)
	}
	slots, err := w.vtable(at)
	if err == nil {
		err = w.spend(4 + 4*len(kind.fields))
	}
	if err != nil {
		return err
	}
	for i := range kind.fields {
		if err := w.field(at, slots, &kind.fields[i]); err != nil {
			return fmt.Errorf("%s: %w", kind.fields[i].name, err)
		}
	}
	return nil
}

func (w *walk) field(owner int, slots []byte, f *field) error {
	offset := fieldOffset(slots, f.slot)
	switch {
	case f.members != nil:
		return w.union(owner, fieldOffset(slots, f.slot-1), offset, f.members)
	case offset == 0:
		return nil
	case f.width != 0 && !f.vector:
		return w.need(owner+offset, f.width)
	}
	at, err := w.follow(owner + offset)
	switch {
	case err != nil:
		return err
	case f.text:
		return w.text(at)
	case f.table == nil:
		return w.elements(at, f.width)
	case f.vector:
		return w.tableVector(at, f.table)
	}
	return w.table(at, f.table)
}

func (w *walk) union(owner, tagOffset, offset int, members []*table) error {
	if tagOffset == 0 || offset == 0 {
		return errors.New("it is absent")
	}
	if err := w.need(owner+tagOffset, 1); err != nil {
		return err
	}
	tag := int(w.data[owner+tagOffset])
	if tag == 0 || tag > len(members) {
		return fmt.Errorf("unknown kind %d", tag)
	}
	at, err := w.follow(owner + offset)
	if err != nil {
		return err
	}
	return w.table(at, members[tag-1])
}

func (w *walk) elements(at, width int) error {
	size := w.word(at) * width
	if err := w.need(at+4, size); err != nil {
		return err
	}
	return w.spend(size)
}

func (w *walk) text(at int) error {
	if err := w.elements(at, 1); err != nil {
		return err
	}
	if !utf8.Valid(w.data[at+4 : at+4+w.word(at)]) {
		return fmt.Errorf("the text at offset %d is not UTF-8", at)
	}
	return nil
}

func (w *walk) tableVector(at int, kind *table) error {
	if err := w.elements(at, 4); err != nil {
		return err
	}
	for i := range w.word(at) {
		element, err := w.follow(at + 4 + 4*i)
		if err == nil {
			err = w.table(element, kind)
		}
		if err != nil {
			return fmt.Errorf("item %d: %w", i, err)
		}
	}
	return nil
}
