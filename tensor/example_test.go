package tensor_test

import (
	"fmt"

	"executorch_go/tensor"
)

func ExampleLayout() {
	image := tensor.Contiguous(tensor.Float32, 2, 3, 4, 5)
	fmt.Println(image.Bytes(), image.Strides())

	image.DimOrder = []int{0, 2, 3, 1} // channels last
	fmt.Println(image.Bytes(), image.Strides())
	// Output:
	// 480 [60 20 5 1]
	// 480 [60 1 15 3]
}
