"""What ExecuTorch 1.6 added to the loaders. `make test-newest` runs these with that release installed."""

import ctypes

import numpy as np
import pytest
import torch
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from make_programs import R
from support import assert_same, files, single_operator

import executorch_go as eg
from executorch_go._engine.delegates import executorch_runtime

IS_NEWER = executorch_runtime.is_newer(executorch_runtime.find())
DELEGATED = files("delegated_xnnpack")[0]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


FORMS = {
    "tensor": lambda x: x,
    "dlpack": lambda x: OnlyDLPack(x.numpy()),
    "capsule": lambda x: x.numpy().__dlpack__(),
    "memoryview": lambda x: memoryview(x.numpy()),
    "ctypes": lambda x: (ctypes.c_float * 4 * 2).from_buffer(x.numpy()),
    "result": eg.ExecuTorchResult,
}


def negation(x):
    return single_operator("aten::neg.out", [x], [x])


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_kind_of_input_bare_or_in_a_list(form):
    x = R(2, 4)
    module = eg._load_for_executorch_from_buffer(negation(x))
    method = eg._load_program_from_buffer(negation(x)).load_method("forward")
    for run in (module, module.forward, lambda given: module.run_method("forward", given), method):
        assert_same(run(form(x)), [-x])
        assert_same(run([form(x)]), [-x])
    assert_same(module.plan_execute("forward"), [-x])
    assert_same(eg.load(DELEGATED)(form(x)), eg.load(DELEGATED)(x))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_write_reaches_each_kind_of_input(form):
    cache, value = torch.zeros(1, 2, 1, 4), R(1, 1, 1, 4)
    program = single_operator("llama::update_cache.out", [value, cache, 1], [torch.zeros(1)])
    given = (ctypes.c_float * 4 * 1 * 2 * 1).from_buffer(cache.numpy()) if form is FORMS["ctypes"] else form(cache)
    eg.load(program)(value, given)
    assert torch.equal(cache[:, 1:], value)


def test_bytes_stand_only_for_bfloat16():
    x = R(2, 4).bfloat16()
    raw = x.view(torch.uint8).numpy().tobytes()
    assert_same(eg.load(negation(x))(raw), -x)
    for program, given in [(negation(x), raw[:-2]), (negation(x.half()), raw)]:
        with pytest.raises(ValueError, match="another dtype"):
            eg.load(program)(given)
    capsule = x.float().numpy().__dlpack__()
    torch.from_dlpack(capsule)
    with pytest.raises(eg.Error, match="input 0 is PyCapsule, which cannot be read"):
        eg.load(negation(x.float()))(capsule)


def test_results_on_request(monkeypatch):
    monkeypatch.setenv("EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT", "executorch")
    x = R(2, 4)
    (result,) = eg.runtime.Runtime.get().load_program(negation(x)).load_method("forward").execute([x])
    assert repr(result) == "ExecuTorchResult(shape=(2, 4), dtype=float32, device=cpu)"
    assert (result.strides, result.nbytes) == ((16, 4), 32)
    for read in (np.asarray(result), np.from_dlpack(result), torch.from_dlpack(result.to_host())):
        assert torch.equal(torch.as_tensor(np.array(read)), -x)
    if not torch.cuda.is_available():
        with pytest.raises(eg.Error, match="from_host needs CUDA"):
            eg.ExecuTorchResult.from_host(result)


def test_the_device_and_dtype_of_a_tensor():
    file = deserialize_pte_binary(negation(R(2).half()))
    file.program.execution_plan[0].values[1].val.extra_tensor_info = schema.ExtraTensorInfo(
        device_type=schema.DeviceType.CUDA, device_index=3
    )
    meta = eg._load_program_from_buffer(bytes(serialize_pte_binary(file))).method_meta("forward")
    assert (meta.input_tensor_meta(0).device(), meta.output_tensor_meta(0).device()) == ("cpu", "cuda:3")
    assert meta.input_tensor_meta(0).dtype_name() == "float16"


def with_options(path, **options):
    program = eg.runtime.Runtime.get().load_program(path, backend_options={"XnnpackBackend": options})
    return program.load_method("forward")


def test_options_mean_nothing_without_a_delegate():
    assert_same(with_options(negation(R(2)), anything=1).execute([torch.ones(2)]), [-torch.ones(2)])
    with pytest.raises(TypeError, match="a dict of options for each backend"):
        eg._load_program(DELEGATED, backend_options={"XnnpackBackend": True})


@pytest.mark.skipif(IS_NEWER, reason="needs an older ExecuTorch")
def test_what_an_older_runtime_lacks_is_refused_by_name():
    for name, use in [
        ("backend_options", lambda: with_options(DELEGATED, workspace_sharing_mode=1)),
        ("_set_option", lambda: eg._set_option("XnnpackBackend", {})),
        ("runtime.cuda", lambda: eg.runtime.cuda),
    ]:
        with pytest.raises(eg.Error, match=f"{name}.* needs ExecuTorch 1.6"):
            use()


@pytest.mark.skipif(not IS_NEWER, reason="needs ExecuTorch 1.6")
def test_options_reach_the_backend():
    assert with_options(DELEGATED, workspace_sharing_mode=1).execute([R(2, 4)])[0].shape == (2, 3)
    with pytest.raises(eg.Error, match="but was 77"):
        with_options(DELEGATED, workspace_sharing_mode=77).execute([R(2, 4)])
    registry = eg.runtime.Runtime.get().backend_registry
    for enabled in (True, False):
        registry.set_option("XnnpackBackend", {"weight_cache_enabled": enabled})
        assert registry.get_option("XnnpackBackend", {"weight_cache_enabled": False}) == {
            "weight_cache_enabled": enabled
        }
    assert eg.runtime.cuda.__name__ == "executorch.runtime.cuda"


@pytest.mark.skipif(not IS_NEWER, reason="needs ExecuTorch 1.6")
def test_a_delegates_scratch_must_lie_in_an_arena():
    file = deserialize_pte_binary(DELEGATED.read_bytes())
    method = file.program.execution_plan[0]
    call = method.chains[0].instructions[0].instr_args
    room = method.non_const_buffer_sizes[1]
    call.scratch = [schema.DelegateScratch(schema.AllocationDetails(1, 0, 0), room)]
    eg._load_program_from_buffer(bytes(serialize_pte_binary(file)))
    call.scratch[0].size += 1
    with pytest.raises(eg.Error, match=r"scratch buffer 0.*overruns an arena"):
        eg._load_program_from_buffer(bytes(serialize_pte_binary(file)))
