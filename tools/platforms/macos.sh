#!/usr/bin/env bash
# Compiles and links the wheel for macOS on Arm into build/macos. Nothing runs it. Needs micromamba.
source "$(dirname "$0")/common.sh"
root=$kept/python

download_python() {
  rm -rf "$root"
  micromamba create --quiet --yes --prefix "$root" --platform osx-arm64 --channel conda-forge --no-deps "python=$python_version"
}

# stub FILE INSTALL_NAME: stands for a system library that Go links but we do not call, and that zig does not know.
stub() {
  mkdir -p "$(dirname "$1")"
  printf -- '--- !tapi-tbd\ntbd-version: 4\ntargets: [ arm64-macos ]\ninstall-name: %s\n...\n' "$2" > "$1"
}

stub "$kept/stubs/libresolv.tbd" /usr/lib/libresolv.9.dylib
stub "$kept/stubs/CoreFoundation.framework/CoreFoundation.tbd" \
  /System/Library/Frameworks/CoreFoundation.framework/Versions/A/CoreFoundation
once download_zig
once download_python
GOOS=darwin GOARCH=arm64 CC="$kept/zig/ziglang/zig cc -target aarch64-macos.12.0 -L$kept/stubs -F$kept/stubs" \
  build_wheel macosx_12_0_arm64 ".cpython-$python_digits-darwin.so" "$root/include/python$python_version"

mkdir -p build/macos
cp "$scratch"/*.whl build/macos
