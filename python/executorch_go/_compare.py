"""Says how two results differ."""

from collections.abc import Mapping

import torch
from torch import Tensor

from executorch_go._text import shaped

# The relative tolerance, and the absolute one as a share of the expected scale.
_TOLERANCES = {
    torch.float64: (1e-7, 1e-8),
    torch.complex128: (1e-7, 1e-8),
    torch.float32: (1e-4, 1e-5),
    torch.complex64: (1e-4, 1e-5),
    torch.float16: (5e-3, 5e-3),
    torch.bfloat16: (5e-2, 5e-2),
}


def _scale(expected: Tensor) -> float:
    """The largest magnitude, unless that is an outlier such as a mask's -1e9, which would excuse any error."""
    magnitudes = expected[expected.isfinite() & (expected != 0)].abs().unique()
    return min(float(magnitudes.max()), 10 * float(magnitudes.median())) if magnitudes.numel() else 0.0


def difference(actual: object, expected: object, rtol: float | None = None, atol: float | None = None) -> str | None:
    """None if the values agree. NaN matches NaN, and dtypes without a tolerance must be equal."""
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        same = type(actual) is type(expected) and (actual == expected or repr(actual) == repr(expected))
        return None if same else f"got {actual!r}, expected {expected!r}"
    if actual.dtype is not expected.dtype or actual.shape != expected.shape:
        return f"got {shaped(actual.dtype, actual.shape)}, expected {shaped(expected.dtype, expected.shape)}"

    got, want = actual.detach().cpu(), expected.detach().cpu()
    wide = torch.complex128 if want.is_complex() else torch.float64
    if want.is_floating_point() or want.is_complex() or rtol or atol:
        relative, share = _TOLERANCES.get(want.dtype, (0.0, 0.0))
        got, want = got.to(wide), want.to(wide)
        # The floor lets a gradient that is zero in theory be rounding noise in practice.
        default = max(share * _scale(want), min(share, 1e-5) / 100)
        rtol, atol = relative if rtol is None else rtol, default if atol is None else atol
        wrong, limits = ~torch.isclose(got, want, rtol, atol, equal_nan=True), f" (rtol={rtol:g}, atol={atol:g})"
    else:
        wrong, limits = got != want, ""
    if not wrong.any():
        return None
    error = (got.to(wide) - want.to(wide)).abs().nan_to_num(torch.inf).masked_fill(~wrong, -1)
    worst = tuple(int(index) for index in torch.unravel_index(error.argmax(), error.shape)) if error.dim() else ()
    digits = ".9g" if limits else ""
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ{limits}; the worst is at {list(worst)}: "
        f"got {got[worst].item():{digits}}, expected {want[worst].item():{digits}}"
    )


def differences(
    actual: Mapping[str, object], expected: Mapping[str, object], rtol: float | None, atol: float | None
) -> list[str]:
    """One line for each name whose values differ, or that only one side has."""
    lines = [f"{name!r}: missing from the program's results" for name in expected if name not in actual]
    for name, value in actual.items():
        line = difference(value, expected[name], rtol, atol) if name in expected else "not expected"
        if line:
            lines.append(f"{name!r}: {line}")
    return lines
