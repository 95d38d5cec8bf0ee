package onednn

import (
	"bufio"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"io"
)

// The longest of torch's names has some thousands of bytes.
const bufferBytes = 1 << 20

// symbolsIn gives some defined symbols of a 64-bit library. Package elf would hold all of torch's, which take 200 MB.
func symbolsIn(library *elf.File, isWanted func(name []byte) bool) (found []elf.Symbol, err error) {
	table := library.SectionByType(elf.SHT_SYMTAB)
	if table == nil || library.Class != elf.ELFCLASS64 {
		return nil, nil
	}
	names, err := namesIn(library.Sections[table.Link].Open(), isWanted)
	if err != nil {
		return nil, err
	}
	entries, entry := bufio.NewReaderSize(table.Open(), bufferBytes), make([]byte, elf.Sym64Size)
	for range table.Size / elf.Sym64Size {
		if _, err := io.ReadFull(entries, entry); err != nil {
			return nil, err
		}
		// An entry starts with the offset of its name.
		name, isNamed := names[library.ByteOrder.Uint32(entry)]
		if !isNamed {
			continue
		}
		var symbol elf.Sym64
		if _, err := binary.Decode(entry, library.ByteOrder, &symbol); err != nil {
			return nil, err
		}
		if elf.SectionIndex(symbol.Shndx) != elf.SHN_UNDEF {
			found = append(found, elf.Symbol{Name: name, Info: symbol.Info, Value: symbol.Value})
		}
	}
	return found, nil
}

// namesIn gives some names of a string table, by their offsets.
func namesIn(table io.Reader, isWanted func(name []byte) bool) (map[uint32]string, error) {
	names, reader := map[uint32]string{}, bufio.NewReaderSize(table, bufferBytes)
	for offset := uint32(0); ; {
		ended, err := reader.ReadSlice(0)
		if errors.Is(err, io.EOF) {
			return names, nil
		} else if err != nil {
			return nil, err
		}
		if name := bytes.TrimSuffix(ended, []byte{0}); isWanted(name) {
			names[offset] = string(name)
		}
		offset += uint32(len(ended))
	}
}
