"""What an export can be asked for."""

import dataclasses
import math
import numbers
from collections.abc import Iterable

from executorch_go._errors import BadTypeError, Error, type_name
from executorch_go._files.loaders import whole_number
from executorch_go._text import quoted

ALL_LINEAR = "all-linear"
DTYPES = ("float32", "bfloat16", "float16")
# The default bounds, unless the model has lower ones.
MOST_ROWS = 256
MOST_TOKENS = 131_072


@dataclasses.dataclass(frozen=True)
class Options:
    rank: int
    alpha: float
    target_modules: str | list[str]
    dropout: float
    # The checkpoint decides those that are None.
    dtype: str | None
    max_length: int | None
    max_batch: int | None
    seed: int


def checked(given: Options) -> Options:
    """Returns the same in plain Python types."""
    alpha, dropout = _real(given.alpha, "alpha"), _real(given.dropout, "dropout")
    if not 0 < alpha < math.inf:
        raise Error(f"alpha must be positive, not {alpha}")
    if not 0 <= dropout < 1:
        raise Error(f"dropout must be at least 0 and under 1, not {dropout}")
    return Options(
        rank=_at_least(1, given.rank, "rank"),
        alpha=alpha,
        target_modules=_targets(given.target_modules),
        dropout=dropout,
        dtype=checked_dtype(given.dtype),
        max_length=None if given.max_length is None else _at_least(2, given.max_length, "max_length"),
        max_batch=None if given.max_batch is None else _at_least(1, given.max_batch, "max_batch"),
        seed=_at_least(0, given.seed, "seed"),
    )


def checked_dtype(given: object) -> str | None:
    dtype = None if given is None else str(given).removeprefix("torch.")
    if dtype is not None and dtype not in DTYPES:
        raise Error(f"dtype must be one of {quoted(DTYPES)}, not {dtype!r}")
    return dtype


def _real(value: object, name: str) -> float:
    if not isinstance(value, numbers.Real):
        raise BadTypeError(f"{name} must be a number, not {type_name(value)}")
    return float(value)


def _at_least(least: int, value: object, name: str) -> int:
    number = whole_number(value, name)
    if not least <= number < 2**31:
        raise Error(f"{name} must be at least {least} and under 2**31, not {number}")
    return number


def _targets(value: object) -> str | list[str]:
    if isinstance(value, str):
        return value
    names = list(value) if isinstance(value, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise BadTypeError(f"target_modules must be {ALL_LINEAR!r}, a pattern or a list of names, not {value!r}")
    return ALL_LINEAR if names == [ALL_LINEAR] else sorted(set(names))
