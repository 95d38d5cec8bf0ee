// Package atomicfile writes a file beside its target, syncs it and renames it.
package atomicfile

import (
	"io"
	"os"
	"path/filepath"

	"executorch_go/fault"
)

// Write replaces the file at path, or the file that a link there points to, with what write produces.
func Write(path string, write func(io.Writer) error) error {
	target := path
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		target = resolved
	}
	if info, err := os.Stat(target); err == nil && !info.Mode().IsRegular() {
		return fault.AccessFailed.Errorf("cannot save %q: it is a folder or a device, not a file", path)
	}
	err := replace(target, write)
	if err == nil {
		return nil
	}
	code := fault.CodeOf(err)
	if code == fault.Internal {
		code = fault.AccessFailed
	}
	return code.Errorf("cannot save %q: %w", path, err)
}
