package guard

import (
	"fmt"
	"os"
	"strings"
	"sync"

	"executorch_go/internal/system"
)

type mapping struct {
	path       string
	start, end uintptr
}

func (m *mapping) holds(address uintptr) bool { return m.start <= address && address < m.end }

// registered has a key of type *mapping for each file that this process's loaders have mapped.
var registered sync.Map

// Register lets a fault in some bytes be traced to their file. Call forget before they are unmapped.
func Register(path string, data []byte) (forget func()) {
	start := system.AddressOf(data)
	m := &mapping{path: path, start: start, end: start + uintptr(len(data))}
	registered.Store(m, nil)
	return func() { registered.Delete(m) }
}

func fileAt(address uintptr) (path string, isInFile bool) {
	for key := range registered.Range {
		if m := key.(*mapping); m.holds(address) {
			return m.path, true
		}
	}
	// A caller's buffer or tensor may be a mapping too. Only Linux has this list of them.
	listing, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(listing)) {
		if m, isFile := readableFileIn(line); isFile && m.holds(address) {
			return m.path, true
		}
	}
	return "", false
}

// readableFileIn parses a line of /proc/self/maps. Its path comes last, and is the only field with a slash.
func readableFileIn(line string) (m mapping, isFile bool) {
	var permissions string
	_, err := fmt.Sscanf(line, "%x-%x %s", &m.start, &m.end, &permissions)
	_, path, hasPath := strings.Cut(strings.TrimSuffix(line, "\n"), " /")
	m.path = "/" + path
	return m, err == nil && hasPath && strings.HasPrefix(permissions, "r")
}
