"""What crosses the border. Each class has a twin in package pyext, where its fields are explained."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from executorch_go._layout import TensorLayout


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    pass


# Tables


class DType(Message, frozen=True):
    name: str
    title: str


class CommonOperator(Message, frozen=True):
    needs_kernel: bool
    writes: tuple[int, ...] = ()


class ExportFiles(Message, frozen=True):
    record: str
    program: str
    adapter: str
    constants: str


class Tables(Message, frozen=True):
    dtypes: list[DType]
    common_operators: dict[str, CommonOperator]
    # A regular expression.
    refused_operators: str
    export_files: ExportFiles
    alpha_key: str
    alpha_method: str
    base_method: str


# Files


class OpenRequest(Message, frozen=True):
    path: bytes
    mode: int | None


class OpenFile(Message, frozen=True):
    size: int
    descriptor: int
    modified: int


class Format(Message, frozen=True):
    extension: str
    words: str
    is_legacy: bool


class Range(Message, frozen=True):
    source: int
    offset: int
    size: int
    packed: bool = False


class Stored(Message, frozen=True):
    layout: TensorLayout
    range: Range


class Packed(Message, frozen=True):
    size: int
    encoding: str
    bits: int
    group: int
    levels: Stored
    scales: Stored


class Entry(Message, frozen=True):
    key: str
    layout: TensorLayout | None
    range: Range


class Item(Message, frozen=True):
    key: str
    layout: TensorLayout | None = None
    range: Range | None = None
    address: int = 0
    size: int = 0
    byte_strides: tuple[int, ...] = ()
    alignment: int = 1
    tag: str | None = None


class TextFile(Message, frozen=True):
    path: bytes
    text: str


class SaveRequest(Message, frozen=True):
    path: bytes
    format: str
    companion: TextFile | None
    metadata: dict[str, str] = {}


class PublishDraftRequest(Message, frozen=True):
    last: str
    remove: list[str]


class Progress(Message, frozen=True):
    done: bool
    bytes: int
    result: msgspec.Raw


class Timing(Message, frozen=True):
    name: str
    instruction: int
    start: int
    end: int


class DumpedTensor(Message, frozen=True):
    instruction: int
    dtype: str
    sizes: tuple[int, ...]
    offset: int


class DumpedRun(Message, frozen=True):
    timings: list[Timing]
    tensors: list[DumpedTensor]


class ETDump(Message, frozen=True):
    path: bytes
    runs: list[DumpedRun]


# Programs


class MayBeLiteral(Message, frozen=True, kw_only=True):
    plain: Any = None
    floats: str | list[str] | None = None

    @property
    def literal(self) -> Any:
        if self.floats is None:
            return self.plain
        return float(self.floats) if isinstance(self.floats, str) else [float(text) for text in self.floats]


class Value(MayBeLiteral, frozen=True):
    """An input, output or attribute as the file declares it. Only a tensor has a layout."""

    kind: str
    name: str = ""
    layout: TensorLayout | None = None
    stored: Range | None = None
    nbytes: int = 0
    planned: bool = False
    dynamic: bool = False
    unbounded: bool = False
    constant: bool = False
    device: str = ""

    def __str__(self) -> str:
        if self.layout is not None:
            return f"{self.layout} at most" if self.dynamic and not self.unbounded else str(self.layout)
        return self.kind if self.literal is None else f"{self.kind} {self.literal!r}"


class Tree(Message, frozen=True):
    kind: Literal["leaf", "tuple", "list", "dict"]
    keys: tuple[str | int, ...] = ()
    children: "tuple[Tree, ...]" = ()


class Signature(Message, frozen=True):
    keywords: Tree | None
    results: Tree | None
    positional: tuple[Tree, ...] = ()


class Blob(Message, frozen=True):
    key: str
    size: int


class Cache(Message, frozen=True):
    length: int
    # The input whose first element is where a call writes.
    input: int


class Lookup(Message, frozen=True):
    rows: int
    input: int


class Method(Message, frozen=True):
    number: int
    name: str
    inputs: list[Value]
    outputs: list[Value]
    signature: Signature
    external: list[Value]
    operators: dict[str, int]
    instructions: int
    arena_bytes: int
    frozen_elements: int
    trains: bool
    describes_training: bool
    keeps_state: bool
    caches: tuple[Cache, ...] = ()
    lookups: tuple[Lookup, ...] = ()
    blobs: tuple[Blob, ...] = ()
    attributes: tuple[Value, ...] = ()
    mutable_inputs: tuple[int, ...] = ()
    backends: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()

    @property
    def user_outputs(self) -> int:
        """The outputs after these are a gradient for each parameter, and then the parameters."""
        return len(self.outputs) - 2 * len(self.parameters)

    @property
    def first_parameter(self) -> int:
        return len(self.outputs) - len(self.parameters)


class BundledCase(Message, frozen=True):
    method: str
    inputs: list[Value]
    expected: list[Value]


class Program(Message, frozen=True):
    range: Range
    main: str | None
    delegated: bool
    cases: list[BundledCase]
    methods: tuple[Method, ...] = ()


# Plans


class Variant(NamedTuple):
    """Tells the plans of one method apart. Its fields cross as those of a request or a plan."""

    user_outputs_only: bool = False
    without_dropout: bool = False
    general: bool = False


WHOLE_METHOD = Variant()


class RunnerOptions(Message, frozen=True):
    writes: dict[str, tuple[int, ...]]
    on_cpu: bool
    threads: int
    kernels: bool
    unfused: bool
    plain: bool
    large_bytes: int
    shelf: int


class PlanRequest(Message, frozen=True):
    runner: RunnerOptions
    method: int
    user_outputs_only: bool = False
    without_dropout: bool = False
    general: bool = False
    varying: tuple[str, ...] = ()


class LiteralSlot(MayBeLiteral, frozen=True):
    slot: int


class Constant(Message, frozen=True):
    slot: int
    name: str
    layout: TensorLayout
    start: Range | None


class Variable(Constant, frozen=True):
    key: str
    role: Literal["parameter", "buffer", "stand_in"]
    shared: bool
    written: bool


class InputSlot(Message, frozen=True):
    position: int
    slot: int
    written: bool


class OutputSlot(Message, frozen=True):
    slot: int
    is_state: bool


class Step(Message, frozen=True):
    kind: str
    instruction: int
    operator: str = ""
    kernel: str = ""
    settings: msgspec.Raw = msgspec.Raw()
    args: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    free: tuple[int, ...] = ()
    spread: bool = False
    writes: tuple[int, ...] = ()
    limit: int = 0
    target: int = 0
    dtypes: tuple[str, ...] = ()
    layouts: tuple[TensorLayout | None, ...] = ()
    copies: Literal["", "aliased", "all"] = ""
    handed_out: tuple[int, ...] = ()
    # The Steps of a plan, if it has one.
    inner: msgspec.Raw = msgspec.Raw()


class Steps(Message, frozen=True, kw_only=True):
    slot_count: int
    weight_names: dict[int, str]
    steps: list[Step]
    literals: tuple[LiteralSlot, ...] = ()
    inputs: tuple[InputSlot, ...] = ()
    outputs: tuple[OutputSlot, ...] = ()


class PresumedShape(Message, frozen=True):
    position: int
    sizes: tuple[int, ...]


class ScheduledStep(Message, frozen=True):
    number: int
    free: tuple[int, ...] = ()
    trims: bool = False


class Schedule(Message, frozen=True):
    peak: int
    pooled: int
    steps: tuple[ScheduledStep, ...] = ()


class Memory(Message, frozen=True):
    planner: int
    largest: Schedule
    held_bytes: int
    weight_bytes: int
    is_exact: bool
    shapes_vary: bool


class Plan(Steps, frozen=True, kw_only=True):
    method: str
    user_outputs_only: bool
    without_dropout: bool
    general: bool
    setup: list[Step]
    static: bool
    memory: Memory | None
    constants: tuple[Constant, ...] = ()
    variables: tuple[Variable, ...] = ()
    presumed: tuple[PresumedShape, ...] = ()


class PlanSummary(Message, frozen=True):
    steps: int
    fused: dict[str, int]
    peak: int
    least_peak: int


class FitRequest(Message, frozen=True):
    planner: int
    shapes: Sequence[Sequence[int]] | None
    threads: int
    limit: int


class Room(Message, frozen=True):
    limit: int
    most: int


class OneDNNControls(Message, frozen=True):
    get_capacity: int
    set_capacity: int
    guards: tuple[int, ...] = ()


# Models and adapters


class Member(Message, frozen=True):
    """A parameter or a buffer of a model."""

    name: str
    layout: TensorLayout
    trainable: bool
    keys: list[str]
    start: Range | None
    aliases: tuple[str, ...] = ()


class TrainingMode(Message, frozen=True):
    dropout: bool
    fixed: str


class Base(Message, frozen=True, omit_defaults=True):
    name: str = ""
    checksum: str = ""
    packing: tuple[str, ...] = ()
    digests: dict[str, str] = {}


class BasesRequest(Message, frozen=True):
    now: Base
    trained_on: Base


class Model(Message, frozen=True):
    members: list[Member]
    record: str
    training_modes: dict[str, TrainingMode]
    base: Base
    blind: tuple[str, ...] = ()
    varying: tuple[str, ...] = ()
    plans: tuple[Plan, ...] = ()

    def __deepcopy__(self, memo: object) -> "Model":
        return self


class RenamingRequest(Message, frozen=True):
    names: list[str]
    targets: list[str]


class Renaming(Message, frozen=True):
    renamed: tuple[str, ...] = ()
    unmatched: tuple[str, ...] = ()


class AdapterFiles(Message, frozen=True):
    path: bytes
    weights: bytes
    config: bytes


class AdapterRequest(Message, frozen=True):
    files: AdapterFiles
    base: Base | None


class Named(Message, frozen=True):
    name: str
    layout: TensorLayout | None


class Transfer(Message, frozen=True):
    name: str
    key: str
    layout: TensorLayout | None
    factor: float


class Transfers(Message, frozen=True, kw_only=True):
    weights: tuple[Transfer, ...] = ()
    warnings: tuple[str, ...] = ()
    metadata: dict[str, str] = {}


class PeftRequest(Message, frozen=True):
    replaced: list[Named]
    submodule: str
    options: msgspec.Raw
    base: Base


class PeftFolder(Transfers, frozen=True):
    config: str
    weights_file: str
    config_file: str


class ModelSaveRequest(Message, frozen=True):
    path: bytes
    trained: list[Named]
    complete: bool
    others: list[Named]
    target: int | None
    alpha: float
    base: Base


# Exports


class ExportBase(Message, frozen=True):
    hub_name: str
    revision: str
    path: str
    config: str
    generation_config: str
    relative_path: str = ""
    saved_config: str = ""

    @property
    def name(self) -> str:
        return self.hub_name or self.path


class ExportLoRA(Message, frozen=True):
    r: int
    lora_alpha: float
    lora_dropout: float
    target_modules: list[str]
    fan_in_fan_out: bool


class ExportSettings(Message, frozen=True):
    base: ExportBase
    dtype: str
    lora: ExportLoRA
    inputs: list[str]


class Export(Message, frozen=True):
    settings: ExportSettings
    base: bytes | None
    packed_base: bytes | None


class CompareRequest(Message, frozen=True):
    folder: bytes
    data: list[bytes]


class BaseComparison(Message, frozen=True):
    folder: bytes | None
    found: int
    checksum: str
    keys: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()


class CheckedExport(Message, frozen=True):
    vocabulary: int


class PublishRequest(Message, frozen=True):
    folder: bytes
    settings: ExportSettings
    keys: list[str]


# Quantizing


class QuantizeOptions(Message, frozen=True):
    bits: int
    group: int
    algorithm: str
    keep: list[str]


class Sizes(Message, frozen=True):
    keys: int
    before: int
    after: int


class QuantizeReport(Message, frozen=True):
    packed: Sizes
    copied: Sizes
    worst_error: float
    worst_key: str


class PackedBaseRequest(Message, frozen=True):
    folder: bytes
    path: bytes
