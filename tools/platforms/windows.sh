#!/usr/bin/env bash
# Builds the Windows wheel, and tests it under Wine. Needs micromamba, and Debian's wine, wine64 and gcc-mingw-w64-x86-64.
source "$(dirname "$0")/common.sh"
root=$kept/python
export WINEPREFIX=$kept/wine WINEDEBUG=-all LC_ALL=C.UTF-8
# Python comes with Microsoft's C libraries. Wine's lack functions that NumPy calls, and a mix of both crashes on exceptions.
export WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;winedbg.exe=d"
# Intel's OpenMP asks for the processor's layout in a way that Wine does not answer.
export KMP_AFFINITY=disabled
# Linux kills a process that uses AMX instructions without asking first, and torch for Windows does not ask.
export ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16

set_up_wine() {
  wine wineboot --init
  wine winecfg -v win10
  # Go needs this library at start, and Wine 8 lacks it.
  local library=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
  [ -e "$library" ] || x86_64-w64-mingw32-gcc -shared -o "$library" "$here/bcryptprimitives.def"
}

download_python() {
  rm -rf "$root"
  micromamba create --quiet --yes --prefix "$root" --platform win-64 --channel conda-forge "python=$python_version"
  # That has the packages that are pure Python, laid out for this system. Windows would take it for Lib.
  rm -rf "${root:?}/lib"
  install_requirements win_amd64 "$root/Lib/site-packages"
}

once set_up_wine
once download_python
CGO_ENABLED=0 GOOS=windows GOARCH=amd64 go test -count=1 -exec wine ./loader ./datamap ./internal/system/atomicfile
GOOS=windows GOARCH=amd64 CC=x86_64-w64-mingw32-gcc \
  build_wheel win_amd64 ".cp$python_digits-win_amd64.pyd" "$root/include" "$root/libs"

WINEPATH="$(winepath -w "$root");$(winepath -w "$root/Scripts");$(winepath -w "$root/Library/bin")"
export WINEPATH
# Python under Wine needs pipes for its standard streams. After a crash, Wine's own processes would keep them open.
windows_python() { : | { trap 'wineserver --kill || true' EXIT; wine "$root/python.exe" "$@" 2>&1; } | cat; }
windows_python -m pip install --quiet --no-index --no-deps --force-reinstall "$(winepath -w "$scratch"/*.whl)"
windows_python -m pytest "$@"
