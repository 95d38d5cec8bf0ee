package export

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"io"
	"path/filepath"

	"executorch_go/fault"
	"executorch_go/internal/system"
	"executorch_go/internal/system/atomicfile"
	"executorch_go/internal/system/paths"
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
			"choose another folder, or pass --force (force=True)", system.Quote(folder), system.QuoteAll(precious))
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

// Publish adds the record to a draft that has the other files, and moves them all to its folder. That path must be
// absolute and free of links. keys are those that the program takes from the base.
func Publish(draft *atomicfile.Draft, folder string, settings Settings, keys []string) (err error) {
	record := Record{Version: plainVersion, Settings: settings, Digests: map[string]string{}}
	record.Base.RelativePath = relativePath(folder, record.Base.Path)
	if record.Fingerprints, err = fingerprintsOf(record.Base.Path, keys); err != nil {
		return err
	}
	for _, name := range contents {
		if record.Digests[name], err = digestOf(paths.In(draft.Path(), name)); err != nil {
			return err
		}
	}
	record.keepPackedBase(folder)
	if err := draft.Write(RecordFile, record.write); err != nil {
		return err
	}
	return draft.Publish(RecordFile)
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
