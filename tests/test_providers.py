"""The providers of a product that only some processors choose, against the exact product."""

import pytest
import torch
from support import run_isolated

from executorch_go._engine.kernels import int8, native, packed, widened
from executorch_go._engine.kernels.products import Product
from executorch_go._native.messages import PackedSettings, ProductChoice, ProductSettings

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
    monkeypatch.setattr(widened, "_SIDE", 100)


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


@pytest.mark.parametrize("provider", [*PROVIDERS, "widened_aten"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_packed_weight(provider, transposed):
    matrix = packed.Matrix(
        torch.randint(-128, 128, (330, 160), dtype=torch.int8), torch.rand(330, 10), None, 4, 32, 320
    )
    weight = matrix.expanded().t() if transposed else matrix.expanded()
    x = torch.randn(70, len(weight))
    settings = PackedSettings(bits=4, group=32, rows=330, columns=320, transposed=transposed, panel_elements=2**21)
    multiplying = product(provider, settings)
    error = error_of(multiplying.times_packed(x, matrix), x.double() @ weight.double())
    assert 1e-3 < error < 0.02 if provider in PROVIDERS else error < 1e-6


@pytest.mark.parametrize("provider", PROVIDERS)
def test_zeros_and_nan_stay_in_their_rows(provider):
    x = torch.randn(4, 200)
    x[1], x[2, 150], x[3, 7] = 0, torch.nan, torch.inf
    y = product(provider).mm(x, torch.randn(200, 70))
    assert y[0].isfinite().all() and not y[1].any() and y[2].isnan().all() and not y[3].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_is_widened_in_blocks_and_the_result_rounded_once(dtype):
    x, bias = torch.randn(130, 301).to(dtype), torch.randn(230).to(dtype)
    for weight in (torch.randn(301, 230).bfloat16(), torch.randn(230, 301).bfloat16().t()):
        exact = x.double() @ weight.double() + bias
        y = product("widened_aten", has_bias=True).addmm(bias, x, weight, 1, 1)
        assert y.dtype is dtype and error_of(y, exact) < max(1e-6, torch.finfo(dtype).eps / 3)


def test_a_product_that_would_saturate_keeps_the_usual_arithmetic(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    code = """
        import torch
        from test_providers import error_of, product

        x, weight = torch.randn(70, 256), torch.randn(256, 128)
        print(error_of(product("int8_aten").mm(x, weight), x.double() @ weight.double()).item())
        """
    assert float(run_isolated(code)) < 0.02
