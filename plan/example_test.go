package plan_test

import (
	"fmt"
	"log"
	"os"

	"executorch_go/loader"
	"executorch_go/plan"
	"executorch_go/program"
)

func ExampleLower() {
	contents, err := os.ReadFile("../tests/data/programs/counter_state/model.pte")
	if err != nil {
		log.Fatal(err)
	}
	pte, err := program.Open(loader.FromBytes("model.pte", contents))
	if err != nil {
		log.Fatal(err)
	}
	lowered, err := plan.Lower(pte.Methods[0], plan.Options{})
	if err != nil {
		log.Fatal(err)
	}
	for _, step := range lowered.Steps {
		fmt.Printf("%s %q reads slots %v\n", step.Kind, step.Operator, step.Args)
	}
	// Output:
	// operator "aten::add.out" reads slots [0 1 4]
	// operator "aten::mul.out" reads slots [5 3]
	// dense "" reads slots [6]
	// commit "" reads slots [0 5]
}
