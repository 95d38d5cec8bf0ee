package program_test

import (
	"fmt"
	"log"

	"executorch_go/loader"
	"executorch_go/program"
)

func ExampleOpen() {
	file, err := loader.OpenMmap("../tests/data/programs/train_external_mutable/model.pte", loader.NoLock)
	if err != nil {
		log.Fatal(err)
	}
	pte, err := program.Open(file)
	if err != nil {
		log.Fatal(err)
	}
	forward, err := pte.Method("forward")
	if err != nil {
		log.Fatal(err)
	}
	for position, name := range forward.Training.Parameters {
		fmt.Println(name, forward.Values[forward.Parameter(position)].Tensor.Layout)
	}
	if err := file.Close(); err != nil {
		log.Fatal(err)
	}
	// Output:
	// net.0.weight float32[8, 4]
	// net.0.bias float32[8]
	// net.2.weight float32[3, 8]
	// net.2.bias float32[3]
}
