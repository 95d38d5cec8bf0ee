package atomicfile

import (
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"executorch_go/internal/fixtures"
)

func save(path, text string) error {
	return Write(path, func(file io.Writer) error {
		_, err := io.WriteString(file, text)
		return err
	})
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectText(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); string(got) != want {
		t.Errorf("%s holds %q, want %q: %v", path, got, want, err)
	}
}

func TestOnlyAbandonedPartialFilesAreRemoved(t *testing.T) {
	folder := fixtures.TempDir(t)
	longAgo := time.Now().Add(-time.Hour)
	for _, name := range []string{partialPrefix + "KILLED" + partialSuffix, "notes" + partialSuffix} {
		check(t, os.WriteFile(filepath.Join(folder, name), []byte("left"), 0o666))
		check(t, os.Chtimes(filepath.Join(folder, name), longAgo, longAgo))
	}
	check(t, Write(filepath.Join(folder, "slow"), func(file io.Writer) error {
		check(t, save(filepath.Join(folder, "quick"), "second"))
		_, err := io.WriteString(file, "first")
		return err
	}))
	expectText(t, filepath.Join(folder, "slow"), "first")
	expectText(t, filepath.Join(folder, "notes"+partialSuffix), "left")
	if entries := fixtures.Must(os.ReadDir(folder)); len(entries) != 3 {
		t.Errorf("the folder holds %v", entries)
	}
}

func TestTheLongestName(t *testing.T) {
	path := filepath.Join(fixtures.TempDir(t), strings.Repeat("x", 255))
	check(t, save(path, "text"))
	expectText(t, path, "text")
}

func TestLinksAreFollowedEvenIfTheyDangle(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("making links needs a privilege")
	}
	t.Chdir(fixtures.TempDir(t))
	check(t, os.MkdirAll("disk/deep", 0o777))
	links := map[string]string{
		"near": "disk/deep", "first": "near/second", "disk/deep/second": "../new", "loop": "loop", "lost": "absent/new",
	}
	for link, destination := range links {
		check(t, os.Symlink(destination, link))
	}
	check(t, save("first", "text"))
	expectText(t, "disk/new", "text")
	for link, reason := range map[string]string{"loop": "form a loop", "lost": "no such file", "near": "a folder"} {
		if err := save(link, "text"); err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("%s: got %v, want %q", link, err, reason)
		}
	}
}
