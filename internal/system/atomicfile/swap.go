package atomicfile

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"executorch_go/fault"
	"executorch_go/internal/system"
	"executorch_go/internal/system/paths"
)

// What a draft's hidden folder holds.
const (
	newFiles    = "draft"
	oldFiles    = "old"
	journalFile = "journal.json"
)

const maxJournalBytes = 10_000_000

// move is a variable so that tests can stop a swap at any point.
var move = os.Rename

// swap exchanges several files of a folder. No system call does that in one step, so a journal lets it be undone.
// The folder lacks Last from the first move to the final one, and is whole whenever it has that file.
type swap struct {
	folder, hidden string

	Last    string   `json:"last"`
	Others  []string `json:"others"`
	Removed []string `json:"removed"`
}

func (s swap) current(name string) string { return paths.In(s.folder, name) }
func (s swap) drafted(name string) string { return paths.In(paths.In(s.hidden, newFiles), name) }
func (s swap) retired(name string) string { return paths.In(paths.In(s.hidden, oldFiles), name) }
func (s swap) journal() string            { return paths.In(s.hidden, journalFile) }

func (s swap) run() error {
	if err := os.Mkdir(paths.In(s.hidden, oldFiles), 0o777); err != nil {
		return err
	}
	if err := replace(s.journal(), func(file io.Writer) error { return json.NewEncoder(file).Encode(s) }); err != nil {
		return err
	}
	if err := s.forward(); err != nil {
		return errors.Join(err, s.undo())
	}
	return os.Remove(s.journal())
}

func (s swap) forward() error {
	for _, name := range slices.Concat([]string{s.Last}, s.Others, s.Removed) {
		if err := moveIfPresent(s.current(name), s.retired(name)); err != nil {
			return err
		}
	}
	for _, name := range slices.Concat(s.Others, []string{s.Last}) {
		if err := move(s.drafted(name), s.current(name)); err != nil {
			return err
		}
	}
	return nil
}

// undo may itself be stopped, and run again.
func (s swap) undo() error {
	if isPresent(s.current(s.Last)) {
		return os.Remove(s.journal())
	}
	for _, name := range s.Others {
		if isPresent(s.drafted(name)) {
			continue
		}
		if err := moveIfPresent(s.current(name), s.drafted(name)); err != nil {
			return err
		}
	}
	for _, name := range slices.Concat(s.Others, s.Removed, []string{s.Last}) {
		if isPresent(s.current(name)) {
			continue
		}
		if err := moveIfPresent(s.retired(name), s.current(name)); err != nil {
			return err
		}
	}
	return os.Remove(s.journal())
}

func moveIfPresent(source, target string) error {
	if !isPresent(source) {
		return nil
	}
	return move(source, target)
}

// Recover puts back the old files of a folder whose Publish was killed, and removes abandoned drafts. Call it before
// reading files that belong together. It waits for a Publish that is running.
func Recover(folder string) error { return recoverIfDrafted(folder, hiddenIn(folder)) }

func recoverIfDrafted(folder string, found hiddenFiles) error {
	if len(found.claims)+len(found.drafts) == 0 {
		return nil
	}
	defer lockFolder(folder)()
	if err := recoverLocked(folder); err != nil {
		return fault.AccessFailed.Errorf("a save to %s was interrupted, and its old files cannot be put back: %w",
			system.Quote(folder), err)
	}
	return nil
}

func recoverLocked(folder string) error {
	// The folder may have changed during the wait for the lock.
	present := hiddenIn(folder)
	for _, claim := range present.claims {
		removeIfUnclaimed(claim)
	}
	for _, hidden := range present.drafts {
		if isPresent(strings.TrimSuffix(hidden, draftSuffix) + claimSuffix) {
			continue
		}
		if interrupted, found := readJournal(folder, hidden); found {
			if err := interrupted.undo(); err != nil {
				return err
			}
		}
		removeTree(hidden)
	}
	return nil
}

// readJournal takes none that leads out of the folder, which may have come from anywhere.
func readJournal(folder, hidden string) (s swap, found bool) {
	s = swap{folder: folder, hidden: hidden}
	text, err := paths.ReadSmall(s.journal(), maxJournalBytes)
	if err != nil || json.Unmarshal(text, &s) != nil {
		return s, false
	}
	leadsElsewhere := func(name string) bool { return !filepath.IsLocal(name) || filepath.Base(name) != name }
	if slices.ContainsFunc(slices.Concat([]string{s.Last}, s.Others, s.Removed), leadsElsewhere) {
		return s, false
	}
	return s, isPlainFolder(paths.In(hidden, newFiles)) && isPlainFolder(paths.In(hidden, oldFiles))
}
