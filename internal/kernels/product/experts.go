package product

import (
	"fmt"
	"strings"

	"executorch_go/internal/system/generic"
)

// ExpertsName is the name in a plan of the kernel that multiplies each token by its own experts' frozen matrices.
const ExpertsName = "experts"

// Experts is the settings of that kernel. The runner gathers each expert's tokens, and gives those to a Kernel.
//
// Its arguments are x, the choices, a list of parts and a list of their scales, which only packed parts have. The rows
// of the parts, one after another, are those of all the matrices. There is one part, or the same number for each expert.
type Experts struct {
	// Shape is the number of experts, and the rows and the columns of each one's matrix.
	Shape      []int64 `json:"shape"`
	Transposed bool    `json:"transposed"`
	// Sums means that the results of a token's choices are added up.
	Sums bool `json:"sums"`
	// ProductOf has, for each part, its position among Products.
	Products  []Kernel `json:"products"`
	ProductOf []int    `json:"product_of"`
}

func (e *Experts) String() string {
	products := generic.Map(e.Products, func(k Kernel) string { return k.String() })
	return fmt.Sprintf("%d in %d parts; %s", e.Shape[0], len(e.ProductOf), strings.Join(products, " and "))
}
