"""precision="int8" stays near eager PyTorch's float32, and its two providers agree with the exact product."""

import pytest
import torch
from checkpoints import batch
from support import declined_in
from twins import lora, outcome, plain, write_llama

import executorch_go as eg
from executorch_go._engine.kernels import int8, native, packed
from executorch_go._engine.kernels.products import Product
from executorch_go._native import go
from executorch_go._native.messages import PackedSettings, ProductChoice, ProductSettings

pytestmark = pytest.mark.skipif(not go.gains_from_int8(), reason="needs our vector kernels")
SIZES = {"hidden_size": 192, "intermediate_size": 392, "vocab_size": 200, "initializer_range": 0.05}
PROVIDERS = ["int8_gemm", "int8_aten"]


def product(provider, packing=None, *, has_bias=False):
    settings = ProductSettings(ProductChoice(0, "gemv", provider), has_bias, packing, slab_depth=128)
    return Product(settings, native.Shared(), handed_out=True)


def error_of(actual, expected):
    return ((actual.double() - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.fixture(autouse=True)
def small_panels(monkeypatch):
    monkeypatch.setattr(int8, "_ROWS_AT_ONCE", 50)
    monkeypatch.setattr(int8, "_PANEL_BYTES", 2**16)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 64, 64), (67, 301, 130), (130, 129, 323)])
def test_odd_shapes_with_outliers(provider, dtype, rows, depth, width):
    x, bias = torch.randn(rows, depth) * torch.logspace(-9, 3, rows)[:, None], torch.randn(width).to(dtype)
    x[:, 5] *= 100
    x = x.to(dtype)
    for weight in (torch.randn(depth, width).to(dtype), torch.randn(width, depth).to(dtype).t()):
        exact = x.double() @ weight.double()
        assert 1e-3 < error_of(product(provider).mm(x, weight), exact) < 0.02
        assert error_of(product(provider, has_bias=True).addmm(bias, x, weight, 1, 1), exact + bias) < 0.02


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_packed_weight(provider, transposed):
    matrix = packed.Matrix(
        torch.randint(-128, 128, (330, 160), dtype=torch.int8), torch.rand(330, 10), None, 4, 32, 320
    )
    weight = matrix.expanded().t() if transposed else matrix.expanded()
    x = torch.randn(70, len(weight))
    settings = PackedSettings(bits=4, group=32, rows=330, columns=320, transposed=transposed, panel_elements=2**21)
    multiplying = product(provider, settings)
    assert 1e-3 < error_of(multiplying.times_packed(x, matrix), x.double() @ weight.double()) < 0.02


@pytest.mark.parametrize("provider", PROVIDERS)
def test_zeros_and_nan_stay_in_their_rows(provider):
    x = torch.randn(4, 200)
    x[1], x[2, 150], x[3, 7] = 0, torch.nan, torch.inf
    y = product(provider).mm(x, torch.randn(200, 70))
    assert y[0].isfinite().all() and not y[1].any() and y[2].isnan().all() and not y[3].isfinite().any()


def gradient_of(model, inputs):
    found = outcome(model, lambda model: model(**inputs).loss)
    return found.pop("result").item(), torch.cat([each.flatten() for _, each in sorted(found.items())])


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "memory_limit": "120MiB"}, {"bits": 8}])
def test_a_model_stays_near_float32(options, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    base, inputs = write_llama(tmp_path / "base", **SIZES), batch([90, 30])
    torch.manual_seed(1)
    ours = eg.from_pretrained(base, lora(), precision="int8", **options)
    torch.manual_seed(1)
    theirs = plain(base, lora())
    (loss, gradient), (exact_loss, exact) = gradient_of(ours, inputs), gradient_of(theirs, inputs)
    assert loss == pytest.approx(exact_loss, rel=2e-3) and 0.99 < torch.cosine_similarity(gradient, exact, 0) < 0.99999
    assert not declined_in(lambda: gradient_of(ours, inputs))


def test_an_export_and_its_copy(tmp_path):
    run = eg.export(write_llama(tmp_path / "base", **SIZES), tmp_path / "run", progress=False)
    model, inputs = eg.load(run, precision="int8"), batch([90])
    torch.save(model, tmp_path / "copy.pt")
    loss, exact = model(**inputs).loss, eg.load(run)(**inputs).loss
    assert loss == torch.load(tmp_path / "copy.pt", weights_only=False)(**inputs).loss
    assert 0 < abs(loss - exact) < 0.01


def test_another_precision_is_refused_and_a_useless_one_is_said(run, monkeypatch):
    with pytest.raises(eg.Error, match="must be None or 'int8', not 'int4'"):
        eg.load(run, precision="int4")
    monkeypatch.setenv("EXECUTORCH_GO_KERNELS", "0")
    with pytest.warns(UserWarning, match="gains nothing here"):
        eg.load(run, precision="int8")
