"""Builds the Go extension: gopy generates the bindings, and one c-shared build links them.

To build for another platform, set GOOS, GOARCH and CC, and give build_ext its Python's headers. See tools/platforms.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
GO_BUILD = ["go", "build", "-buildmode=c-shared", "-trimpath", "-buildvcs=false", "-ldflags=-s -w"]


def run(*command: str, folder: Path = ROOT, **variables: str) -> str:
    return subprocess.check_output(command, cwd=folder, env=os.environ | variables, encoding="utf-8").strip()


def program_of(command: str) -> str:
    """As Go reads CC: a quote counts only at the start of a word, and a backslash is an ordinary character."""
    if command[0] in "'\"":
        return command[1:].partition(command[0])[0]
    return command.split()[0]


def joined_for_go(flags: list[str]) -> str:
    return " ".join(f"'{flag}'" if '"' in flag else f'"{flag}"' for flag in flags)


def require_toolchain() -> None:
    if not shutil.which("go"):
        sys.exit("error: building executorch_go needs Go 1.26 or later on PATH (https://go.dev/dl/)")
    compiler = program_of(run("go", "env", "CC"))
    if not shutil.which(compiler):
        sys.exit(f'error: building executorch_go needs a C compiler, and "{compiler}" is not on PATH')


def compiler_flags(system: str, include_dirs: list[str]) -> list[str]:
    # gopy's C defines its own bool, which C23 forbids.
    flags = ["-O2", "-std=gnu17", "-DNDEBUG", *(f"-I{folder}" for folder in include_dirs)]
    if system == "windows":
        # There, Python's headers leave both of these to the compiler's command line.
        flags += ["-DMS_WIN64", *(["-DPy_GIL_DISABLED=1"] if IS_FREE_THREADED else [])]
    return flags


def linker_flags(system: str, library_dirs: list[str]) -> list[str]:
    """Python's symbols come from the running interpreter, except on Windows, where a DLL must name its imports."""
    if system == "windows":
        library = f"python{sys.version_info.major}{sys.version_info.minor}{'t' if IS_FREE_THREADED else ''}"
        return [*(f"-L{folder}" for folder in library_dirs), f"-l{library}"]
    return ["-Wl,-undefined,dynamic_lookup"] if system == "darwin" else []


def run_go_tool(*command: str) -> None:
    """It runs on this machine, whatever the extension is built for."""
    run("go", "tool", *command, GOOS="", GOARCH="", CGO_ENABLED="0")


def generate_bindings(folder: Path, system: str) -> None:
    run_go_tool("gopy", "gen", "-no-make", "-name=pyext", f"-vm={sys.executable}", f"-output={folder}", "./pyext")
    glue = folder / "pyext.go"
    # gopy's own flags would link libpython, and bake in the build machine's paths.
    source = re.sub(r"(?m)^#cgo .*\n", "", glue.read_text("utf-8"))
    # On Windows, a long has 32 bits.
    glue.write_text(source.replace("C.long(size)", "C.Py_ssize_t(size)"), "utf-8")
    run(sys.executable, "build.py", folder=folder)
    # gopy expects an earlier build to have left a header. cgo's own lets one build do.
    module = folder / "pyext.c"
    source = module.read_text("utf-8").replace("pyext_go.h", "_cgo_export.h")
    if system == "windows":
        source = source.replace(" PyInit_", " __declspec(dllexport) PyInit_")
    module.write_text(source, "utf-8")
    run_go_tool("goimports", "-w", str(glue))


class BuildGo(build_ext):
    def build_extension(self, ext: Extension) -> None:
        require_toolchain()
        system = run("go", "env", "GOOS")
        variables = {
            "CGO_ENABLED": "1",
            "CGO_CFLAGS": joined_for_go(compiler_flags(system, self.include_dirs)),
            "CGO_LDFLAGS": joined_for_go(linker_flags(system, self.library_dirs)),
        }
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        # The bindings must lie inside the Go module. The underscore hides them from `./...`.
        with tempfile.TemporaryDirectory(prefix="_bindings", dir=ROOT) as name:
            folder = Path(name)
            generate_bindings(folder, system)
            run(*GO_BUILD, "-o", target.name, folder=folder, **variables)
            shutil.move(folder / target.name, target)


setup(ext_modules=[Extension("executorch_go._pyext", sources=[])], cmdclass={"build_ext": BuildGo})
