"""Reads the values that a program declares."""

from typing import Any

from executorch_go._native.messages import MayBeLiteral, Value


def literal_of(value: MayBeLiteral) -> Any:
    if value.floats is None:
        return value.plain
    return float(value.floats) if isinstance(value.floats, str) else [float(text) for text in value.floats]


def in_words(value: Value) -> str:
    if value.layout is not None:
        return f"{value.layout} at most" if value.dynamic and not value.unbounded else str(value.layout)
    literal = literal_of(value)
    return value.kind if literal is None else f"{value.kind} {literal!r}"
