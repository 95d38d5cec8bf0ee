"""One function for each of package pyext's. Each releases the GIL, and raises Error for any failure."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import msgspec

from executorch_go._errors import BadTypeError, Error, type_name
from executorch_go._native import diff_messages, messages
from executorch_go._native.runtime import Handle, extension

Arguments = ParamSpec("Arguments")
Reply = TypeVar("Reply")


def _call(function: Callable[Arguments, str], *arguments: Arguments.args, **keywords: Arguments.kwargs) -> str:
    try:
        return function(*arguments, **keywords)
    except RuntimeError as failure:
        code, _, message = str(failure).partition("|")
    raise Error(message, int(code))


def _ask(
    reply: type[Reply], function: Callable[Arguments, str], *arguments: Arguments.args, **keywords: Arguments.kwargs
) -> Reply:
    return msgspec.json.decode(_call(function, *arguments, **keywords), type=reply)


def _plain(value: object) -> str | int:
    """msgspec takes no subclass of str or int, such as NumPy's strings."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    raise BadTypeError(f"{type_name(value)} is not allowed here")


def _text(request: object) -> str:
    try:
        return msgspec.json.encode(request, enc_hook=_plain).decode()
    except UnicodeEncodeError as failure:
        raise Error(f"{failure.object!r} is not valid Unicode") from None


@functools.cache
def tables() -> messages.Tables:
    """Opening a program asks for these, so a forked child has them too."""
    return _ask(messages.Tables, extension.pyext_Tables)


def handle_count() -> int:
    return _ask(int, extension.pyext_HandleCount)


def await_job(job: Handle, milliseconds: int) -> messages.Progress:
    return _ask(messages.Progress, extension.pyext_AwaitJob, job.number, milliseconds)


# Files


def open_file(into: Handle, request: messages.OpenRequest) -> messages.OpenFile:
    return _ask(messages.OpenFile, extension.pyext_OpenFile, into.number, _text(request))


def open_memory(into: Handle, name: str, address: int, size: int) -> None:
    _call(extension.pyext_OpenMemory, into.number, name, address, size)


def open_packed(into: Handle, blob: messages.Range) -> messages.Packed:
    return _ask(messages.Packed, extension.pyext_OpenPacked, into.number, _text(blob))


def load(into: Handle, source: Handle, offset: int, size: int, *, alignment: int, private: bool) -> int:
    """Returns the address of the bytes."""
    return _ask(int, extension.pyext_Load, into.number, source.number, offset, size, alignment, private)


def load_into(source: Handle, offset: int, address: int, size: int) -> None:
    _call(extension.pyext_LoadInto, source.number, offset, address, size)


def identify(source: Handle) -> messages.Format:
    return _ask(messages.Format, extension.pyext_Identify, source.number)


def checkpoint_files(path: bytes) -> list[bytes]:
    return _ask(list[bytes], extension.pyext_CheckpointFiles, _text(path))


def open_data(into: Handle, sources: Sequence[Handle]) -> None:
    _call(extension.pyext_OpenData, into.number, _text([source.number for source in sources]))


def data_entries(data: Handle) -> list[messages.Entry]:
    return _ask(list[messages.Entry], extension.pyext_DataEntries, data.number)


def data_load_into(data: Handle, key: str, address: int, size: int) -> None:
    _call(extension.pyext_DataLoadInto, data.number, _text(key), address, size)


def new_store(into: Handle, alignment: int) -> None:
    _call(extension.pyext_NewStore, into.number, alignment)


def store_add(store: Handle, item: messages.Item) -> None:
    _call(extension.pyext_StoreAdd, store.number, _text(item))


def new_save(into: Handle, store: Handle, request: messages.SaveRequest) -> None:
    _call(extension.pyext_NewSave, into.number, store.number, _text(request))


def write_file(path: bytes, address: int, size: int) -> None:
    _call(extension.pyext_WriteFile, _text(path), address, size)


def new_draft(into: Handle, folder: bytes) -> bytes:
    """Returns where to write its files."""
    return _ask(bytes, extension.pyext_NewDraft, into.number, _text(folder))


def publish_draft(draft: Handle, request: messages.PublishDraftRequest) -> None:
    _call(extension.pyext_PublishDraft, draft.number, _text(request))


def recover_folder(folder: bytes) -> None:
    _call(extension.pyext_RecoverFolder, _text(folder))


def write_etdump(dump: messages.ETDump) -> None:
    _call(extension.pyext_WriteETDump, _text(dump))


# Programs and plans


def open_program(into: Handle, source: Handle, *, bundled: bool) -> messages.Program:
    tables()
    return _ask(messages.Program, extension.pyext_OpenProgram, into.number, source.number, bundled)


def check_data(program: Handle, data: Handle, methods: Sequence[int]) -> None:
    _call(extension.pyext_CheckData, program.number, data.number, _text(methods))


def plan(program: Handle, data: Handle, request: messages.PlanRequest) -> messages.Plan:
    return _ask(messages.Plan, extension.pyext_Plan, program.number, data.number, _text(request))


def print_plan(program: Handle, data: Handle, request: messages.PlanRequest) -> str:
    return _ask(str, extension.pyext_PrintPlan, program.number, data.number, _text(request))


def summarize_plan(program: Handle, data: Handle, request: messages.PlanRequest) -> messages.PlanSummary:
    return _ask(messages.PlanSummary, extension.pyext_SummarizePlan, program.number, data.number, _text(request))


# Memory


def open_shelf(into: Handle) -> None:
    _call(extension.pyext_OpenShelf, into.number)


def fit_memory(shelf: Handle, request: messages.FitRequest) -> messages.Schedule:
    return _ask(messages.Schedule, extension.pyext_FitMemory, shelf.number, _text(request))


def memory_room(weight_bytes: int) -> messages.Room:
    return _ask(messages.Room, extension.pyext_MemoryRoom, weight_bytes)


def onednn_controls(library: bytes, base: int) -> messages.OneDNNControls:
    return _ask(messages.OneDNNControls, extension.pyext_OneDNNControls, _text(library), base)


def parse_bytes(text: str) -> int:
    return _ask(int, extension.pyext_ParseBytes, _text(text))


# Models and adapters


def load_model(program: Handle, data: Handle, options: messages.RunnerOptions) -> messages.Model:
    return _ask(messages.Model, extension.pyext_LoadModel, program.number, data.number, _text(options))


def rename(request: messages.RenamingRequest) -> messages.Renaming:
    return _ask(messages.Renaming, extension.pyext_Rename, _text(request))


def locate_adapter(path: bytes) -> messages.AdapterFiles:
    return _ask(messages.AdapterFiles, extension.pyext_LocateAdapter, _text(path))


def fit_adapter(
    program: Handle, data: Handle, adapter: Handle, record: str, request: messages.AdapterRequest
) -> messages.Transfers:
    handles = program.number, data.number, adapter.number
    return _ask(messages.Transfers, extension.pyext_FitAdapter, *handles, record, _text(request))


def base_mismatch(request: messages.BasesRequest) -> str:
    return _ask(str, extension.pyext_BaseMismatch, _text(request))


def adapter_metadata(data: Handle) -> dict[str, str]:
    return _ask(dict[str, str], extension.pyext_AdapterMetadata, data.number)


def superseded_files(folder: bytes) -> list[str]:
    return _ask(list[str], extension.pyext_SupersededFiles, _text(folder))


def plan_peft(record: str, request: messages.PeftRequest) -> messages.PeftFolder:
    return _ask(messages.PeftFolder, extension.pyext_PlanPEFT, record, _text(request))


def plan_save(record: str, request: messages.ModelSaveRequest) -> messages.Transfers:
    return _ask(messages.Transfers, extension.pyext_PlanSave, record, _text(request))


# Exports


def read_export(folder: bytes) -> messages.Export | None:
    text = _call(extension.pyext_ReadExport, _text(folder))
    found: messages.Export | None = msgspec.json.decode(text, type=messages.Export | None)
    return found


def compare_base(request: messages.CompareRequest) -> messages.BaseComparison:
    return _ask(messages.BaseComparison, extension.pyext_CompareBase, _text(request))


def require_replaceable(folder: bytes) -> None:
    _call(extension.pyext_RequireReplaceable, _text(folder))


def publish_export(draft: Handle, request: messages.PublishRequest) -> None:
    _call(extension.pyext_PublishExport, draft.number, _text(request))


def check_export(program: Handle, record: str, settings: messages.ExportSettings) -> messages.CheckedExport:
    return _ask(messages.CheckedExport, extension.pyext_CheckExport, program.number, record, _text(settings))


# Quantizing


def plan_quantizing(
    into: Handle, into_store: Handle, program: Handle, data: Handle, options: messages.QuantizeOptions
) -> None:
    handles = into.number, into_store.number, program.number, data.number
    _call(extension.pyext_PlanQuantizing, *handles, _text(options))


def report_quantizing(job: Handle) -> messages.QuantizeReport:
    return _ask(messages.QuantizeReport, extension.pyext_ReportQuantizing, job.number)


def record_with_packed_base(request: messages.PackedBaseRequest) -> str:
    return _ask(str, extension.pyext_RecordWithPackedBase, _text(request))


# Comparing


def settings_at(path: bytes) -> list[diff_messages.Fact]:
    return _ask(list[diff_messages.Fact], extension.pyext_SettingsAt, _text(path))


def new_recording(into: Handle, store: Handle, subject: diff_messages.Subject) -> None:
    _call(extension.pyext_NewRecording, into.number, store.number, _text(subject))


def new_diff(into: Handle, into_comparison: Handle, request: diff_messages.DiffRequest) -> int:
    """Returns the bytes that the job goes through."""
    return _ask(int, extension.pyext_NewDiff, into.number, into_comparison.number, _text(request))


def step_pairs(comparison: Handle, method: str) -> list[diff_messages.StepPair]:
    return _ask(list[diff_messages.StepPair], extension.pyext_StepPairs, comparison.number, _text(method))


def find_parting(comparison: Handle, request: diff_messages.PartingRequest) -> diff_messages.Parting | None:
    text = _call(extension.pyext_FindParting, comparison.number, _text(request))
    found: diff_messages.Parting | None = msgspec.json.decode(text, type=diff_messages.Parting | None)
    return found


# Kernels


def instruction_set() -> str:
    return _ask(str, extension.pyext_InstructionSet)


def multiply(
    *, y: int, x: int, weight: int, dtype: str, sizes: tuple[int, int, int], transposed: bool, openmp: int, threads: int
) -> None:
    """Takes addresses. `sizes` are the rows, the depth and the width."""
    _call(extension.pyext_Multiply, y, x, weight, dtype, *sizes, transposed, openmp, threads)


def open_kernel(into: Handle, name: str, settings: str) -> None:
    _call(extension.pyext_OpenKernel, into.number, name, settings)


def run_kernel(kernel: Handle, words: int, count: int, openmp: int, threads: int) -> bool:
    """Takes the address of the words that describe the tensors. Returns whether the kernel took those."""
    return _call(extension.pyext_RunKernel, kernel.number, words, count, openmp, threads) == "true"
