package program

import (
	"errors"
	"fmt"

	flatbuffers "github.com/google/flatbuffers/go"

	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/schema/pte"
)

const (
	dynamicUnbound   = 2
	locationExternal = 1
	deviceCUDA       = 1
)

func (m *Method) decodeValues(table *pte.Method, arenas []int64) (err error) {
	m.Values = make([]Value, table.ValuesLength())
	var item pte.Value
	for i := range m.Values {
		table.Values(&item, i)
		if m.Values[i], err = decodeValue(&item, arenas); err != nil {
			return fmt.Errorf("value %d: %w", i, err)
		}
	}
	return nil
}

func (m *Method) checkLists() error {
	for i := range m.Values {
		if err := m.checkItems(&m.Values[i]); err != nil {
			return fmt.Errorf("value %d: %w", i, err)
		}
	}
	return nil
}

func decodeValue(item *pte.Value, arenas []int64) (value Value, err error) {
	var table flatbuffers.Table
	item.Content(&table)
	switch value.Kind = Kind(item.ContentType()); value.Kind {
	case KindNull:
	case KindInt:
		value.Literal = schema.Member[pte.Int](table).Value()
	case KindBool:
		value.Literal = schema.Member[pte.Bool](table).Value()
	case KindDouble:
		value.Literal = schema.Member[pte.Double](table).Value()
	case KindString:
		value.Literal = string(schema.Member[pte.String](table).Value())
	case KindDoubleList:
		list := schema.Member[pte.DoubleList](table)
		value.Literal = schema.Collect(list.ItemsLength(), list.Items)
	case KindBoolList:
		list := schema.Member[pte.BoolList](table)
		value.Literal = schema.Collect(list.ItemsLength(), list.Items)
	case KindIntList:
		list := schema.Member[pte.IntList](table)
		value.Items = schema.Ints(list.ItemsLength(), list.Items)
	case KindTensorList, KindOptionalTensorList:
		list := schema.Member[pte.TensorList](table)
		value.Items = schema.Ints(list.ItemsLength(), list.Items)
	case KindTensor:
		value.Tensor, err = decodeTensor(schema.Member[pte.Tensor](table), arenas)
	}
	return value, err
}

func (m *Method) checkItems(list *Value) error {
	optional, want := list.Kind == KindOptionalTensorList, KindTensor
	if list.Kind == KindIntList {
		want = KindInt
	}
	for position, index := range list.Items {
		if optional && index == NoValue {
			continue
		}
		if index < 0 || index >= len(m.Values) {
			return fmt.Errorf("item %d names value %d of %d", position, index, len(m.Values))
		}
		if kind := m.Values[index].Kind; optional && kind == KindNull {
			list.Items[position] = NoValue
		} else if kind != want {
			return fmt.Errorf("item %d of this %v is %v", position, list.Kind, kind)
		}
	}
	return nil
}

func decodeTensor(table *pte.Tensor, arenas []int64) (*Tensor, error) {
	layout, err := schema.Layout(table)
	if err != nil {
		return nil, err
	}
	t := &Tensor{
		Layout: layout, dataIndex: int(table.DataIndex()), Device: "cpu",
		Dynamic: table.Dynamism() != 0, Unbounded: table.Dynamism() == dynamicUnbound,
	}
	if extra := table.Extra(nil); extra != nil {
		t.Name, t.External = string(extra.Name()), extra.Location() == locationExternal
		if extra.Device() == deviceCUDA {
			t.Device = fmt.Sprintf("cuda:%d", extra.DeviceIndex())
		}
	}
	switch {
	case len(t.Name) > MaxName:
		return nil, checkNames(t.Name)
	case table.StorageOffset() != 0:
		return nil, fmt.Errorf("storage offset %d is not supported", table.StorageOffset())
	case t.External && t.Name == "":
		return nil, errors.New("an external tensor has no name")
	case !t.Dynamic && t.Bytes() > MaxMemory:
		return nil, fmt.Errorf("%v is past the limit of %d bytes of memory", t.Layout, int64(MaxMemory))
	}
	if place := table.Allocation(nil); place != nil {
		if t.Address, err = addressOf(place, t.Bytes(), arenas); err != nil {
			return nil, fmt.Errorf("%v: %w", t.Layout, err)
		}
	}
	return t, nil
}

// addressOf checks that so many bytes fit at a place.
func addressOf(place *pte.Allocation, size int64, arenas []int64) (Address, error) {
	arena, offset := int(place.Arena()), int64(place.OffsetHigh())<<32|int64(place.OffsetLow())
	if arena == 0 || arena >= len(arenas) {
		return Address{}, fmt.Errorf("it names arena %d of %d", arena, max(len(arenas)-1, 0))
	}
	if offset < 0 || size > arenas[arena]-offset {
		return Address{}, fmt.Errorf("at offset %d it overruns an arena of %d bytes", offset, arenas[arena])
	}
	return Address{arena, offset}, nil
}
