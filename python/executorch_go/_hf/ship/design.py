"""All that a shipped program and its base depend on. The program keeps it, so that a second adapter finds them."""

import hashlib
import zlib

import msgspec

from executorch_go._errors import Code, Error
from executorch_go._files.datamap import Entry
from executorch_go._files.exports import peft_fields
from executorch_go._files.loaders import whole_number
from executorch_go._files.source import PackedSource, Range
from executorch_go._hf.causal_lm import CausalLM
from executorch_go._text import quoted

FLOAT_BITS = 32
# A call returns logits for no more than its last so many tokens. A whole cache's would take gigabytes.
MOST_LOGIT_ROWS = 128
# A program of an earlier revision is made again. The adapters beside it still fit.
_REVISION = 2


class Design(msgspec.Struct, frozen=True):
    # A digest of the configuration, of LoRA's settings and of the base that was trained on.
    origin: str
    bits: int
    length: int
    # The tokens at which the runner stops.
    end_ids: tuple[int, ...] = ()
    revision: int = 1

    def has_options_of(self, other: "Design") -> bool:
        return (self.origin, self.bits, self.length) == (other.origin, other.bits, other.length)

    def ending_at(self, ids: set[int]) -> "Design":
        return msgspec.structs.replace(self, end_ids=tuple(sorted(ids)))


def choose(trained: CausalLM, present: Design | None, *, bits: int | None, max_length: int | None) -> Design:
    """What the user leaves open is as in the program that is present, if that is this model's."""
    _require_plain_lora(trained)
    origin = _origin_of(trained)
    trained_bits = packed_bits(trained)
    if present is None or present.origin != origin:
        present = Design(origin, min(trained_bits, default=FLOAT_BITS), _usual_length(trained))
    bits = present.bits if bits is None else whole_number(bits, "bits")
    length = present.length if max_length is None else whole_number(max_length, "max_length")
    if bits not in (4, 8, FLOAT_BITS):
        raise Error(f"bits must be 4, 8 or {FLOAT_BITS}, not {bits}")
    if not 2 <= length < 2**31:
        raise Error(f"max_length must be at least 2 and under 2**31, not {length}")
    if trained_bits and bits not in (min(trained_bits), FLOAT_BITS):
        raise Error(
            f"the export's base has {min(trained_bits)} bits, so one of {bits} would be another model; "
            f"ship {min(trained_bits)} bits, or {FLOAT_BITS} for the same weights expanded"
        )
    return Design(origin, bits, length, revision=_REVISION)


def _require_plain_lora(trained: CausalLM) -> None:
    """The exporter would fold an embedding's LoRA into the base."""
    others = [name for name, _ in trained.named_parameters() if ".lora_embedding_" in name]
    if others:
        raise Error(
            f"only LoRA on linear layers can be shipped, and the adapter has {quoted(others)}", Code.NOT_SUPPORTED
        )


def base_of(trained: CausalLM) -> dict[str, Entry]:
    """All data but the adapter's first values."""
    program = trained._session.usable_program()
    adapter = set(program.main_method().parameters)
    return {key: entry for key, entry in program.entries().items() if key not in adapter}


def packed_bits(trained: CausalLM) -> set[int]:
    sources = [entry.range.source for entry in base_of(trained).values()]
    return {source.described.bits for source in sources if isinstance(source, PackedSource)}


def _origin_of(trained: CausalLM) -> str:
    settings = trained._settings
    digest = hashlib.sha256(msgspec.json.encode([settings.base.config, peft_fields(settings.lora)]))
    for key, entry in sorted(base_of(trained).items()):
        digest.update(msgspec.json.encode([key, [_checksum(part) for part in _stored_parts(entry)]]))
    return digest.hexdigest()


def _stored_parts(entry: Entry) -> list[Range]:
    source = entry.range.source
    if not isinstance(source, PackedSource):
        return [entry.range]
    parts = (source.described.levels.range, source.described.scales.range)
    return [Range(source.blob_source, part.offset, part.size) for part in parts]


def _checksum(part: Range) -> int:
    return zlib.crc32(part.source.load(part.offset, part.size, private=False).data)


def _usual_length(trained: CausalLM) -> int:
    layout = trained._session.program.main_method().inputs[0].layout
    assert layout is not None
    length = trained._settings.cache_length or layout.sizes[1]
    # Attention within a window needs a mask, and is slower. phi-3's is one token short of the usual length.
    window = msgspec.json.decode(trained._settings.base.config).get("sliding_window")
    return length - 1 if window == length - 1 and length > 2 else length
