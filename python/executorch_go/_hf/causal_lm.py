"""The Model that `load` makes of an export's folder."""

import functools
import os
import sys
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex

import msgspec
import torch
from torch import Tensor

from executorch_go._engine.session import Session
from executorch_go._engine.steps.modes import uncompiled
from executorch_go._errors import Code, Error
from executorch_go._files.exports import peft_fields
from executorch_go._files.source import StrPath, wire_path
from executorch_go._hf import batches, extra
from executorch_go._model import keywords
from executorch_go._model.model import Model
from executorch_go._model.provenance import Provenance
from executorch_go._native import go, messages

if TYPE_CHECKING:
    from peft import PeftModel
    from typing_extensions import Self

# What callers of transformers' models look for.
_ONLY_IN_PEFT = ("config", "generate", "get_input_embeddings", "merge_and_unload")
_ADAPTER_NAME = "default"


class CausalLM(Model):
    """The `Model` that `load` makes from an export's folder: a causal language model with LoRA.

    It computes the loss of predicting each next token, and transformers' `Trainer` takes it as it is. It gives no
    logits. For those, and for `generate`, use `as_peft`.

    `Trainer` saves and resumes an adapter only for a `PeftModel`, so this passes for one in `isinstance`.

    Attributes:
        accepts_loss_kwargs (bool): True, which tells `Trainer` to pass `num_items_in_batch`.
        loss_type (str): `"ForCausalLM"`, which tells `Trainer` to leave each row's first token out of that number.
        active_adapters (tuple[str]): `("default",)`, which is PEFT's name for the one adapter.
    """

    accepts_loss_kwargs = True
    loss_type = "ForCausalLM"
    active_adapters = (_ADAPTER_NAME,)
    # The graph applies dropout to a tensor of ones, and multiplies by the result in both passes.
    _trains_without_dropout = True

    def __init__(self, session: Session, settings: messages.ExportSettings, checksum: str) -> None:
        self._settings = settings
        super().__init__(session, loss_index=0)
        checked = go.check_export(session.program.handle, self._described.record, settings)
        tokens = session.program.method("forward").inputs[0].layout
        assert tokens is not None
        rows, length = tokens.sizes
        self._bounds = batches.Bounds(rows, length, checked.vocabulary)
        name = settings.base.hub_name or os.path.basename(settings.base.path)
        base = msgspec.structs.replace(self._described.base, name=name, checksum=checksum)
        self._provenance = Provenance(base, settings.lora.lora_alpha)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Trainer has imported PEFT if it is installed. Importing it here would cost every other user seconds.
        peft_model = getattr(sys.modules.get("peft"), "PeftModel", None)
        own: type = type(self)
        return own if peft_model is None else _joint_subclass(own, peft_model)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The default asks for __class__.
        return _blank, (type(self),), self.__getstate__()

    @uncompiled
    def forward(
        self,
        /,
        *by_position: Any,
        input_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        num_items_in_batch: Tensor | int | None = None,
        # Trainer drops every column that is not named here.
        position_ids: Any = None,
        token_type_ids: Any = None,
        inputs_embeds: None = None,
        pixel_values: None = None,
        input_features: None = None,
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
            position_ids: If given, they must count from 0 along each row, left padding included.
            token_type_ids: They are refused if transformers' model would use them.
            inputs_embeds: It is refused.
            pixel_values: It is refused.
            input_features: It is refused.
            **other_inputs: `use_cache` and `return_dict` are ignored, and so are any keyword that is None and the likes
                of `output_attentions=False`.

        Returns:
            A dict whose `loss` is also an attribute. If the three inputs are given by position and nothing else is, it
            is the loss tensor alone. The loss is 0 if no label counts.

        Raises:
            Error: If a token is not an integer within the vocabulary, the shapes differ, the batch exceeds the export's
                `max_batch` or `max_length`, or `position_ids` or `token_type_ids` would change the loss. Also if
                the call fails, as in `Model.forward`.
            TypeError: If `input_ids` or `labels` is missing, an input is given twice, or a keyword is not supported.
        """
        media = {"inputs_embeds": inputs_embeds, "pixel_values": pixel_values, "input_features": input_features}
        batches.refuse_others(media | other_inputs)
        by_name = dict(zip(batches.INPUTS, (input_ids, attention_mask, labels), strict=True))
        batch = batches.checked(self._bounds, **batches.bound(by_position, by_name))
        if position_ids is not None:
            batches.require_plain_positions(position_ids, batch)
        if token_type_ids is not None:
            batches.require_idle_token_types(token_type_ids, self._settings.base)
        has_keywords = other_inputs or any(
            each is not None for each in (num_items_in_batch, position_ids, token_type_ids)
        )
        if len(by_position) == len(batches.INPUTS) and not has_keywords:
            return self.run_method("forward", list(batch.values()))

        outputs: keywords.Outputs = self.run_method("forward", batch)
        if num_items_in_batch is not None:
            counted = (batch["labels"][:, 1:] != batches.IGNORED_LABEL).sum()
            # Nothing counts here either if nothing does in the whole batch.
            share = counted.cpu() / torch.as_tensor(num_items_in_batch).cpu().reshape(()).clamp(min=1)
            outputs["loss"] = outputs["loss"] * share
        return outputs

    def __getattr__(self, name: str) -> Any:
        if name in _ONLY_IN_PEFT:
            raise AttributeError(f"an exported graph has no {name!r}; use model.as_peft()")
        return super().__getattr__(name)

    def _known_peft_config(self) -> dict[str, Any]:
        base = self._settings.base
        return peft_fields(self._settings.lora) | {
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.name,
            "revision": base.revision or None,
        }

    def get_base_model(self) -> "Self":
        """Gives `Trainer` the module whose `forward` names the inputs, as in PEFT.

        Returns:
            The model itself.
        """
        return self

    def save_pretrained(
        self, save_directory: StrPath, *, state_dict: Mapping[str, Tensor] | None = None, is_main_process: bool = True
    ) -> None:
        """Writes a PEFT folder, as `save_peft` does. `Trainer` calls this for each checkpoint.

        Args:
            save_directory: The folder. A `model.safetensors` there is removed if it holds only LoRA weights, since
                `Trainer` would resume from that.
            state_dict: If given, it must have the model's own values.
            is_main_process: If False, nothing is written, as in PEFT.

        Raises:
            Error: If the files cannot be written, or the state dict has other values.
        """
        if not is_main_process:
            return
        if state_dict is not None:
            given, own = list(state_dict.values()), list(self.state_dict().values())
            if len(given) != len(own) or not all(map(torch.equal, given, own)):
                raise Error(
                    "save_pretrained saves the model's own weights; give this state dict to load_state_dict first"
                )
        superseded = go.superseded_files(wire_path(save_directory))
        self._saver().save_peft(save_directory, self._known_peft_config(), remove=superseded)

    def load_adapter(
        self, path: StrPath, adapter_name: str = _ADAPTER_NAME, *, is_trainable: bool = True, other_base: bool = False
    ) -> None:
        """Is `Model.load_adapter`, with the arguments that `Trainer` passes to PEFT when it resumes.

        Args:
            path: A `.ptd` file, a `.safetensors` file, a PEFT folder, or a checkpoint folder of `Trainer`.
            adapter_name: It must be `"default"`.
            is_trainable: It must be True.
            other_base: Whether to take an adapter that was trained on other frozen weights.

        Raises:
            Error: If a second or a frozen adapter is asked for, and as in `Model.load_adapter`.
        """
        if adapter_name != _ADAPTER_NAME or not is_trainable:
            raise Error(
                f"the graph has one adapter, which is trainable and named {_ADAPTER_NAME!r}; for others, use as_peft()",
                Code.NOT_SUPPORTED,
            )
        super().load_adapter(path, other_base=other_base)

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
            from executorch_go._hf.planned import peft_view

        with self._session.lock:
            program = self._session.usable_program()
            weights = self._session.weights
            return peft_view.over(
                self._settings, program, self._lend_members(), weights.device, weights.ledger.limit, int8=weights.int8
            )

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        """Warns that gradient checkpointing has no effect. Give `load` a `memory_limit` instead.

        `Trainer` calls this if it is given `gradient_checkpointing=True`.

        Args:
            *_: Ignored.
            **__: Ignored.
        """
        warnings.warn("gradient checkpointing has no effect here; load with a memory_limit instead", stacklevel=2)


@functools.cache
def _joint_subclass(ours: type, theirs: type) -> type:
    """It never has an instance."""
    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__})


def _blank(kind: type) -> object:
    return object.__new__(kind)
