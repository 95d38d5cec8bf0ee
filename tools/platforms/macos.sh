#!/usr/bin/env bash
# Compiles and links the wheel for macOS on Arm into build/macos. Nothing runs it. Needs micromamba.
source "$(dirname "$0")/common.sh"
root=$kept/python

download_python() {
  rm -rf "$root"
  micromamba create --quiet --yes --prefix "$root" --platform osx-arm64 --channel conda-forge --no-deps "python=$python_version"
}

once download_zig
once download_python
GOOS=darwin GOARCH=arm64 CC="$kept/zig/ziglang/zig cc -target aarch64-macos.12.0" \
  build_wheel macosx_12_0_arm64 ".cpython-$python_digits-darwin.so" "$root/include/python$python_version"

mkdir -p build/macos
cp "$scratch"/*.whl build/macos
