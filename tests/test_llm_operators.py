"""The llama:: operators, against ExecuTorch's own kernels."""

import executorch  # noqa: F401
import pytest
import torch
from make_programs import R
from support import ROOT, assert_same, run_isolated, single_operator

import executorch_go as eg
from executorch_go._cli import main
from executorch_go._engine.delegates import executorch_runtime
from executorch_go._engine.operators import llm

# This also registers ExecuTorch's wrappers, which abort the process on a bad position. Ours must be used all the same.
executorch_runtime.import_libraries(["llama", "quantized_decomposed"])
THEIRS = executorch_runtime.find()
LLMS = ROOT / "tests/data/llms"
EXPORTS = (
    "export_llm export_llm_quantized_cache export_llm_ring export_llm_xnnpack optimum_portable optimum_xnnpack".split()
)


def both(name, arguments, result):
    """The result and the arguments afterwards, from us and from ExecuTorch."""
    program = single_operator(f"llama::{name}.out", arguments, [result])
    seen = []
    for runtime in (eg, THEIRS):
        given = [each.clone() for each in arguments if isinstance(each, torch.Tensor)]
        seen.append([runtime._load_for_executorch_from_buffer(program).forward(given)[0], *given])
    return seen


def window_mask(start, count, length):
    behind = torch.arange(start, start + count)[:, None] - torch.arange(length)
    return torch.where((behind >= 0) & (behind < 3), R(count, length), -torch.inf)


CASES = [
    (start, count, kind) for start, count in [(0, 1), (0, 5), (3, 1), (4, 5)] for kind in ("causal", "mask", "all")
]


@pytest.mark.parametrize(("start", "count", "kind"), CASES)
def test_attention(start, count, kind):
    query, keys, values = R(2, count, 4, 8), R(2, 9, 2, 8), R(2, 9, 2, 8)
    options = [window_mask(start, count, 9) if kind == "mask" else None, 0.0, kind == "causal", 0.3 if start else None]
    assert_same(*both("custom_sdpa", [query, keys, values, start, *options], query))
    new = [R(2, count, 2, 8), R(2, count, 2, 8)]
    assert_same(*both("sdpa_with_kv_cache", [query, *new, keys, values, start, count, *options], query))


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize(("start", "count", "kind"), CASES[3:])
def test_quantized_attention(start, count, kind, heads_first):
    def quantized(positions, heads):
        shape = (1, heads, positions) if heads_first else (1, positions, heads)
        levels, zeros = (torch.randint(-100, 100, (*shape, width), dtype=torch.int8) for width in (32, 1))
        return levels, zeros // 10, torch.rand(*shape, 1) / 50

    (query, *for_query), (keys, *for_keys), (values, *for_values) = (
        quantized(count, 4),
        quantized(9, 2),
        quantized(9, 2),
    )
    options = [window_mask(start, count, 9) if kind == "mask" else None, 0.0, kind == "causal", None]
    arguments = [query, keys, values, start, *options, *for_query, *for_keys, *for_values, heads_first]
    assert_same(*both("custom_quantized_sdpa", arguments, query.float()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_writing_the_cache(dtype):
    value, cache = ((R(2, length, 2, 4) * 20).to(dtype) for length in (3, 6))
    positions = torch.tensor([[5, 0, 5], [1, 2, 4]])
    for name, arguments in [("update_cache", [3]), ("update_cache_with_indices", [0, positions])]:
        ours, theirs = both(name, [value, cache, *arguments], value.new_zeros(1))
        assert_same(ours[1:], theirs[1:])
        assert not torch.equal(ours[2], cache)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("update_cache", lambda x, cache: [x, cache, 5], "position 6 is outside the KV cache, whose length is 6"),
        ("update_cache", lambda x, cache: [x, cache, -1], "position -1 is outside"),
        ("update_cache", lambda x, cache: [x[:, :, :1].clone(), cache, 0], "does not fit a cache"),
        ("update_cache_with_indices", lambda x, cache: [x, cache, 0, torch.tensor([[0, 6]])], "length is 6"),
        ("update_cache_with_indices", lambda x, cache: [x, cache, 0, torch.tensor([[-1, 0]])], "position -1"),
        ("custom_sdpa", lambda x, cache: [x, cache, cache, 5, None, 0.0, True, None], "length is 6"),
        ("custom_sdpa", lambda x, cache: [x, cache, cache, 0, R(2, 5), 0.0, False, None], "2 queries and 6 keys"),
        ("sdpa_with_kv_cache", lambda x, cache: [x, x, x, cache, R(1, 6, 2, 4), 9, 2, None, 0.0, True, None], "is 6"),
    ],
)
def test_what_does_not_fit_raises_and_writes_nothing(name, arguments, message):
    x, cache = R(1, 2, 2, 4), torch.zeros(1, 6, 2, 4)
    given = arguments(x, cache)
    program = single_operator(f"llama::{name}.out", given, [x if "sdpa" in name else torch.zeros(1)])
    with pytest.raises(eg.Error, match=message):
        eg._load_for_executorch_from_buffer(program)([each for each in given if isinstance(each, torch.Tensor)])
    assert not cache.any()


def decode(module, positions=(range(3), *(range(at, at + 1) for at in range(3, 10)))):
    """A prompt, and then single tokens. export_llm takes only the first position of a call."""
    tokens = torch.arange(12)[None] * 7 % 40
    takes_each = module.method_meta("forward").input_tensor_meta(1).sizes() != (1,)
    calls = [[tokens[:, span], torch.tensor(span if takes_each else span[:1])] for span in positions]
    return [module.forward(call)[0] for call in calls]


@pytest.mark.parametrize("path", [LLMS / f"{name}.pte" for name in EXPORTS], ids=EXPORTS)
def test_real_exports(path):
    ours = eg._load_for_executorch(path)
    logits = decode(ours)
    # A level of the quantized cache may round the other way.
    tolerance = 2e-2 if "quantized" in path.name else 1e-4
    torch.testing.assert_close(logits, decode(THEIRS._load_for_executorch(str(path))), rtol=0, atol=tolerance)
    assert main(["verify", str(path)]) == main(["verify", str(path), "--runtime", "executorch"]) == 0
    if "ring" not in path.name:
        for position in (12, -1):
            with pytest.raises(eg.Error, match="KV cache, whose length is 12"):
                ours.forward([torch.ones(1, 1, dtype=torch.long), torch.tensor([position])])
        with pytest.raises(eg.Error, match="KV cache, whose length is 12"):
            ours.forward([torch.ones(1, 2, dtype=torch.long), torch.tensor([11] if "llm" in path.name else [11, 12])])
        assert_same(decode(ours), logits)


def test_the_stored_exports_use_the_operators():
    used = {name for path in LLMS.glob("*.pte") for name in eg.inspect(path)["methods"][0]["operators"]}
    assert llm.OPERATORS.keys() - used <= {"llama::sdpa_with_kv_cache.out"}


def test_they_need_no_executorch_and_a_delegated_one_no_import():
    output = run_isolated(
        """
        import os, torch, executorch_go as eg
        given = (torch.ones(1, 1, dtype=torch.long), torch.tensor([0]))
        eg.load(sys.argv[1])(*given)
        assert "executorch" not in sys.modules
        os.dup2(1, 2)
        eg.load(sys.argv[2])(*given)
        """,
        LLMS / "export_llm.pte",
        LLMS / "export_llm_xnnpack.pte",
    )
    assert output == ""
