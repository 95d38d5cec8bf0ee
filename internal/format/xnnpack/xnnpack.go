// Package xnnpack reads which named data the blob of an XNNPACK delegate needs.
package xnnpack

import (
	"encoding/binary"
	"errors"
	"fmt"

	"executorch_go/internal/format/container"
	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/schema/xnn"
	"executorch_go/internal/format/verify"
	"executorch_go/loader"
)

// Backend is the name under which a program delegates to XNNPACK.
const Backend = "XnnpackBackend"

// The header has these offsets. Blobs without one are older than named data.
const (
	magic                        = "XH00"
	magicAt                      = 4
	graphOffsetAt, graphSizeAt   = 10, 14
	inlineOffsetAt, inlineSizeAt = 18, 22
	headerLength                 = 30
)

var graphSchema = verify.Parse(schema.XNN)

// Need is a key that XNNPACK looks up. It reads Size bytes there, however many there are.
type Need struct {
	Key  string
	Size uint64
}

// Needs lists the keys of a blob in its own order, perhaps with repeats.
func Needs(blob loader.Range) ([]Need, error) {
	var header [headerLength]byte
	if _, err := blob.ReadAt(header[:min(headerLength, blob.Size)], 0); err != nil {
		return nil, err
	}
	if string(header[magicAt:magicAt+len(magic)]) != magic {
		return nil, nil
	}
	short := func(at int) uint64 { return uint64(binary.LittleEndian.Uint32(header[at:])) }
	graph, hasGraph := blob.Part(short(graphOffsetAt), short(graphSizeAt))
	inlineSize := binary.LittleEndian.Uint64(header[inlineSizeAt:])
	inline, hasInline := blob.Part(short(inlineOffsetAt), inlineSize)
	if !hasGraph || !hasInline && inlineSize > 0 {
		return nil, errors.New("its header points outside it")
	}
	var needs []Need
	err := container.Decode(graph, uint64(graph.Size), func(data []byte) (err error) {
		needs, err = decode(data, inline)
		return err
	})
	return needs, err
}

func decode(data []byte, inline loader.Range) (needs []Need, err error) {
	if err := graphSchema.Verify(data, "Graph"); err != nil {
		return nil, err
	}
	graph := xnn.GetRootAsGraph(data, 0)
	var constant xnn.Constant
	for i := range graph.ConstantsLength() {
		graph.Constants(&constant, i)
		if key := constant.Key(); len(key) > 0 {
			needs = append(needs, Need{Key: string(key), Size: constant.Size()})
		} else if _, fits := inline.Part(constant.Offset(), constant.Size()); !fits {
			return nil, fmt.Errorf("constant %d lies outside it", i)
		}
	}
	return needs, nil
}
