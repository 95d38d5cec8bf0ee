"""What crosses the border for a comparison. The twins are in packages pyext and internal/diff."""

import enum
from typing import Literal

from executorch_go._native.messages import Item, Message


class Fact(Message, frozen=True):
    what: str
    text: str


class Subject(Message, frozen=True):
    data: int
    program: int | None = None
    method: int | None = None
    live: tuple[Item, ...] = ()
    inputs: tuple[Item, ...] = ()
    facts: tuple[Fact, ...] = ()
    is_golden: bool = False


class DiffRequest(Message, frozen=True):
    old: Subject
    new: Subject


class FactChange(Message, frozen=True):
    what: str
    old: str
    new: str


class Place(Message, frozen=True):
    instruction: int
    operator: str
    nearest_weight: str


class Movement(Message, frozen=True):
    relative_change: float | None
    was_zero: bool
    factor: float | None
    differing: int
    elements: int
    sampled: bool


class TensorChange(Message, frozen=True):
    key: str
    place: Place | None
    change: Literal["added", "dropped", "changed"]
    old: str
    new: str
    values: Movement | None
    taken_from: str


class OperatorCount(Message, frozen=True):
    operator: str
    old: int
    new: int


class NumberChange(Message, frozen=True):
    old: str
    new: str
    role: Literal["", "lora_scale", "norm_epsilon"]
    count: int
    first: Place


class StepChange(Message, frozen=True):
    change: Literal["added", "dropped", "reshaped", "rewired"]
    count: int
    first: Place


class MethodChange(Message, frozen=True):
    name: str
    change: Literal["added", "dropped", "changed"]
    signature: list[FactChange]
    operators: list[OperatorCount]
    numbers: list[NumberChange]
    steps: list[StepChange]


class Report(Message, frozen=True):
    settings: list[FactChange]
    inputs: list[TensorChange]
    methods: list[MethodChange]
    keys: list[TensorChange]


class StepPair(Message, frozen=True):
    old: int
    new: int


class Gap(enum.IntEnum):
    NONE = 0
    ROUNDING = 1
    REAL = 2


class PartingRequest(Message, frozen=True):
    method: str
    gaps: dict[int, Gap]
    outputs_differ: bool


class Parting(Place, frozen=True):
    old_instruction: int
    after: list[StepChange]
