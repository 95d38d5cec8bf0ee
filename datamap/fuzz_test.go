package datamap

import (
	"strings"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/loader"
)

// checkOpen accepts a refusal, or a map whose entries all load and survive being written again.
func checkOpen(t *testing.T, data []byte) {
	m, err := OpenAny(loader.FromBytes("fuzz", data))
	if err != nil {
		if strings.Contains(err.Error(), "internal error") {
			t.Fatal(err)
		}
		return
	}
	store := storeOf(t, 1)
	for _, entry := range m.Entries() {
		if err := store.Add(entry.Item()); err != nil {
			t.Fatal(err)
		}
	}
	again := fixtures.Must(Open(loader.FromBytes("again", encoded(t, store))))
	for _, key := range m.Keys() {
		if contents(m, key) != contents(again, key) {
			t.Fatalf("key %q changed", key)
		}
	}
}

func FuzzOpenPTD(f *testing.F) {
	fixtures.Seed(f, "programs/*/*.ptd")
	fixtures.Seed(f, "formats/*.ptd")
	fixtures.Seed(f, "formats/export_2/*.ptd")
	f.Fuzz(checkOpen)
}

func FuzzOpenSafetensors(f *testing.F) {
	fixtures.Seed(f, "formats/*.safetensors")
	f.Fuzz(checkOpen)
}
