#!/usr/bin/env bash
# Builds the wheel for Linux on Arm, and tests it under QEMU.
# Needs apt, and Debian's qemu-user-static, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
source "$(dirname "$0")/common.sh"
root=$kept/root
arm_python=$root/usr/bin/python

download_python() {
  rm -rf "$root"
  mkdir -p "$root" "$scratch"/{lists,archives}/partial
  local package apt=(
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$scratch" -o Dir::State::status=/dev/null -o Dir::Cache="$scratch" -o Debug::NoLocking=true
  )
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends "python$python_version" "libpython$python_version-dev" libstdc++6
  for package in "$scratch"/archives/*.deb; do dpkg -x "$package" "$root"; done
  # Debian keeps this header apart, among those of the C library.
  cp "$root/usr/include/"{aarch64-linux-gnu/,}"python$python_version/pyconfig.h"
  install_requirements "manylinux_2_28_aarch64 manylinux2014_aarch64" "$root/usr/local/lib/python$python_version/dist-packages"

  # With this as its own name, Python starts its children under QEMU too.
  printf '#!/bin/sh\nexec qemu-aarch64-static -L "%s" -0 "$0" "$0%s" "$@"\n' "$root" "$python_version" > "$arm_python"
  chmod +x "$arm_python"
}

# A Cortex-A72 has none of the extensions, and stops at any of their instructions. "max" has all.
for processor in cortex-a72 max; do
  GOARCH=arm64 go test -exec "qemu-aarch64-static -cpu $processor" ./internal/kernels/vector
done

once download_python
GOOS=linux GOARCH=arm64 CC=aarch64-linux-gnu-gcc \
  build_wheel linux_aarch64 ".cpython-$python_digits-aarch64-linux-gnu.so" "$root/usr/include/python$python_version"

"$arm_python" -m pip install --quiet --no-index --no-deps --force-reinstall --no-warn-script-location --root-user-action ignore \
  --break-system-packages "$scratch"/*.whl
# QEMU's default processor has SVE, whose emulation makes a matrix product ten times slower. This one has NEON and its dot product.
export QEMU_CPU=neoverse-n1
# Emulation is slow, and two processes with a thread each make the best of it.
export OMP_NUM_THREADS=1 EXECUTORCH_GO_SEEDS=${EXECUTORCH_GO_SEEDS:-1}
python "$here/fused_training.py" prepare "$scratch/training"
QEMU_CPU=cortex-a72 "$arm_python" "$here/fused_training.py" check "$scratch/training"
# QEMU's own table of pages grows with a mapped file, and would be taken for memory of ours.
PATH=$root/usr/local/bin:$PATH "$arm_python" -m pytest -n 2 --deselect tests/test_cli.py::test_inspect_reads_no_weights "$@"
