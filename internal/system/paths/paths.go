// Package paths looks at paths as users give them.
package paths

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"executorch_go/fault"
	"executorch_go/internal/system"
	"executorch_go/loader"
)

// In names a file in a folder. filepath.Join would drop "link/..", which need not lead back.
func In(folder, name string) string {
	if folder == "" || os.IsPathSeparator(folder[len(folder)-1]) {
		return folder + name
	}
	return folder + string(filepath.Separator) + name
}

// Exists follows links.
func Exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// IsFolder follows links.
func IsFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// Cause is an error without the path, for a message that names that itself.
func Cause(err error) error {
	if failure, isAboutPath := errors.AsType[*fs.PathError](err); isAboutPath {
		return failure.Err
	}
	return err
}

// ReadSmall reads a regular file of up to limit bytes.
func ReadSmall(path string, limit int64) ([]byte, error) {
	file, err := loader.OpenFile(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if file.Size() > limit {
		return nil, fault.InvalidExternalData.Errorf("%s has %d bytes, past the limit of %d", system.Quote(path), file.Size(), limit)
	}
	text := make([]byte, file.Size())
	return text, file.LoadInto(0, text)
}
