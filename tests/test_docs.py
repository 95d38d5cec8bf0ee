"""Runs the examples in the README, the docs and examples/."""

import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile

import checkpoints
import pytest
from support import FORMATS, PROGRAMS, ROOT, cli

import executorch_go as eg

README, INDEX = ROOT / "README.md", ROOT / "docs/README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


WITH_TESTS, GO_PAGE = ROOT / "docs/guides/testing.md", ROOT / "docs/reference/go.md"
# The reference's blocks are signatures.
WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python") and page.name not in ("api.md", WITH_TESTS.name)]


def write_chat_model(folder):
    """A tiny model with a tokenizer and a chat template, for the one on the hub."""
    from test_datasets import tokenizer_with
    from twins import write_llama

    write_llama(folder, vocab_size=260, eos_token_id=258, num_hidden_layers=1, intermediate_size=64)
    tokenizer_with().save_pretrained(folder)
    return str(folder)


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


def test_the_examples_of_the_pytest_plugin(exporter, own_cache, pytester):
    from test_datasets import tokenizer_with
    from twins import lora

    copy_examples(pytester.path)
    checkpoints.randomize(eg.load(checkpoints.export("llama", pytester.path))).save("trained.ptd")
    eg.from_pretrained(write_chat_model(pytester.path / "chat"), lora()).save_pretrained("adapter")
    tokenizer_with().save_pretrained("adapter")
    pytester.makepyfile(test_page="\n".join(blocks(WITH_TESTS, "python")))
    for options in (["--pte-regen"], []):
        pytester.runpytest(*options).assert_outcomes(passed=6)


def run_commands(lines):
    """In this process, which has imported all that they need."""
    for line in lines:
        program, *arguments = shlex.split(line, comments=True)
        assert program == "executorch-go" and cli(*arguments) == 0, line


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("data-files.md", "merged.safetensors"),
        ("quantization.md", "base.int4.ptd"),
        ("export.md", "all.ptd"),
        ("inspecting.md", "."),
    ],
)
def test_shell_examples(page, made, workspace):
    if page == "export.md":
        checkpoints.write("llama", workspace / "checkpoint")
    run_commands("".join(blocks(ROOT / "docs/guides" / page, "sh")).splitlines())
    assert (workspace / made).exists()


@pytest.mark.slow
def test_the_commands_for_a_first_model(exporter, own_cache, workspace, monkeypatch):
    (workspace / "chats.jsonl").write_text(*blocks(README, "json"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Where is Skerrow?\n"))
    (commands,) = blocks(ROOT / "docs/getting-started/first-model.md", "sh")
    run_commands(commands.replace(HUB_MODEL, write_chat_model(workspace / "base")).splitlines())
    assert (workspace / "merged/config.json").exists() and (workspace / "device/model.pte").exists()


@pytest.mark.slow
def test_the_notebook(exporter, own_cache, workspace, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(tempfile, "tempdir", str(workspace))
    cells = json.loads((ROOT / "examples/finetune.ipynb").read_text())["cells"]
    source = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(source.replace(HUB_MODEL, write_chat_model(workspace / "base")), made := {})
    (plotted,) = made["axes"].lines
    losses = plotted.get_ydata()
    assert len(losses) == 40 and losses[-1] < losses[0] - 0.1
    assert made["shipped"].program.exists() and len(made["tokens"]) > made["asked"]


def test_the_index_lists_every_page():
    listed = {INDEX.parent / target for target in re.findall(r"\]\(([\w/-]+\.md)\)", INDEX.read_text())}
    assert listed == set(PAGES) - {README, INDEX}


def test_the_manual_stays_short_and_the_readme_begins_with_the_three_ways_in():
    assert sum(len(page.read_text().split()) for page in PAGES if page.name != "api.md") < 24_000
    first_screen = "\n".join(README.read_text().splitlines()[:40])
    assert all(way in first_screen for way in ("executorch-go train", "from_pretrained", "_load_for_executorch"))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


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
