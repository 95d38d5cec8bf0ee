package atomicfile

import (
	"crypto/rand"
	"io/fs"
	"os"
	"strings"

	"executorch_go/internal/system/paths"
)

const (
	partialPrefix = ".executorch_go-"
	partialSuffix = ".partial"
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

// hiddenFiles are the paths of what saves keep in a folder.
type hiddenFiles struct{ partials, claims, drafts []string }

func hiddenIn(folder string) (found hiddenFiles) {
	entries, _ := os.ReadDir(folder) // a folder that cannot be read has nothing to clear
	for _, entry := range entries {
		name := entry.Name()
		if !strings.HasPrefix(name, partialPrefix) {
			continue
		}
		switch path, kind := paths.In(folder, name), entry.Type(); {
		case kind.IsRegular() && strings.HasSuffix(name, partialSuffix):
			found.partials = append(found.partials, path)
		case kind.IsRegular() && strings.HasSuffix(name, claimSuffix):
			found.claims = append(found.claims, path)
		case kind == fs.ModeDir && strings.HasSuffix(name, draftSuffix):
			found.drafts = append(found.drafts, path)
		}
	}
	return found
}

// removeAbandoned clears what killed saves left in a folder, whatever their targets were. It does its best.
func removeAbandoned(folder string) {
	found := hiddenIn(folder)
	for _, path := range found.partials {
		removeIfAbandoned(path)
	}
	_ = recoverIfDrafted(folder, found) // reading the folder, or publishing in it, reports that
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
