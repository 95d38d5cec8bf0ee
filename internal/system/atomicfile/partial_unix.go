//go:build unix

package atomicfile

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// lock is released by the system when its holder dies.
func lock(file *os.File) error { return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) }

// claim fails if another save took the file for abandoned before it was locked.
// Where the file system has no locks, nothing is ever taken for abandoned.
func claim(file *os.File) bool {
	if errors.Is(lock(file), unix.EWOULDBLOCK) {
		return false
	}
	_, err := os.Lstat(file.Name())
	return !errors.Is(err, os.ErrNotExist)
}

func removeIfAbandoned(path string) { removeIfUnclaimed(path) }

func removeIfUnclaimed(path string) {
	// NFS locks only a file that is open for writing.
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return
	}
	if lock(file) == nil {
		_ = os.Remove(path)
	}
	_ = file.Close()
}

// lockFolder waits for its turn to move files in a folder. Where the file system has no locks, there are no turns.
func lockFolder(folder string) (unlock func()) {
	handle, err := os.Open(folder)
	if err != nil {
		return func() {}
	}
	for errors.Is(unix.Flock(int(handle.Fd()), unix.LOCK_EX), unix.EINTR) {
		continue
	}
	return func() {
		// Closing would not release it if a child was forked meanwhile.
		_ = unix.Flock(int(handle.Fd()), unix.LOCK_UN)
		_ = handle.Close()
	}
}

// publish renames the file while it is still locked.
func publish(file *os.File, target string) error { return Rename(file.Name(), target) }

// Rename is os.Rename for a target that may be loaded.
func Rename(source, target string) error { return os.Rename(source, target) }
