package atomicfile

import (
	"crypto/rand"
	"io/fs"
	"os"
	"strings"

	"executorch_go/internal/paths"
)

const (
	partialPrefix = ".executorch_go-"
	partialSuffix = ".partial"

	regularFile fs.FileMode = 0
)

// createClaimed returns a new file that other saves leave alone until it is closed, or its process dies.
func createClaimed(folder, suffix string) (*os.File, error) {
	for {
		path := paths.In(folder, partialPrefix+rand.Text()+suffix)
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

// hiddenIn lists what saves keep in a folder under names of one ending.
func hiddenIn(folder, suffix string, kind fs.FileMode) (found []string) {
	entries, _ := os.ReadDir(folder) // a folder that cannot be read has nothing to clear
	for _, entry := range entries {
		name := entry.Name()
		if strings.HasPrefix(name, partialPrefix) && strings.HasSuffix(name, suffix) && entry.Type() == kind {
			found = append(found, paths.In(folder, name))
		}
	}
	return found
}

// removeAbandoned clears what killed saves left in a folder, whatever their targets were. It does its best.
func removeAbandoned(folder string) {
	for _, path := range hiddenIn(folder, partialSuffix, regularFile) {
		removeIfAbandoned(path)
	}
	_ = Recover(folder) // reading the folder, or publishing in it, reports that
}

// removeTree does its best. It follows no link. Wine 8 lacks the call that os.RemoveAll uses.
func removeTree(path string) {
	if isPlainFolder(path) {
		children, _ := os.ReadDir(path)
		for _, child := range children {
			removeTree(paths.In(path, child.Name()))
		}
	}
	_ = os.Remove(path)
}

func isPlainFolder(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode().Type() == fs.ModeDir
}

// isPresent is true of a link that dangles too.
func isPresent(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
