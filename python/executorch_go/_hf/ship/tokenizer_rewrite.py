"""Rewrites a tokenizer.json with only the parts that ExecuTorch's runner has, so that it gives the same tokens.

The runner has no Metaspace, ignores the `lstrip` and `rstrip` of added tokens, and decodes each token on its own. Its
NFC drops accents.
"""

import re
from typing import Any, TypeAlias

Part: TypeAlias = dict[str, Any]

# Unicode keeps these noncharacters for a program's own use. They mark where a section of text starts, and where to cut.
_START, _CUT = "\ufdd0", "\ufdd1"
_CUTTER = {"type": "Split", "pattern": {"String": _CUT}, "behavior": "Removed", "invert": False}


def for_runner(original: Part) -> Part:
    if original["model"]["type"] != "BPE":
        return original
    # Typed text is composed already, so that NFC would not change it.
    normalizers = [step for step in _flat(original["normalizer"], "normalizers") if step["type"] != "NFC"]
    rewritten = original | {
        "normalizer": _sequence("normalizers", normalizers),
        "decoder": _sequence("decoders", _decoder_steps(original["decoder"])),
    }
    splitter = original["pre_tokenizer"]
    if splitter == _CUTTER and original["model"]["ignore_merges"]:
        # It was rewritten before, and transformers has added its special tokens again.
        return rewritten | {"added_tokens": []}
    is_metaspace = splitter is not None and splitter["type"] == "Metaspace"
    if is_metaspace or (splitter is None and _strips(original)):
        return _with_normalizer_steps(rewritten)
    return rewritten


def config_as_is(config: Part) -> Part:
    """A tokenizer_config.json with which transformers leaves a rewritten tokenizer as it is."""
    kept = {name: value for name, value in config.items() if name != "added_tokens_decoder"}
    return kept | {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": True}


def without_suffix(processor: Part | None) -> Part | None:
    """A post-processor that adds no special token after a text."""
    steps = []
    for step in _flat(processor, "processors"):
        if step["type"] == "TemplateProcessing":
            end = 1 + max(position for position, piece in enumerate(step["single"]) if "Sequence" in piece)
            steps.append(step | {"single": step["single"][:end]})
        else:
            steps.append(step)
    return steps[0] if len(steps) == 1 else _sequence("processors", steps)


def _strips(original: Part) -> bool:
    return any(token["lstrip"] or token["rstrip"] for token in original["added_tokens"])


def _with_normalizer_steps(original: Part) -> Part:
    """A section is the text between two added tokens. Each may get a prefix, or only the first."""
    metaspace = original["pre_tokenizer"]
    only_first = metaspace is not None and metaspace["prepend_scheme"] == "first"
    # The runner's normalizer sees one section at a time. Where that is too little, it must find the added tokens too.
    moved = original["added_tokens"] if only_first or _strips(original) else []

    steps = [{"type": "Prepend", "prepend": _START}]
    steps += [_cut_around(token, then="" if only_first else _START) for token in moved]
    steps += [_replace(f"{_START}{_CUT}", _CUT), _replace(rf"{_START}\z", "")]
    for step in _flat(original["normalizer"], "normalizers"):
        steps.append(_replace(_START, _START + step["prepend"]) if step["type"] == "Prepend" else step)
    steps += _metaspace_steps(metaspace) if metaspace else [_replace(_START, "")]

    rewritten = original | {"normalizer": _sequence("normalizers", steps), "pre_tokenizer": _CUTTER}
    if not moved:
        return rewritten
    # A piece that is in the vocabulary as a whole is one token, without any merges.
    vocabulary = original["model"]["vocab"] | {token["content"]: token["id"] for token in moved}
    return rewritten | {"added_tokens": [], "model": original["model"] | {"vocab": vocabulary, "ignore_merges": True}}


def _cut_around(token: Part, then: str) -> Part:
    before, after = (r"\s*" if token[side] else "" for side in ("lstrip", "rstrip"))
    return _replace(before + re.escape(token["content"]) + after, f"{_CUT}{token['content']}{_CUT}{then}")


def _metaspace_steps(metaspace: Part) -> list[Part]:
    space = metaspace["replacement"]
    steps = [_replace(" ", space)]
    if metaspace["prepend_scheme"] == "never":
        steps.append(_replace(_START, ""))
    else:
        steps.append(_replace(f"{_START}{re.escape(space)}?", space))
    if metaspace["split"]:
        steps.append(_replace(re.escape(space), _CUT + space))
    return steps


def _decoder_steps(decoder: Part | None) -> list[Part]:
    """Strip is for the space before a text, and would take that before each word."""
    return [
        {"type": "Replace", "pattern": {"String": step["replacement"]}, "content": " "}
        if step["type"] == "Metaspace"
        else step
        for step in _flat(decoder, "decoders")
        if step["type"] != "Strip"
    ]


def _flat(part: Part | None, field: str) -> list[Part]:
    if part is None:
        return []
    return [step for each in part[field] for step in _flat(each, field)] if part["type"] == "Sequence" else [part]


def _sequence(field: str, steps: list[Part]) -> Part | None:
    return {"type": "Sequence", field: steps} if steps else None


def _replace(regex: str, content: str) -> Part:
    return {"type": "Replace", "pattern": {"Regex": regex}, "content": content}
