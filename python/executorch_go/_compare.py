"""Says how two results differ."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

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
_MISMATCHES_SHOWN = 5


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


@dataclasses.dataclass(frozen=True)
class Mismatch:
    name: str
    # The norm of the difference over that of the expected values. It is infinite where that cannot be said.
    relative: float
    text: str


def mismatches(
    actual: Mapping[str, object], expected: Mapping[str, object], rtol: float | None = None, atol: float | None = None
) -> list[Mismatch]:
    """One for each name whose values differ, or that only one side has. The greatest is first."""
    found = [Mismatch(name, math.inf, "missing from the program's results") for name in expected if name not in actual]
    for name, value in actual.items():
        text = difference(value, expected[name], rtol, atol) if name in expected else "not expected"
        if text:
            relative = _relative_change(value, expected.get(name))
            overall = f"; {_percent(relative)} in all" if relative < math.inf else ""
            found.append(Mismatch(name, relative, text + overall))
    return sorted(found, key=lambda mismatch: -mismatch.relative)


def _relative_change(actual: object, expected: object) -> float:
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return math.inf
    if actual.dtype is not expected.dtype or actual.shape != expected.shape:
        return math.inf
    wide = torch.complex128 if expected.is_complex() else torch.float64
    got, want = actual.detach().cpu().to(wide), expected.detach().cpu().to(wide)
    differs = (got != want) & ~(got.isnan() & want.isnan())
    # A mask's -1e9 would make any change look small.
    counts = differs | (want.abs() <= 100 * _scale(want))
    return float(((got - want)[differs].norm() / want[counts].norm()).nan_to_num(math.inf, math.inf))


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def summary(found: Sequence[Mismatch], total: int, other: str) -> list[str]:
    lines = [f"{len(found)} of {total} results differ from {other}, the most changed first:"]
    lines += [f"  {mismatch.name!r}: {mismatch.text}" for mismatch in found[:_MISMATCHES_SHOWN]]
    if len(found) > _MISMATCHES_SHOWN:
        lines.append(f"  and {len(found) - _MISMATCHES_SHOWN} more")
    return lines
