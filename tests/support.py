"""What several test files share."""

import collections
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch

import executorch_go

ROOT = Path(__file__).parents[1]
PROGRAMS, FORMATS = ROOT / "tests/data/programs", ROOT / "tests/data/formats"
TOLERANCE = {torch.bfloat16: 5e-2, torch.float16: 5e-3}
# What each refused call of a stored case must say, in order.
REFUSALS = {
    "constant_methods": ["no method 'forwrad'"],
    "dynamic_batch": [r"must be float32\[8, 3\] at most, but has another shape"],
    "failed_call_keeps_state": ["embedding.*index out of range"],
    "index_out_of_range": ["embedding.*index out of range"],
    "scalar_inputs": ["input 1 was fixed at 0.5"],
    "view_of_map_operand": ["reads memory that nothing wrote: it has no base"],
    "wrong_inputs": [
        "takes 2 inputs .* but got 1",
        "takes 2 inputs .* but got 3",
        "input 0 .* another dtype",
        r"input 0 .* another shape: float32\[4\]",
        r"input 0 .* another shape: float32\[3, 2\]",
        "input 1 must be a tensor.* is dict",
        "input 1 must be a tensor.* is float",
    ],
}

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or resource limits")
needs_links = pytest.mark.skipif(sys.platform == "win32", reason="making links needs a privilege")


def files(name, into=None):
    """The program and data paths of a stored case, or of a writable copy of it."""
    folder = shutil.copytree(PROGRAMS / name, into / name) if into else PROGRAMS / name
    return folder / "model.pte", sorted(folder.glob("*.ptd"))


def make_old(paths):
    """On Windows, a save leaves what other saves wrote in the last minute alone."""
    for path in paths:
        os.utime(path, (1e9, 1e9))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def cli(*arguments):
    from executorch_go._cli import main

    return main(list(map(str, arguments)))


def memory_bytes(field):
    """A figure of this process, such as RssAnon."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def eager_phi3():
    """The model that the stored phi-3 cases were exported from."""
    import export_phi3_lora

    return export_phi3_lora.build("tiny")


def calls(name):
    recorded = torch.load(PROGRAMS / name / "calls.pt", weights_only=True)
    refused = [call for call in recorded if call["outputs"] is None]
    for call, message in zip(refused, REFUSALS.get(name, []), strict=True):
        call["refusal"] = message
    return recorded


def inputs(name):
    return calls(name)[0]["inputs"]


def typical_magnitude(tensor):
    """The median of the distinct magnitudes. The largest would let a mask's -1e9 excuse any error."""
    magnitudes = tensor.detach()[tensor.isfinite() & (tensor != 0)].abs().double().unique()
    return float(magnitudes.median()) if magnitudes.numel() else 0.0


def assert_same(actual, expected):
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif not isinstance(expected, torch.Tensor):
        assert type(actual) is type(expected) and actual == expected
    elif expected.is_floating_point() and expected.itemsize > 1:
        rtol = TOLERANCE.get(expected.dtype, 1e-4)
        atol = rtol * typical_magnitude(expected) + 1e-7
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    else:
        torch.testing.assert_close(actual, expected)


def replay(module, recorded):
    """Every result is overwritten before the next call, which must not notice."""
    for call in recorded:
        if call["outputs"] is None:
            with pytest.raises(executorch_go.Error, match=call["refusal"]):
                module.run_method(call["method"], call["inputs"])
            continue
        outputs = module.run_method(call["method"], call["inputs"])
        assert len(outputs) == len(call["outputs"])
        for actual, expected in zip(outputs, call["outputs"], strict=True):
            assert_same(actual, expected)
            if isinstance(actual, torch.Tensor):
                actual.fill_(1)


def steps_in(work, prefix="executorch_go::"):
    """How often each kind of step ran."""
    with torch.profiler.profile() as profile:
        work()
    return collections.Counter(e.name.removeprefix(prefix) for e in profile.events() if e.name.startswith(prefix))


def declined_in(work):
    """How often each kernel left its part of the work to PyTorch."""
    return steps_in(work, "executorch_go::declined::")


def rows_in_tiles(monkeypatch):
    """A list that gains the rows of each tile that runs, other than those of a mask."""
    from executorch_go._engine.steps.inner import InnerPlan

    rows, run = [], InnerPlan.run

    def counting(plan, given):
        outputs = run(plan, given)
        if isinstance(given[0], int) and outputs[0].dtype is not torch.bool:
            rows.append(given[0])
        return outputs

    monkeypatch.setattr(InnerPlan, "run", counting)
    return rows


def data_of(program):
    return [bytes(data) for data in program._tensor_data.values()]


def check_export(made):
    """Runs what make_programs.infer or train returned."""
    program, recorded = made
    module = executorch_go._load_for_executorch_from_buffer(program.buffer, data_of(program))
    replay(module, recorded)
    return module


def single_operator(name, arguments, results, *, constant=False, external=None):
    """A .pte that makes one call, for operators and arguments that the exporter would not emit.

    Its tensor arguments are its inputs, or with `constant` are stored in it. `results` give only shapes and dtypes.
    `external` has the keys of the arguments that come from a data file.
    """
    from executorch.exir import schema
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
    from executorch.exir.tensor import scalar_type_enum

    values, given, stored = [], [], [schema.Buffer(b"")]

    def add(value):
        values.append(schema.EValue(value))
        return len(values) - 1

    def declare(tensor, data_index=0, extra=None):
        declared = schema.Tensor(
            scalar_type=scalar_type_enum(tensor.dtype),
            storage_offset=0,
            sizes=list(tensor.shape),
            dim_order=list(range(tensor.dim())),
            requires_grad=False,
            layout=0,
            data_buffer_idx=data_index,
            allocation_info=None,
            shape_dynamism=schema.TensorShapeDynamism.STATIC,
            extra_tensor_info=extra,
        )
        return add(declared)

    def argument(value):
        for key, weight in (external or {}).items():
            if value is weight:
                place = schema.TensorDataLocation.EXTERNAL
                return declare(value, extra=schema.ExtraTensorInfo(fully_qualified_name=key, location=place))
        if isinstance(value, torch.Tensor) and constant:
            stored.append(schema.Buffer(value.numpy().tobytes()))
            return declare(value, len(stored) - 1)
        if isinstance(value, torch.Tensor):
            given.append(declare(value))
            return given[-1]
        if isinstance(value, list):
            return add(schema.BoolList(value) if type(value[0]) is bool else schema.IntList([*map(argument, value)]))
        kinds = {int: schema.Int, bool: schema.Bool, float: schema.Double}
        return add(schema.Null() if value is None else kinds[type(value)](value))

    indices = [argument(value) for value in arguments]
    outs = [declare(result) for result in results]
    returned = outs[0] if len(outs) == 1 else add(schema.TensorList(outs))
    call = schema.Instruction(schema.KernelCall(0, [*indices, *outs, returned]))
    method = schema.ExecutionPlan(
        name="forward",
        container_meta_type=schema.ContainerMetadata("", ""),
        values=values,
        inputs=given,
        outputs=outs,
        chains=[schema.Chain([], [], [call], None)],
        operators=[schema.Operator(*name.partition(".")[::2])],
        delegates=[],
        non_const_buffer_sizes=[0],
    )
    program = schema.Program(0, [method], stored, [], [], schema.SubsegmentOffsets(0, []))
    return bytes(serialize_pte_binary(PTEFile(program)))


def run_isolated(code, *arguments, fresh=False, timeout=300):
    """Runs code that could crash or hang in a process of its own, with caps on time and memory. Gives what it prints.

    Importing torch takes seconds, so unless the process must be `fresh`, it is forked from one that has done just that.
    """
    prelude = f"""
import sys
if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
sys.path[:0] = {[str(ROOT / "tests"), str(ROOT / "tools")]!r}
"""
    argv = [prelude + textwrap.dedent(code), *map(str, arguments)]
    if fresh or sys.platform != "linux":
        done = subprocess.run([sys.executable, "-c", *argv], capture_output=True, text=True, timeout=timeout)
    else:
        done = run_forked(argv, timeout)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def run_forked(argv, timeout):
    context = multiprocessing.get_context("forkserver")
    # The first backward pass would import the last two.
    context.set_forkserver_preload(
        ["pytest", "torch", "torch.distributed.tensor", "torch.fx.experimental.symbolic_shapes"]
    )
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        process = context.Process(target=run_as_main, args=(argv, dict(os.environ), stdout.name, stderr.name))
        process.start()
        process.join(timeout)
        process.kill()
        process.join()
        return subprocess.CompletedProcess(argv, process.exitcode, stdout.read(), stderr.read())


def run_as_main(argv, environment, stdout, stderr):
    os.dup2(os.open(stdout, os.O_WRONLY), 1)
    os.dup2(os.open(stderr, os.O_WRONLY), 2)
    os.environ.clear()
    os.environ.update(environment)
    source, *sys.argv[1:] = argv
    exec(source, {"__name__": "__main__"})


def in_a_forked_child(work):
    process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def without_gradients(model, *given):
    """A spawned process can run only what it can import."""
    with torch.no_grad():
        return model(*given).item()
