# What the scripts beside this one share. Each takes a folder to keep its downloads in, and then any arguments for pytest.
# They run from the checkout's root, with the development environment first on PATH.
set -euo pipefail
mkdir -p "$1"
kept=$(cd "$1" && pwd)
shift
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# The other platform gets the same release of Python, since the wheel takes its tag from this one.
python_version=$(python -c 'import sysconfig; print(sysconfig.get_python_version())')
python_digits=${python_version/./}

# once FUNCTION: runs it, unless it has succeeded since its inputs last changed.
once() {
  local stamp
  stamp=$kept/.done-$1-$({ echo "$python_version"; declare -f "$1"; cat "$here/requirements.txt"; } | cksum | cut -d' ' -f1)
  if [ ! -e "$stamp" ]; then
    rm -f "$kept/.done-$1-"*
    "$1"
    touch "$stamp"
  fi
}

# install_requirements PLATFORM FOLDER
install_requirements() {
  local platforms=() tag
  for tag in $1; do platforms+=(--platform "$tag"); done
  python -m pip install --quiet --no-deps --only-binary :all: "${platforms[@]}" --target "$2" \
    --requirement "$here/requirements.txt"
}

download_zig() { python -m pip install --quiet --upgrade --target "$kept/zig" ziglang==0.16.0; }

# build_wheel PLATFORM EXTENSION_SUFFIX INCLUDE_DIRS [LIBRARY_DIRS]: builds the sdist, and from that a wheel in $scratch.
build_wheel() {
  printf '[build_ext]\ninclude_dirs = %s\nlibrary_dirs = %s\n[bdist_wheel]\nplat_name = %s\n' \
    "$3" "${4:-}" "$1" > "$scratch/setup.cfg"
  DIST_EXTRA_CONFIG=$scratch/setup.cfg SETUPTOOLS_EXT_SUFFIX=$2 python -m build --outdir "$scratch" . > "$scratch/log" 2>&1 ||
    { cat "$scratch/log"; exit 1; }
}
