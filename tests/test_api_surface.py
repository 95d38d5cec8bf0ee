"""Compares our API with the installed ExecuTorch wheel's."""

import importlib
import importlib.util
import inspect
import re
import sys
from pathlib import Path

import executorch  # noqa: F401
import pytest
from support import PROGRAMS, files, run_isolated

import executorch_go as eg
from executorch_go._engine.delegates import executorch_runtime

PORTABLE = executorch_runtime.find()
NATIVE = sys.modules[PORTABLE._load_program.__module__]
MODULES = {
    PORTABLE.__name__: eg,
    NATIVE.__name__: eg,
    "executorch.extension.pybindings.data_loader": eg,
    "executorch.extension.training": eg,
    "executorch.extension.training.pybindings._training_lib": eg,
    "executorch.runtime": eg.runtime,
}
IS_NEWER = executorch_runtime.is_newer(PORTABLE)
# The classes behind runtime.cuda, which is ExecuTorch's own, and two helpers that no caller uses.
NOT_OFFERED = {"_CudaStream", "_CallerStreamScope", "_LightweightExperimentalWarning", "_ExecuTorchResultFlatBuffer"}
PYBIND_PLUMBING = {"_pybind11_conduit_v1_", "__entries", "__members__", "__getstate__", "__setstate__", "name", "value"}


def their_signatures(function):
    """Each overload's names and default texts."""
    if inspect.isfunction(function):
        parameters = inspect.signature(function).parameters.values()
        return [[(p.name, None if p.default is p.empty else repr(p.default)) for p in parameters]]
    lines = re.findall(r"^(?:\d\. )?\w+\((.*)\) -> ", function.__doc__ or "", re.MULTILINE)
    pattern = r"(?:^|, )(\w+): (?:[^,=\[]|\[[^\]]*\])+(?:= ([^,]+))?"
    return [[(name, default or None) for name, default in re.findall(pattern, line)] for line in lines]


def mismatches(label, theirs, ours):
    if ours is None:
        yield f"{label} is missing"
        return
    for signature in their_signatures(theirs):
        if label.endswith("__init__") and not inspect.isfunction(theirs):
            continue
        mine = inspect.signature(ours).parameters
        for position, (name, default) in enumerate(signature):
            if name == "self" or re.fullmatch(r"arg\d", name):
                continue
            if name not in mine:
                yield f"{label} lacks {name}"
            elif list(mine).index(name) != position and mine[name].kind is not mine[name].KEYWORD_ONLY:
                yield f"{label} has {name} in another place"
            elif default and default.replace("[]", "()") != repr(mine[name].default):
                yield f"{label}: {name} defaults to {mine[name].default!r}, not {default}"


def walk(module, ours):
    for name, member in vars(module).items():
        if not callable(member) or not getattr(member, "__module__", "").startswith("executorch."):
            continue
        if name in NOT_OFFERED:
            continue
        mine = getattr(ours, name, None)
        if not inspect.isclass(member) or mine is None:
            yield from mismatches(name, member, mine)
            continue
        for key, attribute in vars(member).items():
            if (key in PYBIND_PLUMBING and name == "Verification") or (
                key.startswith(("_pybind", "__")) and not callable(attribute)
            ):
                continue
            if key.startswith("_pybind") or (name, key) == ("Verification", "__int__"):
                continue
            if inspect.isroutine(attribute) and not isinstance(attribute, staticmethod) and name != "Verification":
                yield from mismatches(f"{name}.{key}", getattr(member, key), getattr(mine, key, None))
            elif not hasattr(mine, key):
                yield f"{name}.{key} is missing"


@pytest.mark.parametrize("name", MODULES)
def test_we_lack_nothing(name):
    assert list(walk(importlib.import_module(name), MODULES[name])) == []


def test_the_walk_notices_a_gap():
    def renamed(file, data_path=0):
        pass

    found = list(mismatches("load", NATIVE._load_for_executorch, renamed))
    assert "load lacks program_path" in found and "load: data_path defaults to 0, not None" in found
    assert int(eg.Verification.InternalConsistency) == 1 and str(eg.Verification(0)) == str(NATIVE.Verification(0))


@pytest.mark.parametrize("name", sorted({path.name for path in PROGRAMS.iterdir()} - {"scalar_inputs"}))
def test_metadata_reads_the_same(name):
    def facts(info):
        newer = [info.dtype_name(), info.device()] if IS_NEWER else [repr(info)]
        return [info.sizes(), info.dtype(), info.is_memory_planned(), info.nbytes(), *newer]

    theirs, ours = (module._load_program(str(files(name)[0])) for module in (PORTABLE, eg))
    assert ours.num_methods() == theirs.num_methods()
    for index in range(theirs.num_methods()):
        want, got = (program.method_meta(program.get_method_name(index)) for program in (theirs, ours))
        assert (IS_NEWER or repr(got) == repr(want)) and got.num_attributes() == want.num_attributes()
        for position in range(want.num_attributes()):
            assert facts(got.attribute_tensor_meta(position)) == facts(want.attribute_tensor_meta(position))
        for position in range(want.num_inputs()):
            assert facts(got.input_tensor_meta(position)) == facts(want.input_tensor_meta(position))


@pytest.mark.slow
def test_the_wheels_own_tests_pass_under_install(tmp_path):
    root = Path(importlib.util.find_spec("executorch").submodule_search_locations[0])
    patterns = [
        "extension/pybindings/test/test_*.py",
        "extension/training/pybindings/test/test.py",
        "runtime/test/test_*.py",
    ]
    paths = [path for pattern in patterns for path in root.glob(pattern)]
    modules = [".".join(path.relative_to(root.parent).with_suffix("").parts) for path in paths]
    output = run_isolated(
        """
        import unittest, executorch_go
        from newer_differences import without_differences
        executorch_go.install()
        # Two tests of 1.6 count on another having imported this.
        import executorch.kernels.quantized
        import executorch.runtime
        assert executorch.runtime.Runtime is executorch_go.runtime.Runtime
        suite = unittest.defaultTestLoader.loadTestsFromNames(sys.argv[2:])
        suite = without_differences(suite) if sys.argv[1] == "True" else suite
        result = unittest.TextTestRunner(buffer=True).run(suite)
        print("ran", result.testsRun)
        sys.exit(not result.wasSuccessful())
        """,
        IS_NEWER,
        *modules,
        timeout=900,
    )
    assert int(output.split()[-1]) >= 50


@pytest.mark.parametrize("installed", [True, False])
def test_install_is_undone(installed):
    run_isolated(
        """
        import importlib, torch, pytest, executorch_go as eg
        if sys.argv[2] == "False":
            class Absent:
                def find_spec(name, *rest):
                    if name.startswith("executorch."): raise ModuleNotFoundError(name, name=name)
                    if name == "executorch": raise ModuleNotFoundError(name, name=name)
            sys.meta_path.insert(0, Absent)
        with eg.install():
            from executorch.extension.pybindings import portable_lib
            from executorch.extension.training import get_sgd_optimizer
            assert portable_lib._load_program is eg._load_program and get_sgd_optimizer is eg.get_sgd_optimizer
            if sys.argv[2] == "True":
                assert portable_lib._load_for_executorch(sys.argv[1])(torch.ones(2, 4))[0].shape == (2, 3)
            assert importlib.import_module(portable_lib.__name__) is portable_lib
        if sys.argv[2] == "True":
            from executorch.extension.pybindings import portable_lib
            from executorch.runtime import Runtime
            assert portable_lib._load_program is not eg._load_program and Runtime is not eg.runtime.Runtime
        else:
            assert not [name for name in sys.modules if name.partition(".")[0] == "executorch"]
        """,
        files("delegated_xnnpack")[0],
        installed,
    )
