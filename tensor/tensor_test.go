package tensor

import (
	"io"
	"slices"
	"testing"
)

func TestStridesAndEquality(t *testing.T) {
	channelsLast := Layout{Float32, []int64{2, 3, 4, 5}, []int{0, 2, 3, 1}}
	if !slices.Equal(channelsLast.Strides(), []int64{60, 1, 15, 3}) || channelsLast.Equal(Contiguous(Float32, 2, 3, 4, 5)) {
		t.Errorf("%v has strides %v", channelsLast, channelsLast.Strides())
	}
	if !(Layout{Float32, []int64{2, 1, 4}, []int{1, 0, 2}}).Equal(Contiguous(Float32, 2, 1, 4)) {
		t.Error("the place of a dimension of size 1 matters")
	}
}

func TestStridedReadsFromAnyOffset(t *testing.T) {
	// Two-byte elements: the columns run backwards, and the middle dimension repeats.
	view := Strided{Layout: Contiguous(Float16, 2, 2, 2), Memory: []byte("aAbB..cCdD"), Origin: 2, ByteStrides: []int64{6, 0, -2}}
	const want = "bBaAbBaAdDcCdDcC"
	for offset := range int64(len(want)) {
		if got, err := io.ReadAll(io.NewSectionReader(view, offset, 5)); err != nil || string(got) != want[offset:min(offset+5, 16)] {
			t.Errorf("at %d: %q, %v", offset, got, err)
		}
	}
}
