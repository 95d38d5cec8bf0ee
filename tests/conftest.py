import collections
import contextlib
import gc
import hashlib
import importlib.metadata
import itertools
import os
import shutil
import sys
import traceback
from pathlib import Path

import make_programs
import pytest
import torch
from _pytest.pytester import SysModulesSnapshot

import executorch_go

# ExecuTorch's exporter runs the flatc that its wheel installs beside Python.
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
# Importing and tracing make millions of objects, and by default the collector takes a quarter of their time.
gc.set_threshold(50_000)

EXPORTER = set("accelerate datasets executorch matplotlib peft pytorch_tokenizers torchao transformers trl".split())


def pytest_addoption(parser):
    parser.addoption(
        "--without-exporter", action="store_true", help="skip the tests that need ExecuTorch or Hugging Face's packages"
    )


def skip_if_it_needs_the_exporter(config, failure):
    if not config.getoption("without_exporter") or (failure.name or "").partition(".")[0] not in EXPORTER:
        return
    # If the product itself lets such an error out, that is a fault.
    package = Path(executorch_go.__file__).parent
    if not any(package in Path(frame.filename).parents for frame in traceback.extract_tb(failure.__traceback__)):
        pytest.skip(f"needs {failure.name}", allow_module_level=True)


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as failure:
            was_asked_for = self.session.isinitpath(self.path)
            if isinstance(failure.__cause__, ModuleNotFoundError) and not was_asked_for:
                skip_if_it_needs_the_exporter(self.config, failure.__cause__)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ModuleNotFoundError as failure:
        skip_if_it_needs_the_exporter(item.config, failure)
        raise


pytest_runtest_setup = pytest_runtest_call


def pytest_configure(config):
    """Starts from the exports that `make exports` stored. Their names are digests, so a stale one is not found."""
    stored = Path(__file__).parent / "data/exports"
    if stored.exists() and not hasattr(config, "workerinput"):
        shutil.copytree(stored, config.cache.mkdir("exports"), dirs_exist_ok=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = collections.defaultdict(itertools.count)
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if sampled and next(cases[item.function]) % sampled.args[0]:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Each full collection would otherwise walk all of torch, transformers and ExecuTorch."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def pytester(request, tmp_path_factory, monkeypatch):
    """Forgets only the modules that a test wrote. A library imported again would register its operators twice."""
    written = str(tmp_path_factory.getbasetemp())

    def is_library(name):
        return written not in str(getattr(getattr(sys.modules[name], "__spec__", None), "origin", ""))

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot", lambda preserve: SysModulesSnapshot(is_library))
    return request.getfixturevalue("pytester")


@pytest.fixture
def exporter():
    """Under --without-exporter, skips the test before its other fixtures start."""
    importlib.import_module("executorch")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """For what the package keeps in Hugging Face's cache."""
    importlib.import_module("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def kept_export(request):
    """Runs a slow export once, and keeps its folder until the test file, a tool or the exporter changes."""

    def export(name, make):
        versions = [importlib.metadata.version(package) for package in ("executorch", "torch", "transformers", "peft")]
        tools = [Path(make_programs.__file__).with_name(name) for name in ("export_phi3_lora.py", "make_programs.py")]
        sources = [*(path.read_text() for path in [request.path, *tools]), *versions]
        digest = hashlib.sha256("".join(sources).encode()).hexdigest()[:12]
        folder = request.config.cache.mkdir("exports") / f"{name}-{digest}"
        if not folder.exists():
            scratch = folder.with_suffix(f".{os.getpid()}")
            make_programs.write(make(), scratch)
            with contextlib.suppress(OSError):  # another worker was quicker
                scratch.rename(folder)
        return folder

    return export


@pytest.fixture
def run(tmp_path):
    """The folder of a tiny Llama's export. Its checkpoint is tmp_path/base."""
    import checkpoints

    return checkpoints.export("llama", tmp_path)


@pytest.fixture
def model(run):
    import checkpoints

    return checkpoints.randomize(executorch_go.load(run))
