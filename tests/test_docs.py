"""Runs the examples in the README, the docs and examples/."""

import re
import shutil
import subprocess
import sys

import checkpoints
import pytest
import torch
import transformers
from support import FORMATS, PROGRAMS, ROOT, assert_same

import executorch_go as eg

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


WITH_TESTS = ROOT / "docs/tools.md"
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
    if '"run/"' in source:
        checkpoints.export("llama", workspace)
        shutil.copytree(workspace / "base", workspace / "checkpoint")
    exec(compile(source, str(page), "exec"), {})


def test_the_examples_of_the_pytest_plugin(pytester):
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
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_demo_learns():
    output = subprocess.check_output([sys.executable, ROOT / "examples/train_tiny_phi3.py"], text=True)
    first, last = map(float, re.search(r"loss: (\S+) -> (\S+)", output).groups())
    before, after = map(int, re.findall(r"(\d) of 8 right", output))
    assert first > 4 and last < 0.5 and before < 4 and after == 8


def test_the_export_script_gives_a_dynamic_length(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from export_causal_lm import export

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.Phi3Config(vocab_size=40, pad_token_id=0, eos_token_id=1, sliding_window=2047, **sizes)
    transformers.Phi3ForCausalLM(config).bfloat16().save_pretrained(tmp_path / "base")
    base = transformers.Phi3ForCausalLM.from_pretrained(tmp_path / "base", dtype="float32")
    (tmp_path / "base/model.safetensors").unlink()
    torch.save(
        base.state_dict() | {"lm_head.weight": base.lm_head.weight.bfloat16()}, tmp_path / "base/pytorch_model.bin"
    )
    export(str(tmp_path / "base"), tmp_path, max_length=12)
    model = eg.load(tmp_path / "train.pte", [tmp_path / "base.ptd", tmp_path / "adapter.ptd"])
    assert "model.base_model.model.model.layers.0.mlp.down_proj.lora_A.default.weight" in model.state_dict()
    assert eg.DataMap(tmp_path / "base.ptd").layout("model.base_model.model.lm_head.weight").dtype == "float32"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter.ptd", "base", "base.ptd", "train.pte"]
    for length in (12, 5, 2):
        tokens = torch.randint(2, 40, (1, length))
        assert_same(model(tokens, tokens).detach(), base(tokens, labels=tokens).loss.detach())
