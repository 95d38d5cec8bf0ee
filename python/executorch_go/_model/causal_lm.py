"""The Model that `load` makes of an export's folder."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from torch import Tensor

from executorch_go._engine.modes import uncompiled
from executorch_go._engine.session import Session
from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._export import extra
from executorch_go._model import keywords
from executorch_go._model.model import Model
from executorch_go._native import messages
from executorch_go._text import quoted

if TYPE_CHECKING:
    from peft import PeftModel

IGNORED_LABEL = -100
# Callers of transformers' models pass these, and they do not change a loss.
_HARMLESS = ("use_cache", "return_dict")
_INPUTS = ("input_ids", "attention_mask", "labels")
# What callers of transformers' models look for, and what to use here.
_INSTEAD = dict.fromkeys(("config", "generate", "get_input_embeddings", "merge_and_unload"), "as_peft()") | {
    "save_pretrained": "save_peft(folder)"
}


class CausalLM(Model):
    """The `Model` that `load` makes from an export's folder: a causal language model with LoRA.

    It computes the loss of predicting each next token, and transformers' `Trainer` takes it as it is. It gives no
    logits. For those, and for `generate`, use `as_peft`.

    Attributes:
        accepts_loss_kwargs (bool): True, which tells `Trainer` to pass `num_items_in_batch`.
        loss_type (str): `"ForCausalLM"`, which tells `Trainer` to leave each row's first token out of that number.
    """

    accepts_loss_kwargs = True
    loss_type = "ForCausalLM"

    def __init__(self, session: Session, settings: messages.ExportSettings) -> None:
        self._settings = settings
        super().__init__(session, loss_index=0)

    @uncompiled
    def forward(
        self,
        /,
        *by_position: Any,
        input_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        num_items_in_batch: Tensor | int | None = None,
        **other_inputs: Any,
    ) -> Any:
        """Computes the loss of a batch, as the mean cross-entropy over the labels that are not -100.

        Args:
            *by_position: `input_ids`, `attention_mask` and `labels`, in that order, if they are not given by name.
            input_ids: The tokens, as integers of shape `[batch, length]`. They are required.
            attention_mask: A mask of the same shape that is 0 at padding. By default there is no padding.
            labels: The tokens to predict, in the same shape. They are required. As in transformers, the model shifts
                them, so they are usually `input_ids` with -100 at the positions to ignore.
            num_items_in_batch: If given, the loss is the sum over the labels divided by this number. `Trainer` passes
                it so that accumulated batches weigh each token alike.
            **other_inputs: `use_cache` and `return_dict` are ignored, and so is any keyword that is None or False.

        Returns:
            A dict whose `loss` is also an attribute. If the three inputs are given by position and nothing else is, it
            is the loss tensor alone. The loss is 0 if no label counts.

        Raises:
            Error: If the tokens are not integers, the shapes differ, or the batch exceeds the export's `max_batch` or
                `max_length`. Also if the call fails, as in `Model.forward`.
            TypeError: If `input_ids` or `labels` is missing, an input is given twice, or a keyword is not supported.
        """
        _refuse_others(other_inputs)
        by_name = dict(zip(_INPUTS, (input_ids, attention_mask, labels), strict=True))
        batch = self._checked_batch(**_bound(by_position, by_name))
        if len(by_position) == len(_INPUTS) and num_items_in_batch is None and not other_inputs:
            return self.run_method("forward", list(batch.values()))

        outputs: keywords.Outputs = self.run_method("forward", batch)
        if num_items_in_batch is not None:
            counted = (batch["labels"][:, 1:] != IGNORED_LABEL).sum()
            # Nothing counts here either if nothing does in the whole batch.
            share = counted.cpu() / torch.as_tensor(num_items_in_batch).cpu().reshape(()).clamp(min=1)
            outputs["loss"] = outputs["loss"] * share
        return outputs

    def _checked_batch(self, input_ids: Any, attention_mask: Any, labels: Any) -> dict[str, Tensor]:
        if input_ids is None or labels is None:
            raise BadTypeError(
                "the model computes only a loss, so it needs input_ids and labels; for logits or text, use as_peft(). "
                "Trainer withholds the labels for compute_loss_func and for label smoothing, which need logits"
            )
        ids = _tokens(input_ids, "input_ids")
        mask = torch.ones_like(ids) if attention_mask is None else _tensor(attention_mask, "attention_mask")
        batch = {"input_ids": ids, "attention_mask": mask.ne(0).long(), "labels": _tokens(labels, "labels")}
        if ids.dim() != 2 or not ids.numel() or any(tensor.shape != ids.shape for tensor in batch.values()):
            shapes = ", ".join(f"{name} is {list(tensor.shape)}" for name, tensor in batch.items())
            raise Error(f"the inputs must have one shape, of at least one row and one token, but {shapes}")

        layout = self._session.program.method("forward").inputs[0].layout
        assert layout is not None
        max_batch, max_length = layout.sizes
        if ids.shape[0] > max_batch or ids.shape[1] > max_length:
            raise Error(
                f"the batch has {ids.shape[0]} rows of {ids.shape[1]} tokens, but the model was exported with "
                f"--max-batch {max_batch} and --max-length {max_length}; use less, in evaluation too, or export again",
                Code.NOT_SUPPORTED,
            )
        return batch

    def __getattr__(self, name: str) -> Any:
        if name in _INSTEAD:
            raise AttributeError(f"an exported graph has no {name!r}; use model.{_INSTEAD[name]}")
        return super().__getattr__(name)

    def _switches_dropout(self) -> bool:
        return self._settings.lora.lora_dropout > 0

    def _known_peft_config(self) -> dict[str, Any]:
        base = self._settings.base
        return msgspec.structs.asdict(self._settings.lora) | {
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.name,
            "revision": base.revision or None,
        }

    def as_peft(self) -> "PeftModel":
        """Builds a PEFT model that shares this model's weights, for logits and for `generate`.

        It uses the same mapped base. Its LoRA weights are this model's own parameters, so it follows further training.

        Returns:
            The PEFT model, in evaluation mode.

        Raises:
            Error: If the extra `export` is not installed, the installed transformers or PEFT builds the model with
                other LoRA weights, the model is closed, or one of its files has changed.
        """
        with extra.importing():
            from executorch_go._export import peft_view

        with self._session.lock:
            program = self._session.usable_program()
            return peft_view.over(self._settings, program, self._lend_members(), self._session.weights.device)

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        """Warns that gradient checkpointing has no effect. Give `load` a `memory_limit` instead.

        `Trainer` calls this if it is given `gradient_checkpointing=True`.

        Args:
            *_: Ignored.
            **__: Ignored.
        """
        warnings.warn("gradient checkpointing has no effect here; load with a memory_limit instead", stacklevel=2)


def _refuse_others(inputs: Mapping[str, object]) -> None:
    """None and False ask for nothing."""
    asked = [name for name, value in inputs.items() if value is not None and value is not False]
    unknown = [name for name in asked if name not in _HARMLESS]
    if unknown:
        raise BadTypeError(f"the model has no input {quoted(unknown)}; its inputs are {quoted(_INPUTS)}")


def _bound(by_position: Sequence[object], by_name: dict[str, object]) -> dict[str, object]:
    placed = dict(zip(_INPUTS, by_position, strict=False))
    if len(by_position) > len(_INPUTS) or any(by_name[name] is not None for name in placed):
        raise BadTypeError(f"the model takes {quoted(_INPUTS)}, each either by position or by name")
    return by_name | placed


def _tensor(given: Any, name: str) -> Tensor:
    try:
        return torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise BadTypeError(f"{name} must be a tensor, and this {type_name(given)} does not make one") from None


def _tokens(given: Any, name: str) -> Tensor:
    tensor = _tensor(given, name)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
        raise Error(f"{name} must hold integers, not {tensor.dtype}")
    return tensor.long()
