package datamap

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"executorch_go/fault"
	"executorch_go/internal/fixtures"
	"executorch_go/loader"
	"executorch_go/tensor"
)

func blob(key, data string) Item {
	return Item{Key: key, Data: strings.NewReader(data), Size: int64(len(data))}
}

func storeOf(t testing.TB, alignment int64, items ...Item) *Store {
	t.Helper()
	store := fixtures.Must(NewStore(alignment))
	for _, item := range items {
		if err := store.Add(item); err != nil {
			t.Fatal(err)
		}
	}
	return store
}

func encoded(t testing.TB, store *Store) []byte {
	t.Helper()
	var file bytes.Buffer
	if err := store.WritePTD(context.Background(), &file); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

func mapOf(t *testing.T, name string, items ...Item) *Map {
	return fixtures.Must(Open(loader.FromBytes(name, encoded(t, storeOf(t, DefaultAlignment, items...)))))
}

func contents(m *Map, key string) string {
	buffer := fixtures.Must(m.Get(key))
	defer buffer.Free()
	return string(buffer.Bytes())
}

func expectError(t *testing.T, err error, code fault.Code, parts ...string) {
	t.Helper()
	if !errors.Is(err, code) || slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(err.Error(), part) }) {
		t.Errorf("got %v, want %v with %q", err, code, parts)
	}
}

func TestExportedKeysShareASegmentAndMatchExactly(t *testing.T) {
	m := fixtures.Must(Open(loader.FromBytes("x", fixtures.Read(t, "programs/two_keys_one_buffer/_default_external_constant.ptd"))))
	w, w1, w12 := fixtures.Must(m.Find("w")), fixtures.Must(m.Find("w1")), fixtures.Must(m.Find("w12"))
	if w.Data != w1.Data || w.Data == w12.Data || w.Layout.String() != "float32[4, 4]" || w1.Layout.String() != "float32[16]" {
		t.Errorf("%v, %v, %v", w, w1, w12)
	}
	_, err := m.Layout("w123")
	expectError(t, err, fault.NotFound, `"w123"`)
}

type counting struct {
	loader.Loader
	loaded int64
}

func (c *counting) Load(offset, size int64) (*loader.Buffer, error) {
	c.loaded += size
	return c.Loader.Load(offset, size)
}

func TestSegmentsLoadOnlyOnRequest(t *testing.T) {
	source := &counting{Loader: loader.FromBytes("x", encoded(t, storeOf(t, 1, blob("a", strings.Repeat("x", 5000)))))}
	m := fixtures.Must(Open(source))
	opened := source.loaded
	if err := m.LoadInto("a", make([]byte, 5001)); err != nil || opened > 1000 || source.loaded != opened {
		t.Errorf("Open loaded %d bytes and LoadInto %d: %v", opened, source.loaded-opened, err)
	}
	contents(m, "a")
	contents(m, "a")
	if source.loaded != opened+10000 {
		t.Error("the map kept a segment")
	}
	small := []byte("keep")
	expectError(t, m.LoadInto("a", small), fault.InvalidArgument, "5000", "4")
	if string(small) != "keep" {
		t.Error("a refused destination was written")
	}
}

func TestMerge(t *testing.T) {
	first, second := mapOf(t, "one.ptd", blob("b", "1")), mapOf(t, "two.ptd", blob("a", "2"))
	merged := fixtures.Must(Merge(first, mapOf(t, "empty.ptd"), second))
	if !slices.Equal(merged.Keys(), []string{"b", "a"}) || contents(merged, "a") != "2" {
		t.Errorf("keys %q", merged.Keys())
	}
	_, err := Merge(first, mapOf(t, "three.ptd", blob("b", "1")))
	expectError(t, err, fault.InvalidArgument, `"b"`, "one.ptd", "three.ptd")
}

func TestRandomStoresRoundTrip(t *testing.T) {
	alignments := []int64{1, 3, 16, 100, 4096}
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		fileAlignment, items, texts := alignments[random.IntN(5)], make([]Item, random.IntN(12)), map[string]string{}
		for i := range items {
			// Long contents differ only where the sample does not look.
			data := make([]byte, []int{0, 4, 4000}[random.IntN(3)])
			if len(data) > 0 {
				data[len(data)/4] = byte(random.IntN(3))
			}
			items[i] = blob(fmt.Sprint("clé ", i), string(data))
			items[i].Alignment, texts[items[i].Key] = alignments[random.IntN(5)], string(data)
			if random.IntN(2) == 0 {
				items[i].Layout = &tensor.Layout{DType: tensor.Float16, Sizes: []int64{2, int64(len(data) / 4)}, DimOrder: []int{1, 0}}
			}
		}
		file := encoded(t, storeOf(t, fileAlignment, items...))
		if !bytes.Equal(file, encoded(t, storeOf(t, fileAlignment, items...))) {
			t.Fatalf("seed %d: two saves differ", seed)
		}
		m, placeOf := fixtures.Must(Open(loader.FromBytes("x", file))), map[string]int64{}
		for i, entry := range m.Entries() {
			item, text := items[i], texts[entry.Key]
			if _, seen := placeOf[text]; !seen {
				placeOf[text] = entry.Data.Offset
			}
			if entry.Key != item.Key || contents(m, entry.Key) != text || fmt.Sprint(entry.Layout) != fmt.Sprint(item.Layout) ||
				entry.Data.Offset%item.Alignment != 0 || entry.Data.Offset%fileAlignment != 0 || placeOf[text] != entry.Data.Offset {
				t.Fatalf("seed %d: %+v came back as %+v", seed, item, entry)
			}
		}
		if len(m.Keys()) != len(items) {
			t.Fatalf("seed %d: keys %q", seed, m.Keys())
		}
	}
}

func TestMetadataOfAPTDIsNoKey(t *testing.T) {
	store := storeOf(t, DefaultAlignment, blob("a", "1"))
	store.SetMetadata("origin", "here")
	m := fixtures.Must(Open(loader.FromBytes("file", encoded(t, store))))
	if m.Metadata("origin") != "here" || !slices.Equal(m.Keys(), []string{"a"}) {
		t.Errorf("got %q and the keys %q", m.Metadata("origin"), m.Keys())
	}
	expectError(t, store.Add(blob(ptdMetadataKey, "{}")), fault.InvalidArgument, "metadata")
}

func TestStoreRefusals(t *testing.T) {
	store := storeOf(t, DefaultAlignment, blob("a", "one"), blob("a", "one"))
	expectError(t, store.Add(blob("a", "two")), fault.InvalidArgument, "different contents")
	for _, tag := range []string{"../up", "a/b", `a\b`, "..", "c:x", "a\nb"} {
		item := blob("b", "")
		item.Tag = tag
		expectError(t, store.Add(item), fault.InvalidArgument, "plain file name")
	}
	layout := tensor.Contiguous(tensor.Float32, 2)
	expectError(t, store.Add(Item{Key: "c", Layout: &layout, Size: 4}), fault.InvalidArgument, "needs 8 bytes")
	expectError(t, store.Add(Item{Key: "d", Alignment: -8}), fault.InvalidArgument, "alignment")
}

func TestEachTagBecomesAFile(t *testing.T) {
	tagged := blob("b", "2")
	tagged.Tag = "poids é"
	folder := filepath.Join(fixtures.TempDir(t), "new")
	paths := fixtures.Must(storeOf(t, DefaultAlignment, blob("a", "1"), tagged).SaveFolder(context.Background(), folder, nil))
	if !slices.Equal(paths, []string{filepath.Join(folder, DefaultTag+".ptd"), filepath.Join(folder, "poids é.ptd")}) {
		t.Fatal(paths)
	}
	source := fixtures.Must(loader.OpenMmap(paths[1], loader.NoLock))
	defer func() { _ = source.Close() }()
	if m := fixtures.Must(Open(source)); len(m.Keys()) != 1 || contents(m, "b") != "2" {
		t.Errorf("keys %q", m.Keys())
	}
}

// zeroes reads as zeros, and fails from the given offset.
type zeroes struct{ failFrom int64 }

func (z zeroes) ReadAt(dst []byte, offset int64) (int, error) {
	if len(dst) > sampleSize && offset >= z.failFrom {
		return 0, io.ErrNoProgress
	}
	clear(dst)
	return len(dst), nil
}

func TestFailedSaveLeavesTheOldFile(t *testing.T) {
	folder := fixtures.TempDir(t)
	path, store := filepath.Join(folder, "a.ptd"), storeOf(t, 1, Item{Key: "a", Data: zeroes{chunkSize}, Size: 3 * chunkSize})
	if err := os.WriteFile(path, []byte("old"), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := store.SavePTD(context.Background(), path, nil); !errors.Is(err, io.ErrNoProgress) {
		t.Errorf("a failing source: %v", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if err := store.SavePTD(ctx, path, func(int) { cancel() }); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled save: %v", err)
	}
	if string(fixtures.Must(os.ReadFile(path))) != "old" || len(fixtures.Must(os.ReadDir(folder))) != 1 {
		t.Error("the old file changed, or a temporary file is left")
	}
}

func TestSavingOverAMappedFile(t *testing.T) {
	path := filepath.Join(fixtures.TempDir(t), "a.ptd")
	if err := storeOf(t, 1, blob("a", "old")).SavePTD(context.Background(), path, nil); err != nil {
		t.Fatal(err)
	}
	source := fixtures.Must(loader.OpenMmap(path, loader.NoLock))
	defer func() { _ = source.Close() }()
	m := fixtures.Must(Open(source))
	if err := storeOf(t, 1, blob("a", "new")).SavePTD(context.Background(), path, nil); err != nil {
		t.Fatal(err)
	}
	saved := fixtures.Must(Open(loader.FromBytes(path, fixtures.Must(os.ReadFile(path)))))
	if contents(saved, "a") != "new" {
		t.Error("the file does not hold the new data")
	}
	if contents(m, "a") != "old" {
		t.Error("the loaded data changed")
	}
}

func TestWritingStreams(t *testing.T) {
	store := storeOf(t, 1, Item{Key: "a", Data: zeroes{1 << 40}, Size: 5 << 30})
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	err := store.WritePTD(context.Background(), io.Discard)
	runtime.ReadMemStats(&after)
	if used := after.TotalAlloc - before.TotalAlloc; err != nil || used > 4*chunkSize {
		t.Errorf("allocated %d bytes: %v", used, err)
	}
}

func TestEveryTruncationIsRefused(t *testing.T) {
	file := fixtures.Read(t, "programs/train_external_mutable/_default_external_constant.ptd")
	for size := range file {
		_, err := Open(loader.FromBytes("cut.ptd", file[:size]))
		expectError(t, err, fault.InvalidExternalData, "cut.ptd")
	}
	if _, err := Open(loader.FromBytes("padded", append(file, make([]byte, 999)...))); err != nil {
		t.Error(err)
	}
}

func safetensorsWith(header string) loader.Loader {
	file := binary.LittleEndian.AppendUint64(nil, uint64(len(header)))
	return loader.FromBytes("a.safetensors", append(append(file, header...), "abcdefgh"...))
}

func TestSafetensorsThatCouldBeReadTwoWays(t *testing.T) {
	at := func(key string, start, end int) string {
		return fmt.Sprintf(`"%s":{"dtype":"U8","shape":[%d],"data_offsets":[%d,%d]}`, key, end-start, start, end)
	}
	for members, part := range map[string]string{
		at("a", 0, 4) + "," + at("a", 4, 8):                                `key "a" occurs twice`,
		at("a", 0, 4) + "," + at(`\u0061`, 4, 8):                           `key "a" occurs twice`,
		at("b", 3, 8) + "," + at("a", 0, 4):                                `keys "a" and "b" overlap`,
		at("a", 0, 4) + "," + at("b", 0, 4):                                `keys "a" and "b" overlap`,
		at("a", 0, 8) + "," + at("b", 2, 2) + "," + at("c", 4, 5):          `keys "a" and "c" overlap`,
		`"a":{"dtype":"U8","dtype":"I8","shape":[8],"data_offsets":[0,8]}`: `key "dtype" occurs twice`,
	} {
		_, err := OpenAny(safetensorsWith("{" + members + "}"))
		expectError(t, err, fault.InvalidExternalData, part)
	}
	m := fixtures.Must(OpenAny(safetensorsWith("{" + at("b", 0, 4) + "," + at("empty", 0, 0) + "," + at("a", 4, 8) + "}  ")))
	if contents(m, "a") != "efgh" || contents(m, "b") != "abcd" {
		t.Errorf("got %q and %q", contents(m, "a"), contents(m, "b"))
	}
}
