// Package atomicfile writes a file beside its target, syncs it and renames it. A Draft does so for several files that
// belong together.
//
// The libraries for this build the temporary name from the target's, which fails for a long name, and cannot tell
// what a killed process left behind from a save that is still running.
package atomicfile

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"executorch_go/fault"
)

// maxLinks is how many symbolic links in a row Linux follows.
const maxLinks = 40

// Write replaces the file at path, or the file that a link there points to, with what write produces.
func Write(path string, write func(io.Writer) error) error {
	return explained(path, replace(path, write))
}

func explained(path string, err error) error {
	if err == nil {
		return nil
	}
	code := fault.CodeOf(err)
	if code == fault.Internal {
		code = fault.AccessFailed
	}
	// The name of the partial file means nothing to the user.
	if failure, ok := err.(*fs.PathError); ok { //nolint:errorlint // a wrapped one is about another file
		err = failure.Err
	}
	return code.Errorf("cannot save %q: %w", path, err)
}

func replace(path string, write func(io.Writer) error) error {
	target, err := followLinks(path)
	if err != nil {
		return err
	}
	old, err := os.Stat(target)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if old != nil && !old.Mode().IsRegular() {
		return errors.New("it is a folder or a device, not a file")
	}

	folder := filepath.Dir(target)
	removeAbandoned(folder)
	file, err := createClaimed(folder, partialSuffix)
	if err != nil {
		return err
	}
	defer discard(file)
	if old != nil {
		// Some file systems have no permissions to keep.
		_ = file.Chmod(old.Mode().Perm())
	}
	if err := write(file); err != nil {
		return err
	}
	if err := file.Sync(); err != nil {
		return err
	}
	return publish(file, target)
}

// followLinks is filepath.EvalSymlinks for a path whose last part, or the target of that, need not exist.
func followLinks(path string) (string, error) {
	for range maxLinks {
		folder, name := filepath.Split(path)
		folder, err := filepath.EvalSymlinks(folder + ".")
		if err != nil {
			return "", err
		}
		path = filepath.Join(folder, name)
		destination, err := os.Readlink(path)
		if err != nil {
			return path, nil //nolint:nilerr // it is not a link
		}
		if !filepath.IsAbs(destination) {
			// Join would drop "link/..", which need not lead back.
			destination = folder + string(filepath.Separator) + destination
		}
		path = destination
	}
	return "", errors.New("its symbolic links form a loop")
}
