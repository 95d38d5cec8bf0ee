"""Builds the Go extension: gopy generates the bindings, and one c-shared build links them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def run(*command: str, folder: Path = ROOT, **variables: str) -> str:
    return subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True).strip()


def require_toolchain() -> None:
    if not shutil.which("go"):
        sys.exit("error: building executorch_go needs Go 1.26 or later on PATH (https://go.dev/dl/)")
    compiler = shlex.split(run("go", "env", "CC"))[0]
    if not shutil.which(compiler):
        sys.exit(f"error: building executorch_go needs a C compiler, and {compiler!r} is not on PATH")


def linker_flags() -> str:
    """Python's symbols come from the running interpreter, except on Windows, where a DLL must name its imports."""
    if sys.platform == "win32":
        return f"'-L{sys.base_prefix}\\libs' -lpython{sysconfig.get_config_var('py_version_nodot')}"
    return "-Wl,-undefined,dynamic_lookup" if sys.platform == "darwin" else ""


def generate_bindings(folder: Path) -> None:
    run("go", "tool", "gopy", "gen", "-no-make", "-name=pyext", f"-vm={sys.executable}", f"-output={folder}", "./pyext")
    # gopy's own flags would link libpython, and bake in the build machine's paths.
    glue = folder / "pyext.go"
    glue.write_text(re.sub(r"(?m)^#cgo .*\n", "", glue.read_text()))
    run(sys.executable, "build.py", folder=folder)
    # gopy expects an earlier build to have left a header. cgo's own lets one build do.
    module = folder / "pyext.c"
    source = module.read_text().replace("pyext_go.h", "_cgo_export.h")
    if sys.platform == "win32":
        source = source.replace(" PyInit_", " __declspec(dllexport) PyInit_")
    module.write_text(source)
    run("go", "tool", "goimports", "-w", str(glue))


class BuildGo(build_ext):
    def build_extension(self, ext: Extension) -> None:
        require_toolchain()
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        # The bindings must lie inside the Go module. The underscore hides them from `./...`.
        with tempfile.TemporaryDirectory(prefix="_bindings", dir=ROOT) as name:
            folder = Path(name)
            generate_bindings(folder)
            run(
                *(
                    "go",
                    "build",
                    "-buildmode=c-shared",
                    "-trimpath",
                    "-buildvcs=false",
                    "-ldflags=-s -w",
                    "-o",
                    "built",
                ),
                folder=folder,
                CGO_ENABLED="1",
                # gopy's C defines its own bool, which C23 forbids.
                CGO_CFLAGS=f"-O2 -std=gnu17 -DNDEBUG '-I{sysconfig.get_path('include')}'",
                CGO_LDFLAGS=linker_flags(),
            )
            shutil.move(folder / "built", target)


setup(ext_modules=[Extension("executorch_go._pyext", sources=[])], cmdclass={"build_ext": BuildGo})
