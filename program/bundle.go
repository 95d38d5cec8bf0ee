package program

import (
	"fmt"

	flatbuffers "github.com/google/flatbuffers/go"

	"executorch_go/fault"
	"executorch_go/internal/format/container"
	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/schema/bpte"
	"executorch_go/internal/format/verify"
	"executorch_go/loader"
)

const newestBundleVersion = 2

var bpteSchema = verify.Parse(schema.BPTE)

// Bundle is a verified .bpte: a program with test cases.
type Bundle struct {
	Program *Program
	Cases   []TestCase
}

// TestCase is one call and its expected results. Its tensors are constants.
type TestCase struct {
	Method           string
	Inputs, Expected []Value
}

// OpenBundle verifies a .bpte and the program in it.
func OpenBundle(source loader.Loader) (*Bundle, error) {
	file, bundle := loader.Whole(source), &Bundle{}
	var inner loader.Range
	_, err := container.Expect(file, container.Bundle)
	if err == nil {
		err = container.Decode(file, uint64(min(file.Size, verify.MaxBytes)), func(data []byte) (err error) {
			if err := checkVersion(data, newestBundleVersion); err != nil {
				return err
			}
			if err := bpteSchema.Verify(data, "Bundle"); err != nil {
				return fmt.Errorf("it is damaged or truncated: %w", err)
			}
			root := bpte.GetRootAsBundle(data, 0)
			inner, _ = file.Part(uint64(schema.OffsetIn(data, root.ProgramBytes())), uint64(root.ProgramLength()))
			bundle.Cases, err = decodeCases(file, root)
			return err
		})
	}
	if err == nil {
		bundle.Program, err = open(inner)
	}
	if err != nil {
		return nil, container.Refuse(fault.InvalidProgram, file, container.Bundle, err)
	}
	return bundle, nil
}

func decodeCases(file loader.Range, root *bpte.Bundle) (cases []TestCase, err error) {
	var suite bpte.Suite
	var table bpte.TestCase
	for s := range root.SuitesLength() {
		root.Suites(&suite, s)
		method := string(suite.Method())
		if err := checkNames(method); err != nil {
			return nil, err
		}
		for c := range suite.CasesLength() {
			suite.Cases(&table, c)
			testCase := TestCase{Method: method}
			if testCase.Inputs, err = decodeBundled(file, table.InputsLength(), table.Inputs); err == nil {
				testCase.Expected, err = decodeBundled(file, table.ExpectedLength(), table.Expected)
			}
			if err != nil {
				return nil, fmt.Errorf("test case %d of method %q: %w", c, method, err)
			}
			cases = append(cases, testCase)
		}
	}
	return cases, nil
}

func decodeBundled(file loader.Range, count int, get func(*bpte.Value, int) bool) ([]Value, error) {
	values := make([]Value, count)
	var item bpte.Value
	var table flatbuffers.Table
	for i := range values {
		get(&item, i)
		item.Content(&table)
		switch item.ContentType() {
		case bpte.ContentInt:
			values[i] = Value{Kind: KindInt, Literal: schema.Member[bpte.Int](table).Value()}
		case bpte.ContentBool:
			values[i] = Value{Kind: KindBool, Literal: schema.Member[bpte.Bool](table).Value()}
		case bpte.ContentDouble:
			values[i] = Value{Kind: KindDouble, Literal: schema.Member[bpte.Double](table).Value()}
		default:
			stored := schema.Member[bpte.Tensor](table)
			layout, err := schema.Layout(stored)
			if err != nil {
				return nil, err
			}
			if layout.Bytes() > int64(stored.DataLength()) {
				return nil, fmt.Errorf("%v has only %d bytes", layout, stored.DataLength())
			}
			data, _ := file.Part(uint64(schema.OffsetIn(table.Bytes, stored.DataBytes())), uint64(layout.Bytes()))
			values[i] = Value{Kind: KindTensor, Tensor: &Tensor{Layout: layout, Stored: data}}
		}
	}
	return values, nil
}
