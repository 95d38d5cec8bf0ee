// Package schema holds the FlatBuffers schemas. `make schemas` turns each into the package of its name.
package schema

import _ "embed"

// The sources of the schemas that are read from files, for package verify.
var (
	//go:embed pte.fbs
	PTE string
	//go:embed ptd.fbs
	PTD string
	//go:embed bpte.fbs
	BPTE string
	//go:embed xnn.fbs
	XNN string
)

// LegacySegmentsSlot is the slot in which only the root of a .ptd file from release 0.6 has a field.
const LegacySegmentsSlot = 3
