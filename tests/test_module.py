"""ExecuTorch's loaders: their errors, their timing, and what they accept."""

import gc
import mmap

import numpy as np
import pytest
import torch
from support import FORMATS, assert_same, calls, files, inputs

import executorch_go as eg

A = torch.ones(2, 2)


@pytest.mark.parametrize(
    ("given", "message", "code"),
    [
        ((A,), "takes 2 inputs .* but got 1", 0x12),
        ((A, A.double()), r"input 1 must be float32\[2, 2\], but has another dtype: float64", 0x12),
        ((torch.ones(3, 2), A), r"input 0 must be float32\[2, 2\], but has another shape: float32\[3, 2\]", 0x10),
        ((A, "text"), "input 1 must be a tensor.* is str", 0x12),
        ((A, A.to_sparse()), "input 1 must be an ordinary dense tensor", 0x12),
        ((A, np.array([["a"] * 2] * 2)), "NumPy dtype", 0x12),
    ],
)
def test_wrong_inputs_are_explained(given, message, code):
    module = eg._load_for_executorch(*files("wrong_inputs"))
    with pytest.raises(eg.Error, match=rf"method 'forward' of .*model\.pte.*{message}") as caught:
        module.forward(given)
    assert caught.value.code == code
    assert_same(module.forward((A, A)), [A + A])


def test_exception_types_are_executorchs(capfd):
    module = eg._load_for_executorch(*files("scalar_inputs"))
    meta = module.method_meta("forward")
    for kind, call in [
        (TypeError, lambda: module.forward(A)),
        (TypeError, lambda: eg._load_for_executorch(3)),
        (TypeError, lambda: eg._load_for_executorch_from_buffer("text")),
        (IndexError, lambda: meta.input_tensor_meta(1)),
        (IndexError, lambda: meta.output_tensor_meta(-1)),
        (KeyError, lambda: eg.runtime.Runtime.get().load_program(files("scalar_inputs")[0]).load_method("other")),
        (RuntimeError, lambda: module.run_method("other")),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, eg.Error)
    assert capfd.readouterr() == ("", "")


def test_arrays_of_any_kind_are_accepted():
    module, x = eg._load_for_executorch(*files("wrong_inputs")), np.arange(4, dtype="float32").reshape(2, 2)
    for given in (
        x,
        x[::-1],
        x.astype(">f4"),
        np.broadcast_to(x[0], (2, 2)),
        np.frombuffer(b"." + x.tobytes(), "f4", offset=1).reshape(2, 2),
    ):
        assert module((given, A))[0].tolist() == (given + 1).tolist()


def test_timing_of_errors(tmp_path):
    program, data = files("phi3_lora_split")
    for paths in [(tmp_path / "absent.pte",), (program, tmp_path / "absent.ptd")]:
        with pytest.raises(eg.Error, match=r"absent\.pt.*no such file") as caught:
            eg._load_for_executorch(*paths)
        assert caught.value.code == 0x22
    (junk := tmp_path / "junk.ptd").write_bytes(b"invalid bytes")
    for paths, message in [
        (None, "none was given.*embed_tokens"),
        (junk, r"junk\.ptd"),
        (data[1], "(?s)lora_A.*is in none.*lora_B"),
        ([*data, data[0]], r"is in both .*adapter\.ptd"),
    ]:
        module = eg._load_for_executorch(program, paths)
        assert len(module.run_method("__et_training_fqn_forward")) == 8
        with pytest.raises(eg.Error, match=message):
            module.forward(inputs("phi3_lora_split"))


def test_a_layout_mismatch_names_both_layouts(tmp_path):
    eg.save_ptd({"weight": torch.ones(3, 2), "bias": b"12345678"}, tmp_path / "wrong.ptd")
    module = eg._load_for_executorch(FORMATS / "external_1.4.pte", tmp_path / "wrong.ptd")
    with pytest.raises(
        eg.Error, match=r'(?s)"weight" should be float32\[2, 3\], but is float32\[3, 2\].*opaque'
    ) as caught:
        module(torch.ones(1, 3))
    assert caught.value.code == 0x24


def test_buffers_are_kept_alive_and_not_copied():
    program, data = files("phi3_lora_external")
    with open(program, "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    weights = bytearray(data[0].read_bytes())
    module = eg._load_for_executorch_from_buffer(mapped, np.frombuffer(weights, np.uint8))
    del mapped
    gc.collect()
    call = calls("phi3_lora_external")[0]
    assert_same(module.forward(call["inputs"]), call["outputs"])
    weights[len(weights) // 2 :] = bytes(len(weights) - len(weights) // 2)
    assert module.forward(call["inputs"])[0] != call["outputs"][0]


def test_plan_execute_repeats_the_last_inputs():
    module = eg._load_for_executorch(*files("counter_state"))
    with pytest.raises(eg.Error, match="not been given inputs"):
        module.plan_execute("forward")
    module(torch.ones(2))
    assert module.plan_execute("forward")[0].tolist() == [14, 14]


def test_methods_by_parts_and_attributes():
    program = eg._load_program(files("counter_state")[0])
    method, x = program.load_method("forward"), torch.ones(2)
    for premature in (method.execute, method.get_outputs):
        with pytest.raises(eg.Error, match="first"):
            premature()
    method.set_inputs([x])
    x += 100
    method.get_attribute("count").fill_(1)
    method.execute()
    method.get_outputs()[0].zero_()
    assert method.get_outputs()[0].tolist() == [4, 4] and method.get_attribute("count").tolist() == [2, 2]
    assert program.load_method("forward").get_attribute("count").tolist() == [5, 5]
    with pytest.raises(eg.Error, match="no attribute 'other'"):
        method.get_attribute("other")


def test_writing_to_a_constant_attribute_reaches_nothing():
    method = eg._load_program(FORMATS / "external_1.4.pte", data_path=FORMATS / "external_1.4.ptd").load_method(
        "forward"
    )
    method.get_attribute("bias").zero_()
    assert method(torch.ones(1, 3))[0].tolist() == [26, 64]


@pytest.mark.parametrize("bundle", sorted(FORMATS.glob("*.bpte")), ids=lambda path: path.stem)
def test_bundled_programs(bundle):
    data = FORMATS / bundle.with_suffix(".ptd").name.replace("bundle", "external")
    module = eg._load_bundled_program_from_buffer(bundle.read_bytes(), data_path=data)
    verify = module.verify_result_with_bundled_expected_output
    assert verify("forward", 0)[0].tolist() == [26, 64]
    with pytest.raises(eg.Error, match=r"1 of 2 elements differ.*at \[1\]: got 40, expected 40.5"):
        verify("forward", 2)
    verify("forward", 2, atol=1)
    with pytest.raises(eg.Error, match="no test case 3"):
        verify("forward", 3)
    bare = eg._load_bundled_program_from_buffer(bundle.read_bytes())
    for loaded in (
        eg._load_for_executorch_from_bundled_program(*args) for args in [(module,), (bare, data.read_bytes())]
    ):
        assert loaded(torch.zeros(1, 3))[0].tolist() == [20, 40]


def test_thread_pool():
    before = eg._threadpool_get_thread_count()
    try:
        eg._unsafe_reset_threadpool(3)
        assert eg._threadpool_get_thread_count() == torch.get_num_threads() == 3
    finally:
        eg._unsafe_reset_threadpool(before)
