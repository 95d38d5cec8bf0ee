package vector

import (
	"bytes"
	"encoding/binary"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"executorch_go/internal/fixtures"
)

var (
	encodedLine = regexp.MustCompile(`(?m)^\t((?:LONG|WORD) .*) // (.*)$`)
	encodedWord = regexp.MustCompile(`0x([0-9a-f]+)`)
)

// The instructions that Go's assembler lacks are written as numbers, beside their form for GNU as.
func TestEncodingsAgreeWithGNU(t *testing.T) {
	for file, tools := range map[string]string{"routines_amd64.s": "x86_64-linux-gnu-", "routines_arm64.s": "aarch64-linux-gnu-"} {
		t.Run(file, func(t *testing.T) {
			if _, err := exec.LookPath(tools + "as"); err != nil {
				t.Skip(err)
			}
			lines := encodedLine.FindAllStringSubmatch(string(fixtures.Must(os.ReadFile(file))), -1)
			var source strings.Builder
			if strings.HasPrefix(tools, "aarch64") {
				source.WriteString(".arch armv8.2-a+dotprod+i8mm\n")
			}
			for _, line := range lines {
				source.WriteString(line[2] + "\n")
			}
			code := assemble(t, tools, source.String())
			for _, line := range lines {
				var ours []byte
				for _, word := range encodedWord.FindAllStringSubmatch(line[1], -1) {
					ours = append(ours, binary.LittleEndian.AppendUint64(nil, fixtures.Must(strconv.ParseUint(word[1], 16, 64)))[:len(word[1])/2]...)
				}
				if !bytes.HasPrefix(code, ours) {
					t.Fatalf("%s is %x, and not %x", line[2], code[:len(ours)], ours)
				}
				code = code[len(ours):]
			}
			if len(lines) == 0 {
				t.Error("no instruction is encoded")
			}
		})
	}
}

func assemble(t *testing.T, tools, source string) []byte {
	object := filepath.Join(t.TempDir(), "code")
	for _, command := range []*exec.Cmd{exec.Command(tools+"as", "-o", object), exec.Command(tools+"objcopy", "-O", "binary", "-j", ".text", object)} {
		command.Stdin = strings.NewReader(source)
		if output, err := command.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
	}
	return fixtures.Must(os.ReadFile(object))
}
