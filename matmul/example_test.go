package matmul_test

import (
	"encoding/binary"
	"fmt"
	"log"

	"executorch_go/matmul"
	"executorch_go/tensor"
)

func ExampleMultiplyTransposed() {
	stored, err := binary.Append(nil, binary.LittleEndian, []float32{1, 2, 3, 4, 5, 6})
	if err != nil {
		log.Fatal(err)
	}
	weight := matmul.Weight{Data: stored, DType: tensor.Float32, Rows: 2, Columns: 3}
	x, y := []float32{1, 0, 10}, make([]float32, 2)
	if err := matmul.MultiplyTransposed(y, x, 1, weight, matmul.Goroutines(1)); err != nil {
		log.Fatal(err)
	}
	fmt.Println(y)
	// Output: [31 64]
}
