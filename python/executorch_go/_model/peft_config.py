"""PEFT's adapter_config.json, and what it makes of each module. It follows LoraConfig of PEFT 0.22."""

import json
import math
import re
from pathlib import Path
from typing import Any

from executorch_go._errors import Code, Error
from executorch_go._text import quoted

FILE_NAME = "adapter_config.json"

# These turn on something that a graph of plain LoRA does not compute.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "Megatron's parallel layers",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
}
# Other starts, such as PiSSA, OLoRA, CorDA, Astra, LoftQ and LoRA-GA, also change the base weights.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# These are read below.
_UNDERSTOOD = """peft_type task_type r lora_alpha use_rslora rank_pattern alpha_pattern init_lora_weights lora_bias
    target_modules exclude_modules layers_to_transform layers_pattern target_parameters modules_to_save
    ensure_weight_tying""".split()
# These only keep records, steer training, or act through a field above.
_HARMLESS = """auto_mapping base_model_name_or_path inference_mode peft_version revision runtime_config bias
    fan_in_fan_out lora_dropout velora_config megatron_core qalora_group_size astra_config corda_config eva_config
    loftq_config lora_ga_config""".split()
# PEFT adds a task's heads to modules_to_save.
_CLASSIFIERS = ["classifier", "score", "pre_classifier"]
_TASK_HEADS = {"SEQ_CLS": _CLASSIFIERS, "TOKEN_CLS": _CLASSIFIERS, "QUESTION_ANS": ["qa_outputs"]}
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


def is_or_ends_with(path: str, names: list[str]) -> bool:
    return any(path == name or path.endswith(f".{name}") for name in names)


class Config:
    """A configuration of plain LoRA. Modules are given by their paths in the base model."""

    def __init__(self, fields: dict[str, Any], origin: str) -> None:
        """`origin` names the configuration in messages."""
        self._fields, self._origin = fields, origin
        self._refuse_variants()
        self.target_parameters = self._names("target_parameters")
        self.modules_to_save = self._names("modules_to_save") + _TASK_HEADS.get(str(fields.get("task_type")), [])
        self.has_bias = bool(fields.get("lora_bias"))
        self.ties_weights = bool(fields.get("ensure_weight_tying"))
        self.varies_alpha = bool(fields.get("alpha_pattern"))

    @staticmethod
    def read(path: Path) -> "Config":
        try:
            fields = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as failure:
            raise Error(f"cannot read {str(path)!r}: {failure}", Code.INVALID_EXTERNAL_DATA) from None
        if not isinstance(fields, dict):
            raise Error(f"cannot read {str(path)!r}: it is not a JSON object", Code.INVALID_EXTERNAL_DATA)
        return Config(fields, repr(str(path)))

    def doubts(self) -> list[str]:
        """Warnings of fields that a later PEFT may have given a meaning."""
        known = {*_VARIANTS, *_UNDERSTOOD, *_HARMLESS}
        unknown = [name for name, value in self._fields.items() if value and name not in known]
        if not unknown:
            return []
        return [f"{self._origin} sets {quoted(unknown)}, which this release does not know; results may not be PEFT's"]

    def modules_without_weights(self, paths: list[str]) -> list[str]:
        """The names in modules_to_save that no path has. A model has only some of a task's heads, so one will do."""
        absent = [name for name in self.modules_to_save if not any(f".{name}." in f".{path}" for path in paths)]
        heads = {*_CLASSIFIERS}.intersection(self.modules_to_save)
        return absent if heads.issubset(absent) else [name for name in absent if name not in heads]

    def random_targets(self, modules: list[str]) -> list[str]:
        """The target modules that have no weights, if PEFT would start those as more than nothing."""
        if self._fields.get("init_lora_weights") is not False or isinstance(self._fields.get("target_modules"), str):
            return []
        return [t for t in self._names("target_modules") if not any(is_or_ends_with(m, [t]) for m in modules)]

    def rank(self, module: str) -> float:
        rank = self._setting(module, "r", "rank_pattern", _DEFAULT_RANK)
        if rank < 1:
            raise self._invalid("r", "at least 1")
        return rank

    def scale(self, module: str) -> float:
        alpha, rank = self._setting(module, "lora_alpha", "alpha_pattern", _DEFAULT_ALPHA), self.rank(module)
        return alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)

    def adapts(self, module: str) -> bool:
        """Whether PEFT gives a module LoRA. It drops the weights of one that it does not."""
        parts = module.split(".")
        ancestors = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
        if self._selects("exclude_modules", module) or any(is_or_ends_with(a, self.modules_to_save) for a in ancestors):
            return False
        targets = self._fields.get("target_modules")
        if targets is None or targets == "all-linear":
            # PEFT chooses by the model's classes, as it did when the weights were made.
            return targets is not None or not self.target_parameters
        if not self._selects("target_modules", module):
            return False
        return isinstance(targets, str) or module in targets or self._is_in_chosen_layer(module)

    def _refuse_variants(self) -> None:
        kind = self._fields.get("peft_type")
        if kind != "LORA":
            raise self._unsupported(f"has peft_type {kind!r}")
        for field, variant in _VARIANTS.items():
            value = self._fields.get(field)
            # An empty table asks for a variant with its defaults.
            if value or value == {}:
                raise self._unsupported(f"sets {field}, for {variant}")
        start = self._fields.get("init_lora_weights")
        if str(start).lower() not in _STARTS_THAT_KEEP_THE_BASE:
            raise self._unsupported(
                f"has init_lora_weights={start!r}, so its weights belong to a changed base, as with PiSSA and OLoRA. "
                "PEFT's save_pretrained(path_initial_model_for_weight_conversion=...) makes plain LoRA of most of these"
            )

    def _unsupported(self, reason: str) -> Error:
        return Error(f"only plain LoRA is supported, and {self._origin} {reason}", Code.NOT_SUPPORTED)

    def _invalid(self, field: str, expected: str) -> Error:
        message = f"in {self._origin}, {field} must be {expected}, but is {self._fields.get(field)!r:.200}"
        return Error(message, Code.INVALID_EXTERNAL_DATA)

    def _names(self, field: str) -> list[str]:
        value = self._fields.get(field) or []
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise self._invalid(field, "a list of names")
        return names

    def _match(self, field: str, pattern: str, module: str) -> re.Match[str] | None:
        try:
            return re.fullmatch(pattern, module)
        except (re.error, RecursionError, OverflowError):
            raise self._invalid(field, "made of regular expressions") from None

    def _selects(self, field: str, module: str) -> bool:
        value = self._fields.get(field)
        if isinstance(value, str):
            return self._match(field, value, module) is not None
        return is_or_ends_with(module, self._names(field))

    def _setting(self, module: str, field: str, pattern_field: str, default: int) -> float:
        """The value of the first pattern that ends the module's path, or else the general one."""
        patterns = self._fields.get(pattern_field) or {}
        if not isinstance(patterns, dict):
            raise self._invalid(pattern_field, "a table")
        value = self._fields.get(field, default)
        for pattern, special in patterns.items():
            if self._match(pattern_field, rf"(.*\.)?({pattern})", module):
                field, value = pattern_field, special
                break
        if not isinstance(value, int | float) or not abs(value) < 2**63:
            raise self._invalid(field, "made of finite numbers")
        return value

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen = self._fields.get("layers_to_transform")
        if chosen is None or chosen == []:
            return True
        lists = [rf"(?:.*?\.)??(?:{name})" for name in self._names("layers_pattern")] or [r".*?\.[^.]*"]
        for layers in lists:
            if found := self._match("layers_pattern", rf"{layers}\.(?P<index>\d+)\..*", module):
                return int(found["index"]) in (chosen if isinstance(chosen, list) else [chosen])
        return False
