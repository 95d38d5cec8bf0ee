package atomicfile

import (
	"fmt"
	"os"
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
	if err := os.Rename(file.Name(), target); err != nil {
		return fmt.Errorf("%w (Windows does not replace a file while it is loaded)", err)
	}
	return nil
}
