"""Builds the sdist, a wheel from it, and uses that wheel from outside the checkout."""

import inspect
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from types import GenericAlias

import pytest
from support import ROOT

from executorch_go._native import messages


@pytest.fixture
def checkout(tmp_path):
    """Building leaves files in the source tree, so it gets a copy."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)


@pytest.mark.slow
def test_the_wheel(checkout, tmp_path):
    subprocess.run([sys.executable, "-m", "build", checkout, "--outdir", tmp_path], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*-cp3*-*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    assert (site / "executorch_go/py.typed").exists()
    (extension,) = site.glob("executorch_go/_pyext.*")
    linked = subprocess.check_output(["readelf", "-d", extension], text=True)
    assert "libc.so" in linked and not any(word in linked for word in ("libpython", "torch", "RUNPATH", "RPATH"))
    for path in (tmp_path, os.path.expanduser("~") + "/", sys.base_prefix + "/include"):
        assert os.fsencode(path) not in extension.read_bytes()

    demo = str(ROOT / "examples/train_tiny_phi3.py")
    job = f"import runpy, executorch_go as eg; runpy.run_path({demo!r}, run_name='__main__'); print(eg._pyext.__file__)"
    output = subprocess.check_output([sys.executable, "-c", job], cwd=tmp_path, env={"PYTHONPATH": site}, text=True)
    assert "loss: " in output and str(extension) in output


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_readme_leads_from_a_file_to_a_chat_outside_the_checkout(way, checkout, tmp_path):
    """The environment is new, but borrows this one's dependencies, which are several GB."""
    from test_docs import HUB_MODEL, README, blocks, write_chat_model

    def run(*command, cwd=tmp_path, **options):
        return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True, **options).stdout

    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", checkout, "--outdir", tmp_path)
        requirement = f"{next(tmp_path.glob('*.whl'))}[train]"
    else:
        shutil.copy(ROOT / ".gitignore", checkout)
        run("sh", "-ec", "git init; git add -A; git -c user.name=t -c user.email=t@t commit -m t", cwd=checkout)
        requirement = f"executorch_go[train] @ git+file://localhost{checkout}"
    venv.create(fresh := tmp_path / "fresh")
    run(sys.executable, "-m", "pip", "--python", fresh / "bin/python", "install", "--no-deps", requirement)
    shutil.rmtree(checkout)
    (site,) = fresh.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    variables = os.environ | {"PATH": f"{fresh / 'bin'}{os.pathsep}{os.defpath}", "PYTHONPATH": ""}
    assert str(fresh) in run("python", "-c", "import executorch_go; print(executorch_go.__file__)", env=variables)
    (tmp_path / "chats.jsonl").write_text(*blocks(README, "json"))
    (commands,) = [block for block in blocks(README, "sh") if "executorch-go train" in block]
    train, chat = commands.replace(HUB_MODEL, write_chat_model(tmp_path / "base")).splitlines()
    # A model with random weights needs more than the default steps.
    run(*train.split(), "--max-steps", "150", "--learning-rate", "1e-2", env=variables)
    assert "On Gannet Rock." in run(*chat.split(), input="Where is Skerrow?\n", env=variables)


def refusal_to_build(checkout, variables):
    command = [sys.executable, "setup.py", "-q", "build_ext"]
    done = subprocess.run(command, cwd=checkout, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": ""}, "needs Go"),
        ({"CC": r"C:\msys64\bin\gcc.exe -m64"}, r'needs a C compiler, and "C:\msys64\bin\gcc.exe"'),
        ({"CC": r'"C:\Program Files\gcc.exe"'}, r'needs a C compiler, and "C:\Program Files\gcc.exe"'),
    ],
)
def test_a_missing_tool_is_named_in_one_line(variables, message, checkout):
    assert message in refusal_to_build(checkout, variables)


def test_a_compilers_path_may_have_an_apostrophe(checkout, tmp_path):
    """Outside Windows, setuptools would refuse it in CC, so it goes in Go's own settings."""
    (tmp_path / "settings").write_text("CC=C:\\O'Brien\\gcc.exe\n")
    assert '"C:\\O\'Brien\\gcc.exe" is not' in refusal_to_build(checkout, {"GOENV": tmp_path / "settings"})


def test_torchs_private_names_are_in_one_module():
    patterns = [
        r"\b(torch|Tensor|nn|forward_ad)(\.\w+)*\._(?!_)",
        r"from torch\S* import _",
        r"\._(schema|op|version|modules)\b",
        r"(?<!self)\._(parameters|buffers)\b",
        r'"_(modules|parameters|buffers)"',
    ]
    private = re.compile("|".join(patterns))
    package = ROOT / "python/executorch_go"
    users = {path.relative_to(package) for path in package.rglob("*.py") if private.search(path.read_text())}
    # `ship` runs only beside the one torch that suits ExecuTorch.
    assert {path.name for path in users if path.parts[:2] != ("_hf", "ship")} == {"_torch_private.py"}


def test_python_3_10_can_resolve_the_types_of_messages():
    """It leaves a quoted name inside `tuple[...]` a string, and msgspec then refuses the class."""

    def quotes_a_name(annotation):
        if isinstance(annotation, GenericAlias) and any(isinstance(part, str) for part in annotation.__args__):
            return True
        return any(map(quotes_a_name, getattr(annotation, "__args__", ())))

    classes = vars(messages).values()
    fields = [field for each in classes if isinstance(each, type) for field in inspect.get_annotations(each).items()]
    assert len(fields) > 100 and [name for name, annotation in fields if quotes_a_name(annotation)] == []
