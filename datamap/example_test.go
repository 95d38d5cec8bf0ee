package datamap_test

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"executorch_go/datamap"
	"executorch_go/loader"
	"executorch_go/tensor"
)

// A store writes a .ptd, and a map reads it back.
func Example() {
	store, err := datamap.NewStore(64)
	if err != nil {
		log.Fatal(err)
	}
	layout := tensor.Contiguous(tensor.Uint8, 2, 2)
	item := datamap.Item{Key: "mask", Layout: &layout, Data: bytes.NewReader([]byte{1, 0, 1, 1}), Size: layout.Bytes()}
	if err := store.Add(item); err != nil {
		log.Fatal(err)
	}
	var file bytes.Buffer
	if err := store.WritePTD(context.Background(), &file); err != nil {
		log.Fatal(err)
	}

	data, err := datamap.Open(loader.FromBytes("masks.ptd", file.Bytes()))
	if err != nil {
		log.Fatal(err)
	}
	for _, entry := range data.Entries() {
		contents := make([]byte, entry.Data.Size)
		if err := data.LoadInto(entry.Key, contents); err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%s %v %d\n", entry.Key, entry.Layout, contents)
	}
	// Output: mask uint8[2, 2] [1 0 1 1]
}
