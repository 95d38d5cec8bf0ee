package loader_test

import (
	"fmt"
	"log"

	"executorch_go/loader"
)

func ExampleOpenMmap() {
	file, err := loader.OpenMmap("../tests/data/formats/ours_1.ptd", loader.NoLock)
	if err != nil {
		log.Fatal(err)
	}
	identifier, err := file.Load(4, 4)
	if err != nil {
		log.Fatal(err)
	}
	if err := file.Close(); err != nil {
		log.Fatal(err)
	}
	// The mapping lasts until its last buffer is freed.
	fmt.Printf("%s\n", identifier.Bytes())
	identifier.Free()
	// Output: FT01
}

func ExampleMemory_LoadInto() {
	source := loader.FromBytes("greeting", []byte("hello, world"))
	word := make([]byte, 5)
	if err := source.LoadInto(7, word); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", word)
	// Output: world
}
