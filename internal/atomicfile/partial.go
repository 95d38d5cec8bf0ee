package atomicfile

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"strings"
)

const (
	partialPrefix = ".executorch_go-"
	partialSuffix = ".partial"
)

// createPartial returns a new file that other saves leave alone until it is closed, or its process dies.
func createPartial(folder string) (*os.File, error) {
	for {
		path := filepath.Join(folder, partialPrefix+rand.Text()+partialSuffix)
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
		if err != nil {
			return nil, err
		}
		if claim(file) {
			return file, nil
		}
		discard(file)
	}
}

// discard does nothing to a file that was published.
func discard(file *os.File) {
	_ = file.Close()
	_ = os.Remove(file.Name())
}

// removeAbandoned clears what killed saves left in a folder, whatever their targets were. It does its best.
func removeAbandoned(folder string) {
	entries, _ := os.ReadDir(folder)
	for _, entry := range entries {
		name := entry.Name()
		if strings.HasPrefix(name, partialPrefix) && strings.HasSuffix(name, partialSuffix) && entry.Type().IsRegular() {
			removeIfAbandoned(filepath.Join(folder, name))
		}
	}
}
