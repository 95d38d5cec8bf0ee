package onednn

import (
	"bytes"
	"debug/elf"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/system"
)

// library builds a small one, with torch's names.
func library(t *testing.T, flags ...string) string {
	if runtime.GOOS != "linux" {
		t.Skip("needs a compiler that writes ELF")
	}
	const source = `
		static __thread char guard __asm__("_ZGVZN5ideep17computation_cacheIiE7t_storeEvE12new_capacity");
		static __thread char other __asm__("_ZGVZN5ideep17computation_cacheIiE7t_storeEvE8t_store_");
		static int dnnl_get_primitive_cache_capacity(void) { return guard; }
		static int dnnl_set_primitive_cache_capacity(void) { return other; }
		int exported(void) { return dnnl_get_primitive_cache_capacity() + dnnl_set_primitive_cache_capacity(); }`
	path := filepath.Join(t.TempDir(), "library.so")
	compiler := exec.Command("cc", append(flags, "-shared", "-fPIC", "-O0", "-xc", "-", "-o", path)...)
	compiler.Stdin = strings.NewReader(source)
	if output, err := compiler.CombinedOutput(); errors.Is(err, exec.ErrNotFound) {
		t.Skip("needs a C compiler")
	} else if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return path
}

// findIn takes some bytes for the loaded library.
func findIn(path string, loaded []byte) Controls {
	defer runtime.KeepAlive(loaded)
	return fixtures.Must(Find(path, system.AddressOf(loaded)))
}

func TestUnexportedControlsAreFound(t *testing.T) {
	const firstAddress = 0x400000
	path := library(t, "-Wl,-Ttext-segment=0x400000")
	loaded := fixtures.Must(os.ReadFile(path))
	symbols := fixtures.Must(fixtures.Must(elf.NewFile(bytes.NewReader(loaded))).Symbols())
	valueOf := func(ending string) uintptr {
		return uintptr(symbols[slices.IndexFunc(symbols, func(s elf.Symbol) bool { return strings.HasSuffix(s.Name, ending) })].Value)
	}
	base := system.AddressOf(loaded) - firstAddress
	want := Controls{GetCapacity: base + valueOf(getCapacity), SetCapacity: base + valueOf(setCapacity), Guards: []uintptr{valueOf("new_capacity")}}
	if got := findIn(path, loaded); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestNothingIsFoundInAStrippedReplacedOrDeletedLibrary(t *testing.T) {
	whole, stripped := library(t), library(t, "-s")
	loaded := fixtures.Must(os.ReadFile(stripped))
	for _, path := range []string{stripped, whole, whole + ".gone"} {
		if got := findIn(path, loaded); !reflect.ValueOf(got).IsZero() {
			t.Errorf("%s: got %+v", path, got)
		}
	}
}
