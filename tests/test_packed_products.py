"""Products and lookups on quantized weights, against eager PyTorch on the dequantized ones."""

import itertools
import os

import pytest
import torch
import torch.nn.functional as F
from decoders import needs_kernels
from make_programs import Fn, R, train
from packing import DTYPES, dequantized, pack, product_files
from support import FORMATS, assert_same, calls, files, inputs, replay, run_isolated, single_operator

import executorch_go as eg
from executorch_go import _inspect, _planning
from executorch_go._engine.kernels import native
from executorch_go._engine.operators import quantized

PROGRAM, (ADAPTER, BASE) = files("phi3_lora_split")
PACKED = [FORMATS / "packed_1.ptd", ADAPTER]


@pytest.fixture(params=["go", "go expands", "portable"])
def path(request, monkeypatch):
    """Gives the names of the kernels in Go that ran. With "go expands", products go as on a processor with bfloat16."""
    ran, run = set(), native.Kernel.run

    def watched(kernel, tensors):
        if (request.param == "go expands" and kernel._name == "product") or not run(kernel, tensors):
            return False
        ran.add(kernel._name)
        return True

    monkeypatch.setattr(native.Kernel, "run", watched)
    # Panels are sized from this.
    monkeypatch.setattr(_planning, "LARGE_BYTES", 512)
    if request.param == "portable":
        monkeypatch.setenv("EXECUTORCH_GO_KERNELS", "0")
    else:
        needs_kernels()
    yield
    assert {"go": "product" in ran, "go expands": "expansion" in ran, "portable": not ran}[request.param]


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("exporter")
def test_products(dtype, transposed, path, tmp_path):
    packings = [
        (4, 32, 70, 300),
        (4, 64, 290, 128),
        (4, 0, 5, 75),
        (4, 24, 33, 200),
        (8, 0, 130, 1100),
        (8, 32, 1, 33),
        (4, 224, 200, 500),
    ]
    for bits, group, height, width in packings:
        weight = R(height, width).to(dtype)
        expanded = dequantized(weight, bits, group).double()
        for rows in (1, 7, 17, 70):
            x = R(width if transposed else height, rows).to(dtype).t()
            program, base = product_files(tmp_path, x.contiguous(), weight, transposed=transposed)
            model = eg.load(program, pack(program, base, bits=bits, group_size=group))
            assert_same(model(x), (x.double() @ (expanded.t() if transposed else expanded)).to(dtype))


@pytest.mark.usefixtures("exporter")
def test_the_profile_counts_a_product_that_go_declines(tmp_path, monkeypatch):
    needs_kernels()
    x, weight = R(70, 256), R(512, 256)
    program, base = product_files(tmp_path, x, weight)
    packed = eg.load(program, pack(program, base))
    (other := tmp_path / "other").mkdir()
    wide = eg.load(*product_files(other, R(2, 1024), R(1024, 1024)))
    monkeypatch.setattr(native.Kernel, "run", lambda *_: False)
    with torch.profiler.profile() as profile:
        packed(x)
        torch.vmap(wide)(R(3, 2, 1024))
    declined = [event.name.rpartition("::")[2] for event in profile.events() if "::declined::" in event.name]
    assert declined == ["product", "expansion", "product"]


@pytest.mark.usefixtures("exporter")
def test_weights_in_16_bits_are_rounded_as_those_dtypes_do(path, tmp_path):
    for dtype in DTYPES[1:]:
        weight, x = R(64, 96).to(dtype), torch.eye(96, dtype=dtype)
        for part in (x[:3], x):
            program, base = product_files(tmp_path, part, weight)
            assert torch.equal(eg.load(program, pack(program, base))(part), dequantized(weight).t()[: len(part)])


def test_graphs_that_dequantize(path):
    replay(eg._load_for_executorch(*files("train_dequantized_weights")), calls("train_dequantized_weights"))


def assert_expands_nothing(program, products):
    text = _inspect.plan_text(program, None)
    assert text.count("kernel product{int") == products and "mm.out" not in text


def test_each_way_to_dequantize_is_found():
    assert_expands_nothing(files("train_dequantized_weights")[0], products=32)


def test_torchaos_unwrapped_weights(kept_export):
    def make():
        from torchao import quantization as ao
        from torchao.utils import unwrap_tensor_subclass

        configs = [
            ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
            ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), mapping_type=ao.MappingType.ASYMMETRIC),
            ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)),
            ao.Int8WeightOnlyConfig(),
        ]
        net = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in configs]).requires_grad_(False)
        for layer, config in zip(net, configs, strict=True):
            ao.quantize_(layer, config)
        net = unwrap_tensor_subclass(net).requires_grad_(False)
        model = Fn(lambda s, x: s.net(x * s.gain).square().sum(), net=net, gain=torch.nn.Parameter(torch.ones(64)))
        return train(model, (R(2, 3, 64),))

    folder = kept_export("torchao", make)
    replay(eg._load_for_executorch(folder / "model.pte"), torch.load(folder / "calls.pt"))
    assert_expands_nothing(folder / "model.pte", products=8)


def test_what_only_resembles_a_dequantization_stays_right(kept_export):
    def forward(s, x):
        x, q = x * s.gain, s.q.float()
        weights = [
            q * s.trained,
            q * s.by_row * s.by_column,
            (q * s.by_row).bfloat16().half().float(),
            q * s.by_row - 1,
            torch.sub(q, s.by_row, alpha=3) * 2,
            (s.q - s.q[:, :1]).float(),
            s.q.to(torch.uint8).float(),
            (q.view(4, 2, 8) * s.by_column).view(8, 8).t(),
            (q.view(4, 16) * s.by_row[:4]).view(8, 8),
            (q.view(8, 2, 4) * s.by_column[:4]).view(8, 8),
            (q.t().reshape(8, 2, 4) * s.by_column[:2, None]).view(8, 8),
            q * x[:1],
            (q - s.by_row).int().float() * s.by_column,
            (q - s.by_row).bfloat16().float() * s.by_column,
        ]
        results = torch.stack([F.linear(x, weight) for weight in weights])
        return results.tanh().sum(), results.detach()

    def make():
        trained = {"gain": torch.nn.Parameter(torch.ones(8) / 100), "trained": torch.nn.Parameter(R(8, 1))}
        levels = torch.randint(-128, 128, (8, 8), dtype=torch.int8)
        return train(Fn(forward, q=levels, by_row=R(8, 1), by_column=R(8), **trained), (R(3, 8),))

    folder = kept_export("near-misses", make)
    replay(eg._load_for_executorch(folder / "model.pte"), torch.load(folder / "calls.pt"))


def test_scales_for_each_column_stay_out_of_the_kernel(kept_export):
    def make():
        members = {"q": torch.randint(-128, 128, (8, 6), dtype=torch.int8), "gain": torch.nn.Parameter(R(8) / 100)}
        model = Fn(lambda s, x: ((x * s.gain) @ (s.q.float() * s.scales)).tanh().sum(), scales=R(6), **members)
        return train(model, (R(3, 8),))

    folder = kept_export("column-scales", make)
    replay(eg._load_for_executorch(folder / "model.pte"), torch.load(folder / "calls.pt"))
    assert _inspect.plan_text(folder / "model.pte", None).count("with a scale for each row") == 2


@pytest.mark.parametrize("group", [16, 100, 1001, 1024])
def test_any_group_keeps_within_the_memory_limit(group, tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUTORCH_GO_KERNELS", "0")
    x = R(4, 2048)
    program, base = product_files(tmp_path, x, R(2048, 2048), transposed=False)
    packed = pack(program, base, group_size=group)
    model = eg.load(program, packed)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = model(x)
    assert_same(y, x @ eg.load_ptd(packed)["w"])
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    # That is what the plan sets aside for a panel.
    assert 0 < max(held) <= 4 * 2**20


@pytest.mark.parametrize("name", ["mixed_mm", "mixed_linear"])
@pytest.mark.usefixtures("exporter")
def test_mixed_products(name, path, tmp_path):
    levels = torch.randint(-128, 128, (64, 64), dtype=torch.int8)
    x, scales = R(3, 64), torch.rand(64) if name == "mixed_mm" else torch.rand(64, 2)
    arguments = [x, levels, scales, None, *([None] if name == "mixed_linear" else [])]
    operator, weights = f"quantized_decomposed::{name}.out", {"levels": levels, "scales": scales}
    (tmp_path / "model.pte").write_bytes(single_operator(operator, arguments, [x], external=weights))
    eg.save_ptd(weights, tmp_path / "data.ptd")
    assert_expands_nothing(tmp_path / "model.pte", products=1)
    expected = quantized.OPERATORS[operator](*arguments, result=x.dtype)
    assert_same(eg.load(tmp_path / "model.pte", tmp_path / "data.ptd")(x), expected)


def step(model, given):
    model.zero_grad()
    loss = model(*given)
    loss.backward()
    return [loss.detach().cpu(), *(parameter.grad.cpu() for parameter in model.parameters())]


def step_on_plain_weights(data, folder):
    eg.save_ptd(eg.load_ptd(data), folder / "expanded.ptd")
    return step(eg.load(PROGRAM, folder / "expanded.ptd"), inputs("phi3_lora_split"))


@pytest.fixture
def expected(tmp_path):
    return step_on_plain_weights(PACKED, tmp_path)


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 0), (8, 0), (8, 32)])
def test_each_packing_of_a_stored_program(bits, group, path, tmp_path):
    """It needs no exporter, so other platforms run it too."""
    packed = eg.quantize(PROGRAM, BASE, output=tmp_path / "packed.ptd", bits=bits, group_size=group, progress=False)
    data = [packed.path, ADAPTER]
    assert_same(step(eg.load(PROGRAM, data), inputs("phi3_lora_split")), step_on_plain_weights(data, tmp_path))


def test_every_way_to_run_a_packed_base(expected, monkeypatch):
    given = inputs("phi3_lora_split")
    model = eg.load(PROGRAM, PACKED)
    assert_same(step(model, given), expected)
    with torch.autograd.set_detect_anomaly(True):
        assert_same(step(model, given), expected)
    with torch.no_grad():
        assert_same(torch.vmap(model)(*(torch.stack([each] * 2) for each in given))[1], expected[0])
        assert eg.load(PROGRAM, PACKED, device="meta")(*given).is_meta
    buffers = [memoryview(b"x" + each.read_bytes())[1:] for each in (PROGRAM, *PACKED)]
    assert_same(eg._load_for_executorch_from_buffer(buffers[0], buffers[1:], enable_etdump=True)(given)[0], expected[0])
    with pytest.raises(eg.Error, match=r"packed_rows.*out of range"):
        model(given[0] + 1000, given[1])
    monkeypatch.setenv("EXECUTORCH_GO_PASSES", "0")
    assert_same(step(eg.load(PROGRAM, PACKED), given), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(expected):
    model = eg.load(PROGRAM, PACKED, device="cuda", cuda_graphs=True)
    for _ in range(4):
        torch.testing.assert_close(step(model, inputs("phi3_lora_split")), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_no_whole_matrix_is_expanded_even_in_a_forked_child(tmp_path):
    weight, x = R(4096, 4096), R(40, 4096)
    program, base = product_files(tmp_path, x, weight)
    packed = pack(program, base)
    torch.save([x, F.linear(x, eg.load_ptd(packed)["w"])], tmp_path / "case.pt")
    run_isolated(
        """
        import os, torch, executorch_go as eg
        x, expected = torch.load(sys.argv[3])
        model = eg.load(*sys.argv[1:3])

        def check():
            with torch.profiler.profile(profile_memory=True) as profile:
                y = model(x)
            largest = max(event.self_cpu_memory_usage for event in profile.events())
            return torch.allclose(y, expected, atol=1e-3) and largest <= 4096 * 4096 // 2

        if os.fork() == 0:
            os._exit(not check())
        assert os.wait()[1] == 0 and check()
        """,
        program,
        packed,
        tmp_path / "case.pt",
    )


def test_an_adapter_cannot_replace_a_packed_weight(tmp_path):
    program, base = product_files(tmp_path, R(1, 8), R(3, 8))
    eg.save_ptd({"w": R(3, 8)}, tmp_path / "other.ptd")
    with pytest.raises(eg.Error, match="'w' is packed, and so cannot be replaced"):
        eg.load(program, pack(program, base)).load_adapter(tmp_path / "other.ptd")
