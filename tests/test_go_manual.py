"""Follows docs/go.md in a module of its own."""

import re
import shlex
import shutil
import subprocess

from support import ROOT, blocks

PAGE = ROOT / "docs/go.md"
CHECKOUT = "../executorch_go"


def test_the_example_prints_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.setenv("CGO_ENABLED", "0")
    (program,), (expected,) = blocks(PAGE, "go"), blocks(PAGE, "text")
    (tmp_path / "main.go").write_text(program)
    # With the checksums at hand, Go need not ask the network for them.
    shutil.copy(ROOT / "go.sum", tmp_path)

    for line in "".join(blocks(PAGE, "sh")).splitlines():
        # Go's build cache goes by the checkout's path, so a link in a new folder would be compiled on every run.
        command = [word.replace(CHECKOUT, str(ROOT)) for word in shlex.split(line)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
    assert done.stdout == expected


def test_the_page_lists_every_public_package():
    folders = {path.parent.name for path in ROOT.glob("*/*.go")} - {"pyext"}
    assert set(re.findall(r"^\| `executorch_go/(\w+)` \|", PAGE.read_text(), re.MULTILINE)) == folders
