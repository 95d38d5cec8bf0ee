package fault_test

import (
	"errors"
	"fmt"

	"executorch_go/fault"
)

func ExampleCodeOf() {
	err := fmt.Errorf("loading the base: %w", fault.NotFound.Errorf("no key %q", "bias"))
	fmt.Println(err)
	fmt.Println(errors.Is(err, fault.NotFound))
	fmt.Printf("%#x\n", int(fault.CodeOf(err)))
	// Output:
	// loading the base: no key "bias"
	// true
	// 0x20
}
