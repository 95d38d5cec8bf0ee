package export

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"executorch_go/datamap"
	"executorch_go/fault"
	"executorch_go/internal/atomicfile"
	"executorch_go/internal/paths"
	"executorch_go/internal/quote"
	"executorch_go/loader"
)

var contents = []string{ProgramFile, AdapterFile, ConstantsFile}

// RequireReplaceable refuses a folder where an export would replace anything but an earlier one's untouched files.
// A user may well have saved trained weights over the adapter.
func RequireReplaceable(folder string) error {
	var precious []string
	var digests map[string]string
	if record, err := Read(folder); err == nil {
		digests = record.Digests
	} else if IsFolder(folder) {
		precious = append(precious, RecordFile)
	}
	for _, name := range contents {
		path := paths.In(folder, name)
		if digest, err := digestOf(path); paths.Exists(path) && (err != nil || digest != digests[name]) {
			precious = append(precious, name)
		}
	}
	if len(precious) > 0 {
		return fault.InvalidArgument.Errorf("exporting to %s would replace %s, which no export left as it is now; "+
			"choose another folder, or pass --force (force=True)", quote.Name(folder), quote.Names(precious))
	}
	return nil
}

func digestOf(path string) (string, error) {
	file, err := loader.OpenFile(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	hash := sha256.New()
	_, err = io.Copy(hash, io.NewSectionReader(loader.Whole(file), 0, file.Size()))
	return hex.EncodeToString(hash.Sum(nil)), err
}

// Draft is an export that lacks only its record.
type Draft struct {
	// Folder holds the other files. It must be on the file system of the destination.
	Folder   string
	Settings Settings
	// Keys are those that the program takes from Base.
	Base *datamap.Map
	Keys []string
}

// Publish adds the record, and moves the files to a folder, whose path must be absolute and free of links.
func (d Draft) Publish(folder string) error {
	if err := d.writeRecord(folder); err != nil {
		return err
	}
	if err := moveTo(d.Folder, folder); err != nil {
		return fault.AccessFailed.Errorf("cannot write the export %s: %w", quote.Name(folder), err)
	}
	return nil
}

func (d Draft) writeRecord(folder string) (err error) {
	record := Record{Version: plainVersion, Settings: d.Settings, Digests: map[string]string{}}
	record.Base.RelativePath = relativePath(folder, record.Base.Path)
	if record.Samples, err = samplesOf(d.Base, d.Keys); err != nil {
		return err
	}
	for _, name := range contents {
		if record.Digests[name], err = digestOf(paths.In(d.Folder, name)); err != nil {
			return err
		}
	}
	record.keepPackedBase(folder, d.Base)
	return atomicfile.Write(paths.In(d.Folder, RecordFile), record.write)
}

func (r *Record) write(dst io.Writer) error {
	encoder := json.NewEncoder(dst)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}

// relativePath is empty from one drive to another.
func relativePath(folder, target string) string {
	relative, _ := filepath.Rel(folder, target)
	return filepath.ToSlash(relative)
}

// moveTo leaves other files in the folder alone. While those of two exports are mixed there is no record, so nothing
// loads them.
func moveTo(draft, folder string) error {
	if !paths.Exists(folder) {
		return os.Rename(draft, folder)
	}
	if err := os.Remove(paths.In(folder, RecordFile)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, name := range contents {
		if err := atomicfile.Rename(paths.In(draft, name), paths.In(folder, name)); err != nil {
			return err
		}
	}
	return os.Rename(paths.In(draft, RecordFile), paths.In(folder, RecordFile))
}
