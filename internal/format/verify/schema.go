package verify

import (
	"regexp"
	"strings"
)

// Schema tells the verifier which slots hold what. It is read from the .fbs source that the accessors
// are generated from, so the two cannot disagree.
type Schema struct{ tables map[string]*table }

type table struct {
	fields []field
}

type field struct {
	name   string
	slot   int
	vector bool
	// Exactly one of these describes the field, or a vector's element.
	width   int
	text    bool
	table   *table
	members []*table
}

var (
	tablePattern = regexp.MustCompile(`(?m)^table (\w+) \{([^}]*)\}`)
	unionPattern = regexp.MustCompile(`(?m)^union (\w+) \{([^}]*)\}`)
	fieldPattern = regexp.MustCompile(`(\w+): (\[?)(\w+)([^;]*);`)
	scalarWidths = map[string]int{"bool": 1, "byte": 1, "ubyte": 1, "int": 4, "uint": 4, "long": 8, "ulong": 8, "double": 8}
)

// Parse reads one of our schemas, which use only tables, unions, strings, vectors and scalars.
func Parse(source string) *Schema {
	declarations := tablePattern.FindAllStringSubmatch(source, -1)
	tables := map[string]*table{}
	for _, declaration := range declarations {
		tables[declaration[1]] = &table{}
	}
	unions := map[string][]*table{}
	for _, declaration := range unionPattern.FindAllStringSubmatch(source, -1) {
		for member := range strings.SplitSeq(declaration[2], ",") {
			unions[declaration[1]] = append(unions[declaration[1]], tables[strings.TrimSpace(member)])
		}
	}
	for _, declaration := range declarations {
		owner, slot := tables[declaration[1]], 0
		for _, parts := range fieldPattern.FindAllStringSubmatch(declaration[2], -1) {
			kind := parts[3]
			if unions[kind] != nil {
				slot++ // the tag comes first
			}
			if !strings.Contains(parts[4], "deprecated") {
				owner.fields = append(owner.fields, field{
					name: parts[1], slot: slot, vector: parts[2] != "",
					width: scalarWidths[kind], text: kind == "string", table: tables[kind], members: unions[kind],
				})
			}
			slot++
		}
	}
	return &Schema{tables: tables}
}
