import ctypes

import pytest
import torch
import torch.nn.functional as F
from executorch.exir.passes import _quant_patterns_and_replacements  # noqa: F401 (defines the eager operators)
from make_programs import Fn, R, T, infer
from support import assert_same, check_export, files, run_isolated, single_operator

import executorch_go as eg
from executorch_go._engine.delegates import executorch_runtime
from executorch_go._engine.operators import lookup
from executorch_go._native import go

# This registers the out variants, which the exporter needs.
executorch_runtime.import_libraries(["quantized_decomposed"])
RUNTIME = executorch_runtime.find()
Q = torch.ops.quantized_decomposed


def test_every_operator_of_the_wheel_binds():
    # Other tests may have imported the library for LLMs, of which we have only attention.
    theirs = {name for name in RUNTIME._get_operator_names() if not name.startswith(("llama::", "preprocess::"))}
    assert len(theirs) > 250
    assert theirs - set(eg._get_operator_names()) == set()
    assert theirs - set(go.tables().common_operators) == set()
    assert lookup.missing(set(go.tables().common_operators)) == []


def test_a_wide_sample_of_operators():
    def f(s, x, i):
        image, row = x.view(1, 4, 4, 4), x.view(8, 8)
        return (
            *(F.avg_pool2d(image, 2), F.adaptive_avg_pool2d(image, 3), *F.max_pool2d(image, 2, return_indices=True)),
            *(F.interpolate(image, scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear")),
            *(F.pad(image, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate")),
            *(F.group_norm(image, 2), F.pixel_shuffle(image, 2), F.pixel_unshuffle(image, 2), F.glu(row), F.elu(row)),
            *(F.gelu(row, approximate="tanh"), F.hardtanh(row), F.leaky_relu(row), torch.cdist(row, row * 2, 1.0)),
            *(torch.view_as_real(torch.fft.rfft(row)), torch.fft.irfft(torch.fft.rfft(row)), F.pdist(row)),
            *(row.var(1), *torch.var_mean(row, 0), row.prod(1), row.cumsum(0), row.amax(0), row.argmin(1), row.max()),
            *(row.diagonal(1), row.unfold(1, 3, 2), *row.unbind(0)[:2], row.flip(0), row.roll(9000, 1), row.tril()),
            *(row.repeat(2, 1), row.index_select(1, i), row.gather(0, i.expand(1, 3)), row[i, i], (row > 0).any(1)),
            *(row.scatter_add(0, i.expand(1, 3), row), row.masked_fill(row > 0, -torch.inf), row.clamp(-0.5, 0.5)),
            *(i.div(2, rounding_mode="floor"), i % 2, i.fmod(3), i << 1, i & 3, i / 2, 2**i, 1 - i, i.sum(), ~i),
            *(torch.full_like(i, 3, dtype=torch.float16), torch.arange(0.5, 3), torch.atan2(row, row.t()), row.logit()),
        )

    check_export(infer(Fn(f), (R(64), T([1, 5, 2]))))


def test_quantized_operators():
    span = (-128, 127, torch.int8)

    def f(s, x, at):
        q, channels = Q.quantize_per_tensor(x, 0.02, 3, *span), Q.quantize_per_channel(x, s.scales, s.zeros, 0, *span)
        scale, zero = Q.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        scales, zeros = Q.choose_qparams_per_token_asymmetric(x, torch.int8)
        tokens = Q.quantize_per_token(x, scales, zeros, *span)
        return (
            *(q, channels, scale, zero, scales, zeros, tokens, Q.dequantize_per_tensor(q, 0.02, 3, *span)),
            Q.dequantize_per_tensor.tensor(Q.quantize_per_tensor.tensor(x, scale, zero, *span), scale, zero, *span),
            Q.dequantize_per_channel(channels, s.scales, s.zeros, 0, *span),
            Q.dequantize_per_token(tokens, scales, zeros, *span, torch.float32),
            Q.embedding_byte(s.signed, s.groups, None, -128, 127, at),
            Q.embedding_byte.dtype(s.signed, s.groups, None, -128, 127, at, dtype=torch.float16),
            Q.embedding_4bit(s.packed, s.groups, None, -8, 7, at),
            Q.embedding_2bit(s.packed, s.groups, None, -2, 1, at),
        )

    model = Fn(
        f,
        scales=torch.rand(4, dtype=torch.float64) / 10,
        zeros=T([0, 1, -2, 3]),
        groups=torch.rand(4, 2),
        signed=torch.randint(-128, 128, (4, 8), dtype=torch.int8),
        packed=torch.randint(256, (4, 4), dtype=torch.uint8),
    )
    check_export(infer(model, (R(4, 8), T([3, 0, 3]))))


def test_quantized_operators_that_have_no_eager_form():
    """ExecuTorch's kernels are the only definition of these."""
    weight, a = torch.randint(-128, 128, (4, 6), dtype=torch.int8), torch.randint(256, (5,), dtype=torch.uint8)
    for name, arguments, out in [
        ("add", (a, 0.5, 3, 0, 255, a.flip(0), 0.25, 9, 0, 255, 0.7, 5, 0, 255), torch.empty_like(a)),
        ("mixed_mm", (R(2, 4), weight, torch.rand(4), None), torch.empty(2, 6)),
        ("mixed_linear", (R(2, 6), weight, torch.rand(4), None, None), torch.empty(2, 4)),
        ("mixed_linear", (R(2, 6), weight, torch.rand(4, 2), None, None), torch.empty(2, 4)),
    ]:
        ours = lookup.find(f"quantized_decomposed::{name}.out").function(*arguments, result=out.dtype)
        torch.testing.assert_close(ours, getattr(Q, name).out(*arguments, out=out), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def custom_program(tmp_path_factory):
    """Exported with operators that exist only while the library does."""
    with torch.library._scoped_library("notebook", "DEF") as library:
        for name in ("twice", "thrice"):
            library.define(f"{name}(Tensor x, *, int shift=0) -> Tensor")
            library.define(f"{name}.out(Tensor x, *, int shift=0, Tensor(a!) out) -> Tensor(a!)")
            library.impl(name, lambda x, shift=0: x + shift, "CompositeExplicitAutograd")
        model = Fn(lambda s, x: torch.ops.notebook.thrice(torch.ops.notebook.twice(x, shift=1)))
        path = tmp_path_factory.mktemp("custom") / "model.pte"
        path.write_bytes(infer(model, (R(2),))[0].buffer)
    return path


def test_operators_of_the_user(custom_program):
    module = eg._load_for_executorch(custom_program)
    assert module.method_meta("forward").num_inputs() == 1
    with pytest.raises(eg.Error, match=r"2 operators.*notebook::thrice.out.*notebook::twice.out") as caught:
        module(torch.ones(2))
    assert caught.value.code == 0x14

    with torch.library._scoped_library("notebook", "FRAGMENT") as library:
        # One has only a functional form, and the other only an out variant.
        library.define("twice(Tensor x, *, int shift=0) -> Tensor")
        library.impl("twice", lambda x, shift=0: x * 2 + shift, "CPU")
        library.define("thrice.out(Tensor x, *, int shift=0, Tensor(a!) out) -> Tensor(a!)")
        library.impl("thrice.out", lambda x, shift=0, out=None: out.copy_(x * 3), "CPU")
        assert module(torch.ones(2))[0].tolist() == [9, 9]


def test_a_custom_operator_that_writes_a_cache():
    with torch.library._scoped_library("caching", "DEF") as library:
        library.define("push(Tensor x, Tensor(a!) cache) -> Tensor")
        library.define("push.out(Tensor x, Tensor(a!) cache, *, Tensor(b!) out) -> Tensor(b!)")
        library.impl("push", lambda x, cache: cache.add_(x) * 2, "CPU")
        library.impl("push", lambda x, cache: torch.empty_like(x), "Meta")
        model = Fn(lambda s, x: s.cache.t().clone() + torch.ops.caching.push(x, s.cache), cache=torch.zeros(2, 2))
        check_export(infer(model, (R(2, 2),), (R(2, 2),)))

        def with_scratch_space(s, x):
            a, b = torch.zeros(2, 2), torch.zeros(2, 2)
            return torch.ops.caching.push(x, a) + a, torch.ops.caching.push(x * 10, b) + b

        check_export(infer(Fn(with_scratch_space), (R(2, 2),), (R(2, 2),)))


def floats_at(x):
    """Reads and writes through the pointer, as a C kernel does."""
    return torch.frombuffer((ctypes.c_float * x.numel()).from_address(x.data_ptr()), dtype=torch.float32).view(x.shape)


def test_a_custom_operator_gets_dense_tensors():
    def mix(x, others, cache):
        floats_at(cache).add_(floats_at(x))
        return floats_at(cache) + sum(map(floats_at, others))

    with torch.library._scoped_library("pointers", "DEF") as library:
        library.define("mix(Tensor x, Tensor[] others, Tensor(a!) cache) -> Tensor")
        library.define("mix.out(Tensor x, Tensor[] others, Tensor(a!) cache, *, Tensor(b!) out) -> Tensor(b!)")
        library.impl("mix", mix, "CPU")
        library.impl("mix", lambda x, others, cache: torch.empty_like(x), "Meta")

        def f(s, x):
            others = [x.contiguous(), s.w.t().contiguous(), x[:1].expand(3, 3).contiguous(), x.t().contiguous().sin()]
            return torch.ops.pointers.mix(x.t().contiguous(), others, s.cache)

        eager, x = Fn(f, w=R(3, 3), cache=torch.zeros(3, 3)), R(3, 3)
        program, _ = made = infer(eager, (x,), (R(3, 6)[:, ::2],), emit_mutable_buffer_names=True)
        check_export(made)
        model = eg.load(program.buffer)
        model.cache = eager.cache.t().contiguous().t()
        assert_same([model(x), model.cache], [eager(x), eager.cache])


def test_no_result_is_the_memory_of_a_file(tmp_path):
    """A write to one would end the process."""
    weight = torch.arange(6.0).reshape(2, 3)
    for name, arguments, results in [
        ("aten::_unsafe_view.out", [weight, [3, 2]], [weight.view(3, 2)]),
        ("aten::lift.out", [weight], [weight]),
        ("aten::conj_physical.out", [weight], [weight]),
        ("aten::dropout", [weight, 0.5, False], [weight]),
        ("aten::unsafe_split.Tensor_out", [weight, 1, 0], weight.split(1)),
        ("aliasing::same.out", [weight], [weight]),
        ("aliasing::pointer.out", [weight], [weight]),
    ]:
        (tmp_path / f"{name.replace(':', '_')}.pte").write_bytes(
            single_operator(name, arguments, results, constant=True)
        )
    run_isolated(
        """
        import ctypes, pathlib, torch, executorch_go as eg
        library = torch.library.Library("aliasing", "DEF")
        at = lambda x: torch.frombuffer((ctypes.c_float * 6).from_address(x.data_ptr()), dtype=x.dtype).view(2, 3)
        for name, kernel in {"same": lambda x: x, "pointer": at}.items():
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, kernel, "CPU")
        for path in pathlib.Path(sys.argv[1]).iterdir():
            module = eg._load_for_executorch(path)
            for _ in range(2):
                outputs = module.forward()
                assert torch.cat(outputs).flatten().tolist() == [0, 1, 2, 3, 4, 5], path
                outputs[0].zero_()
        """,
        tmp_path,
    )


def test_kernels_are_looked_up_for_the_device(custom_program):
    with torch.library._scoped_library("notebook", "FRAGMENT") as library:
        for name in ("twice", "thrice"):
            library.define(f"{name}(Tensor x, *, int shift=0) -> Tensor")
            library.impl(name, lambda x, shift=0: x + shift, "CPU")
        model = eg.load(custom_program)
        with pytest.raises(eg.Error, match=r"for device 'meta'.*notebook::thrice"):
            model.to("meta")
        assert model(torch.ones(2)).tolist() == [2, 2]

        library.define("gpu_only(Tensor x) -> Tensor")
        library.impl("gpu_only", lambda x: x + 1, "CUDA")
        assert lookup.find("notebook::gpu_only.out", "cuda") and not lookup.find("notebook::gpu_only.out", "cpu")


def test_dynamic_quantization_of_small_values_follows_eager():
    """ExecuTorch's kernels raise a scale to 6.1e-5, which changes nearly every one of these."""
    span = (-128, 127, torch.int8)

    def f(s, x):
        scale, zero = Q.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        scales, zeros = Q.choose_qparams_per_token_asymmetric(x, torch.int8)
        return Q.quantize_per_tensor.tensor(x, scale, zero, *span), Q.quantize_per_token(x, scales, zeros, *span)

    x = R(4, 32) * 1e-4
    made = infer(Fn(f), (x,))
    theirs = RUNTIME._load_for_executorch_from_buffer(made[0].buffer)(x)
    for ours, floored in zip(check_export(made)(x), theirs, strict=True):
        assert (ours != floored).float().mean() > 0.9


@pytest.mark.parametrize(
    "name",
    ["aten::from_file.out", "aten::save", "aten::set_.source_Tensor", "prim::Print", "__class__::x", "a b", "aten::"],
)
def test_refused_names(name):
    assert lookup.find(name) is None


def test_without_executorch():
    output = run_isolated(
        """
        sys.modules["executorch"] = None
        import torch, executorch_go as eg
        print(eg._get_registered_backend_names(), eg._is_available("XnnpackBackend"))
        module = eg._load_for_executorch(sys.argv[1])
        print(module.method_meta("forward").num_inputs())
        try:
            module(torch.ones(2, 4))
        except eg.Error as failure:
            print(failure)
        """,
        files("delegated_xnnpack")[0],
    )
    assert output.startswith("[] False\n1\n") and "XnnpackBackend" in output and "executorch_go[delegates]" in output
