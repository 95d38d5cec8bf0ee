package program

import (
	"encoding/binary"
	"fmt"

	"executorch_go/fault"
	"executorch_go/internal/format/container"
	"executorch_go/internal/format/schema"
	"executorch_go/internal/format/schema/pte"
	"executorch_go/internal/format/verify"
	"executorch_go/internal/format/xnnpack"
	"executorch_go/loader"
)

const (
	headerMagic = "eh00"
	// Releases before 1.0 wrote the short header, which lacks the size of the segment area.
	shortHeader, fullHeader = 24, 32
	// newestVersion is raised by the exporter when older readers would misread a file.
	newestVersion = 0
)

var pteSchema = verify.Parse(schema.PTE)

// Open verifies a whole .pte and reads its methods. It reads no weights.
func Open(source loader.Loader) (*Program, error) { return open(loader.Whole(source)) }

func open(file loader.Range) (*Program, error) {
	program := &Program{File: file, byName: map[string]*Method{}}
	tablesSize, base, err := readHeader(file)
	if err == nil {
		err = container.Decode(file, tablesSize, func(data []byte) error { return program.decode(data, base) })
	}
	if err != nil {
		return nil, container.Refuse(fault.InvalidProgram, file, container.Program, err)
	}
	return program, nil
}

// readHeader returns the length of the FlatBuffer and where the segments start, which is 0 if there are none.
func readHeader(file loader.Range) (tablesSize, base uint64, err error) {
	head, err := container.Expect(file, container.Program)
	if err != nil {
		return 0, 0, err
	}
	if string(head[8:12]) != headerMagic {
		return uint64(min(file.Size, verify.MaxBytes)), 0, nil
	}
	if err := container.Cover(file, 8, shortHeader); err != nil {
		return 0, 0, err
	}
	length := binary.LittleEndian.Uint32(head[12:])
	if length < shortHeader {
		return 0, 0, fmt.Errorf("its header has %d bytes, under the least of %d", length, shortHeader)
	}
	tablesSize, base = binary.LittleEndian.Uint64(head[16:]), binary.LittleEndian.Uint64(head[24:])
	if length >= fullHeader && base != 0 {
		err = container.Cover(file, base, binary.LittleEndian.Uint64(head[32:]))
	}
	return tablesSize, base, err
}

func (p *Program) decode(data []byte, base uint64) error {
	if err := checkVersion(data, newestVersion); err != nil {
		return err
	}
	if err := pteSchema.Verify(data, "Program"); err != nil {
		return fmt.Errorf("it is damaged or truncated: %w", err)
	}
	root := pte.GetRootAsProgram(data, 0)
	stored, err := readStorage(p.File, data, root, base)
	if err != nil {
		return err
	}
	p.NamedData = stored.named
	blobs := blobReader{stored: stored, needs: map[[2]int64][]xnnpack.Need{}, unread: p.File.Size}
	var table pte.Method
	for i := range root.MethodsLength() {
		root.Methods(&table, i)
		method, err := decodeMethod(&table)
		if err == nil {
			method.DelegateData, err = stored.delegateData(&table)
		}
		if err == nil {
			method.Blobs, err = blobs.externalBlobs(method)
		}
		if err != nil {
			return fmt.Errorf("method %.200q: %w", table.Name(), err)
		}
		if p.byName[method.Name] != nil {
			return fmt.Errorf("it has two methods named %q", method.Name)
		}
		p.Methods, p.byName[method.Name] = append(p.Methods, method), method
	}
	if err := stored.locate(p.Methods); err != nil {
		return err
	}
	for _, method := range p.Methods {
		if method.Training, err = p.trainingLayout(method); err != nil {
			return fmt.Errorf("method %q: %w", method.Name, err)
		}
	}
	return markSharedArena(p.Methods)
}

// checkVersion comes before verification, since a newer file need not fit our schema.
func checkVersion(data []byte, newest uint32) error {
	if version := verify.RootVersion(data); version > newest {
		return fmt.Errorf("it has schema version %d, and the newest that this release reads is version %d; "+
			"upgrade executorch_go", version, newest)
	}
	return nil
}
