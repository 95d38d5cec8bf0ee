package atomicfile

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"executorch_go/internal/fixtures"
)

type files map[string]string

var (
	before  = files{"config": "old", "weights": "old", "tokenizer": "old", "notes": "mine"}
	drafted = files{"config": "new", "weights": "new", "extra": "new"}
	after   = files{"config": "new", "weights": "new", "extra": "new", "notes": "mine"}
)

// The swap from before to after moves three files out and three in.
const moves = 6

func (f files) writeTo(t *testing.T, folder string) {
	t.Helper()
	for name, text := range f {
		check(t, os.WriteFile(filepath.Join(folder, name), []byte(text), 0o666))
	}
}

func expectFiles(t *testing.T, folder string, want files) {
	t.Helper()
	got := files{}
	for _, entry := range fixtures.Must(os.ReadDir(folder)) {
		text, _ := os.ReadFile(filepath.Join(folder, entry.Name()))
		got[entry.Name()] = string(text)
	}
	if !maps.Equal(got, want) {
		t.Errorf("the folder holds %v, want %v", got, want)
	}
}

func draftOver(t *testing.T, old, written files) (folder string, draft *Draft) {
	t.Helper()
	folder = fixtures.TempDir(t)
	old.writeTo(t, folder)
	draft = fixtures.Must(NewDraft(folder))
	written.writeTo(t, draft.Path())
	return folder, draft
}

// failMoves makes the moves with some numbers fail.
func failMoves(t *testing.T, fails func(number int) bool) {
	count := 0
	move = func(source, target string) error {
		if count++; fails(count) {
			return errors.New("the disk is gone")
		}
		return os.Rename(source, target)
	}
	t.Cleanup(func() { move = os.Rename })
}

func TestADraftReplacesOnlyItsOwnFiles(t *testing.T) {
	folder, draft := draftOver(t, before, drafted)
	check(t, draft.Publish("config", "tokenizer", "absent"))
	check(t, draft.Close())
	expectFiles(t, folder, after)
}

func TestAFailedMoveIsUndone(t *testing.T) {
	for failing := 1; failing <= moves; failing++ {
		folder, draft := draftOver(t, before, drafted)
		failMoves(t, func(number int) bool { return number == failing })
		if err := draft.Publish("config", "tokenizer"); err == nil {
			t.Fatalf("move %d did not fail", failing)
		}
		check(t, draft.Close())
		expectFiles(t, folder, before)
	}
}

func TestAKilledSwapIsUndoneEvenIfRecoveryIsKilledToo(t *testing.T) {
	for made := 1; made < moves; made++ {
		for undone := range made + 1 {
			folder, draft := draftOver(t, before, drafted)
			failMoves(t, func(number int) bool { return number > made })
			if draft.Publish("config", "tokenizer") == nil || isPresent(filepath.Join(folder, "config")) {
				t.Fatalf("after %d moves, the folder looks whole", made)
			}
			check(t, draft.Close())
			failMoves(t, func(number int) bool { return number > undone })
			if err := Recover(folder); (err == nil) != (undone == made) {
				t.Errorf("undoing %d of %d moves gave %v", undone, made, err)
			}
			move = os.Rename
			check(t, Recover(folder))
			expectFiles(t, folder, before)
		}
	}
}

func TestOneChangedFileNeedsNoSwap(t *testing.T) {
	folder, draft := draftOver(t, files{"config": "same", "weights": "old"}, files{"config": "same", "weights": "new"})
	failMoves(t, func(int) bool { return true })
	check(t, draft.Publish("config"))
	check(t, draft.Close())
	expectFiles(t, folder, files{"config": "same", "weights": "new"})
}

func TestOnlyAbandonedDraftsAreRemoved(t *testing.T) {
	parent := fixtures.TempDir(t)
	folder := filepath.Join(parent, "new")
	killed, running := fixtures.Must(NewDraft(folder)), fixtures.Must(NewDraft(folder))
	drafted.writeTo(t, killed.Path())
	drafted.writeTo(t, running.Path())
	check(t, killed.claim.Close())

	check(t, os.Mkdir(folder, 0o777))
	check(t, fixtures.Must(NewDraft(folder)).Close())
	check(t, running.Publish("config"))
	check(t, running.Close())
	expectFiles(t, folder, drafted)
	expectFiles(t, parent, files{"new": ""})
}

func TestANewFolderAppearsWithItsParentsOnlyWhenPublished(t *testing.T) {
	parent := fixtures.TempDir(t)
	folder := filepath.Join(parent, "a", "b")
	check(t, fixtures.Must(NewDraft(folder)).Close())
	expectFiles(t, parent, files{})

	draft := fixtures.Must(NewDraft(folder + string(filepath.Separator)))
	drafted.writeTo(t, draft.Path())
	check(t, draft.Publish(""))
	check(t, draft.Close())
	expectFiles(t, folder, drafted)
}

func TestDraftsOfOneFolderTakeTurns(t *testing.T) {
	folder := filepath.Join(fixtures.TempDir(t), "shared")
	var group sync.WaitGroup
	for writer := range 8 {
		draft := fixtures.Must(NewDraft(folder))
		files{"config": fmt.Sprint(writer), "weights": fmt.Sprint(writer)}.writeTo(t, draft.Path())
		group.Go(func() {
			if err := errors.Join(draft.Publish("config"), draft.Close()); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	winner := string(fixtures.Must(os.ReadFile(filepath.Join(folder, "config"))))
	expectFiles(t, folder, files{"config": winner, "weights": winner})
}

func TestAFolderIsNotReplacedByAFile(t *testing.T) {
	folder, draft := draftOver(t, files{"config": "old"}, drafted)
	check(t, os.Mkdir(filepath.Join(folder, "weights"), 0o777))
	if err := draft.Publish("config"); err == nil || !strings.Contains(err.Error(), "is a folder") {
		t.Errorf("got %v", err)
	}
	check(t, draft.Close())
	expectFiles(t, folder, files{"config": "old", "weights": ""})
}

func TestAJournalCannotLeadOutOfItsFolder(t *testing.T) {
	parent := fixtures.TempDir(t)
	hidden := filepath.Join(parent, "folder", partialPrefix+"X"+draftSuffix)
	for _, part := range []string{newFiles, oldFiles} {
		check(t, os.MkdirAll(filepath.Join(hidden, part), 0o777))
	}
	files{"outside": "mine"}.writeTo(t, parent)
	files{journalFile: `{"last": "absent", "others": ["../outside"]}`}.writeTo(t, hidden)
	check(t, Recover(filepath.Join(parent, "folder")))
	expectFiles(t, parent, files{"outside": "mine", "folder": ""})
}
