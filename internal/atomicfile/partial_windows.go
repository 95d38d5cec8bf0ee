package atomicfile

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"
)

// publishTime covers the moment between closing a file and renaming it.
const publishTime = time.Minute

// claim has nothing to do, since Windows does not delete an open file.
func claim(*os.File) bool { return true }

func removeIfAbandoned(path string) {
	if info, err := os.Stat(path); err == nil && time.Since(info.ModTime()) > publishTime {
		_ = os.Remove(path)
	}
}

func publish(file *os.File, target string) error {
	if err := file.Close(); err != nil {
		return err
	}
	return Rename(file.Name(), target)
}

// Rename is os.Rename for a target that may be loaded. Windows does not replace such a file, but lets it move aside.
func Rename(source, target string) error {
	refusal := os.Rename(source, target)
	if refusal == nil {
		return nil
	}
	if info, err := os.Lstat(target); err != nil || !info.Mode().IsRegular() {
		return refusal
	}
	// No save removes a file of this name, so a kill between the two moves loses nothing.
	hidden := filepath.Join(filepath.Dir(target), partialPrefix+rand.Text())
	aside := hidden + ".old"
	if err := os.Rename(target, aside); err != nil {
		return fmt.Errorf("%w (is it open in another program?)", errors.Unwrap(err))
	}
	if err := os.Rename(source, target); err != nil {
		return errors.Join(err, os.Rename(aside, target))
	}
	if os.Remove(aside) != nil {
		// It is still mapped. A later save takes it for abandoned.
		_ = os.Rename(aside, hidden+partialSuffix)
	}
	return nil
}
