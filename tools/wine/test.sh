#!/usr/bin/env bash
# usage: test.sh PREFIX PACKAGE...
# Runs Go tests as Windows binaries. Needs Debian's wine, wine64 and gcc-mingw-w64-x86-64.
set -euo pipefail
export WINEPREFIX=$1 WINEDEBUG=-all LC_ALL=C.UTF-8
shift

# Go needs this library at start, and Wine 8 lacks it.
library=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
if [ ! -e "$library" ]; then
  mkdir -p "$WINEPREFIX"
  wine wineboot --init
fi
if [ ! -e "$library" ]; then
  x86_64-w64-mingw32-gcc -shared -o "$library" "$(dirname "$0")/bcryptprimitives.def"
fi

CGO_ENABLED=0 GOOS=windows GOARCH=amd64 go test -count=1 -exec wine "$@"
