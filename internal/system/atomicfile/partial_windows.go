package atomicfile

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/windows"
)

// publishTime covers the moment between closing a file and renaming it.
const publishTime = time.Minute

// claim has nothing to do, since Windows does not delete an open file.
func claim(*os.File) bool { return true }

func removeIfAbandoned(path string) {
	if info, err := os.Stat(path); err == nil && time.Since(info.ModTime()) > publishTime {
		removeIfUnclaimed(path)
	}
}

func removeIfUnclaimed(path string) { _ = os.Remove(path) }

// lockFolder waits for its turn to move files in a folder. The turn is a file that only one handle may hold, and that
// the system deletes with that handle.
func lockFolder(folder string) (unlock func()) {
	const pause, unshared = 5 * time.Millisecond, 0
	name, err := windows.UTF16PtrFromString(filepath.Join(folder, partialPrefix+"turn"))
	if err != nil {
		return func() {}
	}
	for {
		handle, err := windows.CreateFile(name, windows.GENERIC_WRITE, unshared, nil, windows.OPEN_ALWAYS,
			windows.FILE_FLAG_DELETE_ON_CLOSE, 0)
		if err == nil {
			return func() { _ = windows.CloseHandle(handle) }
		}
		if !errors.Is(err, windows.ERROR_SHARING_VIOLATION) {
			return func() {}
		}
		time.Sleep(pause)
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
	// Only a later save of the same target removes a file of this name, so a kill between the two moves loses nothing.
	folder, name := filepath.Split(target)
	aside := fmt.Sprintf("%s%s%x.old", folder, partialPrefix, sha256.Sum256([]byte(name)))
	if refusal := os.Rename(source, target); refusal != nil {
		if info, err := os.Lstat(target); err != nil || !info.Mode().IsRegular() {
			return refusal
		}
		if err := os.Rename(target, aside); err != nil {
			return fmt.Errorf("%w (is it open in another program?)", errors.Unwrap(err))
		}
		if err := os.Rename(source, target); err != nil {
			return errors.Join(err, os.Rename(aside, target))
		}
	}
	if os.Remove(aside) != nil {
		// If it is there, it is still mapped. A later save takes it for abandoned.
		_ = os.Rename(aside, folder+partialPrefix+rand.Text()+partialSuffix)
	}
	return nil
}
