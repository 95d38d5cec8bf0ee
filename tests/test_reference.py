"""Checks that every public name is documented, and that docs/reference/api.md says what the docstrings do."""

import inspect
import re

import pytest
from support import ROOT

import executorch_go as eg

pytest.importorskip("griffe2md", reason="griffe2md needs Python 3.11")

import griffe
import make_reference

# Only the package constructs these, so the arguments of their constructors are not public.
NOT_CONSTRUCTED = set(
    """
    BackendRegistry BundledModule BundledTestCase CausalLM ExecuTorchMethod ExecuTorchModule ExecuTorchProgram
    ExecuTorchResult ExecuTorchSGD Method MethodMeta Model OperatorRegistry Program PyDataLoader Quantized Report
    Runtime Shipped TensorInfo TensorLayout pte_regression
    """.split()
)


@pytest.fixture(autouse=True)
def in_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


def committed_page():
    return make_reference.PAGE.read_text(encoding="utf-8")


def names_under(kind, entry):
    sections = entry.docstring.parsed if entry.docstring else []
    return [item.name.lstrip("*") for section in sections if section.kind.value == kind for item in section.value]


def gaps(entry, public):
    if not entry.docstring:
        yield f"{entry.path} has no docstring"
    elif entry.is_function or entry.is_class:
        parameters = [] if entry.name in NOT_CONSTRUCTED else entry.parameters
        arguments = [parameter.name for parameter in parameters if parameter.name != "self"]
        if names_under("parameters", entry) != arguments:
            yield f"{entry.path} must have Args for {arguments}"
    members = make_reference.public_members(entry, public)
    fields = names_under("attributes", entry)
    for name in sorted(set(fields) - {member.name for member in members}):
        yield f"{entry.path} has no attribute {name}"
    for member in members:
        if member.name not in fields:
            yield from gaps(member, public)


def test_every_public_name_documents_its_arguments():
    sections = make_reference.public_names(make_reference.load_package())
    entries = [entry for section in sections.values() for entry in section]
    public = {entry.canonical_path for entry in entries}
    assert [gap for entry in entries for gap in gaps(entry, public)] == []


def test_gaps_are_noticed():
    source = '''
        class Thing:
            """A thing.

            Attributes:
                gone: It was removed.
            """

            def __init__(self, size):
                self.size = size

            def bare(self): ...

            def grow(self, by, *, twice=False):
                """Grows.

                Args:
                    by: How much.
                """
    '''
    with griffe.temporary_visited_module(source, docstring_parser="google") as module:
        assert list(gaps(module["Thing"], set())) == [
            "module.Thing must have Args for ['size']",
            "module.Thing has no attribute gone",
            "module.Thing.size has no docstring",
            "module.Thing.bare has no docstring",
            "module.Thing.grow must have Args for ['by', 'twice']",
        ]


def test_the_page_is_up_to_date():
    is_current = committed_page() == make_reference.page()
    assert is_current, "docs/reference/api.md is out of date; run `make reference`"


def test_the_page_has_what_importing_gives():
    expected = {"pte_regression", "pte_regression.check"}
    for module in (eg, eg.runtime, eg.testing):
        for name in module.__all__ if module is eg else set(module.__all__) - set(eg.__all__):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            own = vars(value) if inspect.isclass(value) else {}
            methods = [key for key in own if inspect.isroutine(own[key]) or isinstance(own[key], property)]
            expected |= {path, *(f"{path}.{key}" for key in methods if not key.startswith("_"))}
    assert expected - set(re.findall(r"^#+ `(.*)`", committed_page(), re.MULTILINE)) == set()


def test_the_page_links_to_its_own_headings_and_names_no_private_module():
    page = committed_page()
    anchors = [make_reference.anchor(heading) for heading in re.findall(r"^#+ (.*)", page, re.MULTILINE)]
    assert len(anchors) == len(set(anchors))
    assert set(re.findall(r"\]\((.*?)\)", page)) - set(anchors) == set()
    assert re.findall(r"executorch_go\._\w+\.\w+", page) == []
