"""Runs the examples in the README, the docs and examples/."""

import re
import shlex
import shutil
import subprocess
import sys

import checkpoints
import pytest
from support import FORMATS, PROGRAMS, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


WITH_TESTS, GO_PAGE = ROOT / "docs/tools.md", ROOT / "docs/go.md"
# The reference's blocks are signatures.
WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python") and page.name not in ("api.md", WITH_TESTS.name)]


def copy_examples(folder):
    for path in [*(PROGRAMS / "phi3_lora_split").iterdir(), *FORMATS.glob("*_1.4.*")]:
        shutil.copy(path, folder)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Not pytester's, which would forget the modules that an export imports."""
    copy_examples(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_python_examples(page, workspace):
    source = "\n".join(blocks(page, "python"))
    if '"run/"' in source or '"checkpoint/"' in source:
        checkpoints.export("llama", workspace)
        shutil.copytree(workspace / "base", workspace / "checkpoint")
    exec(compile(source, str(page), "exec"), {})


def test_the_examples_of_the_pytest_plugin(exporter, pytester):
    copy_examples(pytester.path)
    pytester.makepyfile(test_page="\n".join(blocks(WITH_TESTS, "python")))
    for options in (["--pte-regen"], []):
        pytester.runpytest(*options).assert_outcomes(passed=4)


@pytest.mark.parametrize(("page", "made"), [("tools.md", "merged.safetensors"), ("quantization.md", "base.int4.ptd")])
def test_shell_examples(page, made, workspace):
    for block in blocks(ROOT / "docs" / page, "sh"):
        subprocess.run(["sh", "-ec", block], check=True, capture_output=True)
    assert (workspace / made).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-").replace("'", "") for heading in headings]


def test_the_demo_learns():
    output = subprocess.check_output([sys.executable, ROOT / "examples/train_tiny_phi3.py"], text=True)
    first, last = map(float, re.search(r"loss: (\S+) -> (\S+)", output).groups())
    before, after = map(int, re.findall(r"(\d) of 8 right", output))
    assert first > 4 and last < 0.5 and before < 4 and after == 8


def test_the_go_example_prints_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.setenv("CGO_ENABLED", "0")
    (program,), (expected,) = blocks(GO_PAGE, "go"), blocks(GO_PAGE, "text")
    (tmp_path / "main.go").write_text(program)
    # With the checksums at hand, Go need not ask the network for them.
    shutil.copy(ROOT / "go.sum", tmp_path)

    for line in "".join(blocks(GO_PAGE, "sh")).splitlines():
        # Go's build cache goes by the checkout's path, so a link in a new folder would be compiled on every run.
        command = [word.replace("../executorch_go", str(ROOT)) for word in shlex.split(line)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
    assert done.stdout == expected


def test_the_go_page_lists_every_public_package():
    folders = {path.parent.name for path in ROOT.glob("*/*.go")} - {"pyext"}
    assert set(re.findall(r"^\| `executorch_go/(\w+)` \|", GO_PAGE.read_text(), re.MULTILINE)) == folders
