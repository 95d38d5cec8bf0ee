package atomicfile

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/system"
	"executorch_go/internal/system/paths"
)

// A draft is a hidden folder beside a claimed file of the same name. Once that file is gone, the draft is abandoned.
const (
	claimSuffix = ".claim"
	draftSuffix = ".draft"
)

// maxComparedBytes bounds the files that are read to see whether they have changed. Those are configurations.
const maxComparedBytes = 1 << 20

// Draft collects files that are to replace those of a folder, all or none. The folder's other files stay.
type Draft struct {
	// name is the folder as the user gave it.
	name, folder string
	claim        *os.File
	hidden       string
}

// NewDraft fails if the folder cannot be written. It need not exist, and is not created yet.
func NewDraft(folder string) (*Draft, error) {
	d := &Draft{name: folder}
	nearest, missing, err := splitAtMissing(folder)
	if err != nil {
		return nil, d.failure(err)
	}
	d.folder = filepath.Join(nearest, missing)
	removeAbandoned(nearest)
	if missing == "" {
		// A draft that began before the folder was there lies beside it.
		removeAbandoned(filepath.Dir(nearest))
	}
	if err := d.createIn(nearest); err != nil {
		return nil, d.failure(err)
	}
	return d, nil
}

// splitAtMissing resolves the part of a path that exists, and returns the rest too. It follows links that dangle.
func splitAtMissing(path string) (nearest, missing string, err error) {
	for {
		nearest, err = filepath.EvalSymlinks(path)
		if err == nil {
			nearest, err = filepath.Abs(nearest)
			return nearest, missing, err
		}
		if !errors.Is(err, fs.ErrNotExist) {
			return "", "", err
		}
		path = strings.TrimRight(filepath.FromSlash(path), string(filepath.Separator))
		if isPresent(path) {
			if path, err = followLinks(path); err != nil {
				return "", "", err
			}
			continue
		}
		parent, name := filepath.Split(path)
		if name == "" || name == "." && parent == "" {
			return "", "", err
		}
		missing = filepath.Join(name, missing)
		if path = parent; path == "" {
			path = "."
		}
	}
}

func (d *Draft) createIn(folder string) (err error) {
	if d.claim, err = createClaimed(folder, claimSuffix); err != nil {
		return err
	}
	d.hidden = strings.TrimSuffix(d.claim.Name(), claimSuffix) + draftSuffix
	if err := errors.Join(os.Mkdir(d.hidden, 0o700), os.Mkdir(d.Path(), 0o777)); err != nil {
		return errors.Join(err, d.Close())
	}
	return nil
}

// Path is the folder to write the files to. It is on the file system of their destination.
func (d *Draft) Path() string { return paths.In(d.hidden, newFiles) }

// Write adds a file.
func (d *Draft) Write(name string, write func(io.Writer) error) error {
	return explained(paths.In(d.name, name), replace(paths.In(d.Path(), name), write))
}

// Close removes what is left of the draft. If old files could not be put back, it leaves them to Recover.
func (d *Draft) Close() error {
	if !isPresent(paths.In(d.hidden, journalFile)) {
		removeTree(d.hidden)
	}
	discard(d.claim)
	return nil
}

// Publish moves the draft's files to the folder, and takes away those in remove.
//
// The file last is the first to leave and the last to arrive, so a reader that needs it never sees old files beside new
// ones. If the draft has no such file, another takes that part.
func (d *Draft) Publish(last string, remove ...string) error {
	if err := d.publish(last, remove); err != nil {
		return d.failure(err)
	}
	return nil
}

func (d *Draft) publish(last string, remove []string) error {
	if !isPresent(d.folder) {
		if err := os.MkdirAll(filepath.Dir(d.folder), 0o777); err != nil {
			return err
		}
		// Another process may have made the folder meanwhile.
		if err := os.Rename(d.Path(), d.folder); err == nil || !isPresent(d.folder) {
			return err
		}
	}
	if err := d.moveIntoFolder(); err != nil {
		return err
	}
	defer lockFolder(d.folder)()
	if err := recoverLocked(d.folder); err != nil {
		return err
	}
	return d.replaceFiles(last, remove)
}

// moveIntoFolder puts the draft where Recover looks for it.
func (d *Draft) moveIntoFolder() error {
	if filepath.Dir(d.hidden) == d.folder {
		return nil
	}
	inside := Draft{name: d.name, folder: d.folder}
	if err := inside.createIn(d.folder); err != nil {
		return err
	}
	if err := errors.Join(os.Remove(inside.Path()), os.Rename(d.Path(), inside.Path())); err != nil {
		return errors.Join(err, inside.Close())
	}
	outside := *d
	*d = inside
	return outside.Close()
}

func (d *Draft) replaceFiles(last string, remove []string) error {
	entries, err := os.ReadDir(d.Path())
	if err != nil {
		return err
	}
	var written, changed []string
	for _, entry := range entries {
		written = append(written, entry.Name())
		if !d.isUnchanged(entry.Name()) {
			changed = append(changed, entry.Name())
		}
	}
	remove = slices.DeleteFunc(slices.Clone(remove), func(name string) bool {
		return slices.Contains(written, name) || !isPresent(paths.In(d.folder, name))
	})
	if err := d.prepare(slices.Concat(changed, remove)); err != nil {
		return err
	}
	switch {
	case len(changed)+len(remove) == 0:
		return nil
	case len(changed) == 1 && len(remove) == 0:
		// Such as new weights under the same configuration. No reader sees a moment without them.
		return Rename(paths.In(d.Path(), changed[0]), paths.In(d.folder, changed[0]))
	case len(written) == 0:
		return errors.New("the draft is empty")
	case !slices.Contains(written, last):
		last = written[len(written)-1]
	}
	others := slices.DeleteFunc(changed, func(name string) bool { return name == last })
	return swap{folder: d.folder, hidden: d.hidden, Last: last, Others: others, Removed: remove}.run()
}

func (d *Draft) isUnchanged(name string) bool {
	old, err := paths.ReadSmall(paths.In(d.folder, name), maxComparedBytes)
	if err != nil {
		return false
	}
	written, err := paths.ReadSmall(paths.In(d.Path(), name), maxComparedBytes)
	return err == nil && bytes.Equal(old, written)
}

// prepare refuses to replace anything but files, and gives the new ones the permissions of the old.
func (d *Draft) prepare(names []string) error {
	for _, name := range names {
		old, err := os.Stat(paths.In(d.folder, name))
		if err != nil {
			continue
		}
		if !old.Mode().IsRegular() {
			return errors.New(system.Quote(name) + " is a folder or a device, not a file")
		}
		// Some file systems have no permissions to keep.
		_ = os.Chmod(paths.In(d.Path(), name), old.Mode().Perm())
	}
	return nil
}

// failure leaves out the hidden paths, which mean nothing to the user.
func (d *Draft) failure(err error) error {
	if link, isOfMove := errors.AsType[*os.LinkError](err); isOfMove {
		err = link.Err
	}
	return fault.AccessFailed.Errorf("cannot write to the folder %s: %w", system.Quote(d.name), paths.Cause(err))
}
