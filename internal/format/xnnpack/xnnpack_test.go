package xnnpack

import (
	"encoding/binary"
	"slices"
	"strings"
	"testing"

	flatbuffers "github.com/google/flatbuffers/go"

	"executorch_go/internal/format/schema/xnn"
	"executorch_go/loader"
)

// blobOf has 16 inline bytes. A constant with no key starts at the first of them.
func blobOf(constants ...Need) []byte {
	b := flatbuffers.NewBuilder(0)
	var tables []flatbuffers.UOffsetT
	for _, constant := range constants {
		key := b.CreateString(constant.Key)
		xnn.ConstantStart(b)
		xnn.ConstantAddSize(b, constant.Size)
		xnn.ConstantAddKey(b, key)
		tables = append(tables, xnn.ConstantEnd(b))
	}
	list := b.CreateVectorOfTables(tables)
	xnn.GraphStart(b)
	xnn.GraphAddConstants(b, list)
	b.Finish(xnn.GraphEnd(b))
	graph := b.FinishedBytes()

	const graphAt, inlineBytes = 32, 16
	header := make([]byte, graphAt)
	copy(header[magicAt:], magic)
	binary.LittleEndian.PutUint32(header[graphOffsetAt:], graphAt)
	binary.LittleEndian.PutUint32(header[graphSizeAt:], uint32(len(graph)))
	binary.LittleEndian.PutUint32(header[inlineOffsetAt:], uint32(graphAt+len(graph)))
	binary.LittleEndian.PutUint64(header[inlineSizeAt:], inlineBytes)
	return slices.Concat(header, graph, make([]byte, inlineBytes))
}

func needsOf(blob []byte) ([]Need, error) { return Needs(loader.Whole(loader.FromBytes("blob", blob))) }

func TestOnlyKeysAreNeeds(t *testing.T) {
	needs, err := needsOf(blobOf(Need{Size: 16}, Need{Key: "w", Size: 99}))
	if err != nil || !slices.Equal(needs, []Need{{Key: "w", Size: 99}}) {
		t.Errorf("got %v, %v", needs, err)
	}
	if needs, err := needsOf([]byte("\x10\x00\x00\x00XN00")); needs != nil || err != nil {
		t.Errorf("a blob with no header gave %v, %v", needs, err)
	}
}

func TestWhatLiesOutsideIsRefused(t *testing.T) {
	if _, err := needsOf(blobOf(Need{Size: 17})); err == nil || !strings.Contains(err.Error(), "constant 0") {
		t.Errorf("got %v", err)
	}
	blob := blobOf(Need{Key: "w", Size: 1})
	for length := magicAt + len(magic); length < len(blob); length++ {
		if _, err := needsOf(blob[:length]); err == nil {
			t.Errorf("%d of %d bytes passed", length, len(blob))
		}
	}
}

func FuzzNeeds(f *testing.F) {
	f.Add(blobOf(Need{Size: 16}, Need{Key: "w", Size: 99}))
	f.Fuzz(func(t *testing.T, blob []byte) {
		needs, _ := needsOf(blob)
		if slices.ContainsFunc(needs, func(need Need) bool { return !strings.Contains(string(blob), need.Key) }) {
			t.Errorf("a key of %v is not in the blob", needs)
		}
	})
}
