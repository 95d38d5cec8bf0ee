package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
)

func TestTheGeneratedFilesAreCurrent(t *testing.T) {
	// The cache of test results cannot see what `go list` reads. Listing the folders makes it watch their files.
	for _, folder := range []string{"../../../pyext", "../../../internal"} {
		if err := filepath.WalkDir(folder, func(_ string, _ fs.DirEntry, err error) error { return err }); err != nil {
			t.Fatal(err)
		}
	}
	files, err := generate()
	if err != nil {
		t.Fatal(err)
	}
	for path, want := range files {
		if have, _ := os.ReadFile(path); string(have) != want {
			t.Errorf("%s is stale; run `go generate ./pyext`", path)
		}
	}
}
