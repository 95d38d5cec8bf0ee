#!/usr/bin/env bash
# Builds the wheel for Linux x86-64 into dist/. zig links it against the C library that torch's own wheels ask for.
source "$(dirname "$0")/common.sh"
tag=manylinux_2_28_x86_64

download_auditwheel() {
  python -m pip install --quiet --upgrade --target "$kept/audit" auditwheel==6.8.2 patchelf==0.19.3.0
}

once download_zig
once download_auditwheel
CC="$kept/zig/ziglang/zig cc -target x86_64-linux-gnu.2.28" \
  build_wheel linux_x86_64 ".cpython-$python_digits-x86_64-linux-gnu.so" ""

# zig leaves debugging data, with this machine's paths in it.
PATH=$kept/audit/bin:$PATH PYTHONPATH=$kept/audit \
  python -m auditwheel repair --plat "$tag" --only-plat --strip --wheel-dir dist "$scratch"/*.whl
