"""The module that is exported."""

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from executorch_go._hf.batches import IGNORED_LABEL
from executorch_go._hf.models import losses


class SwitchableDropout(nn.Module):
    """Dropout whose backward pass reads only the noise, so that a plan can turn it off by leaving that all ones."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability

    def forward(self, x: Tensor) -> Tensor:
        noise, _ = torch.native_dropout(torch.ones_like(x), self.probability, True)
        return x * noise


class NextTokenLoss(nn.Module):
    """Its parameters have the names that they have in the PEFT model."""

    def __init__(self, model: PeftModel) -> None:
        super().__init__()
        self.base_model = model.base_model
        for layer in self.modules():
            if isinstance(layer, LoraLayer) and isinstance(layer.lora_dropout["default"], nn.Dropout):
                layer.lora_dropout["default"] = SwitchableDropout(layer.lora_dropout["default"].p)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> dict[str, Tensor]:
        model = self.base_model.model
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "use_cache": False, "return_dict": True}
        if not getattr(model.config.get_text_config(), "output_router_logits", False):
            return {"loss": _cross_entropy(self.base_model(**given).logits, labels)}
        with losses.computed_by(model, lambda logits: _cross_entropy(logits, labels)):
            return {"loss": self.base_model(**given, labels=labels).loss}


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    # Shifting the labels, and not the logits, keeps every shape a function of one length.
    following = nn.functional.pad(labels, (0, 1), value=IGNORED_LABEL)[:, 1:].flatten()
    total = nn.functional.cross_entropy(logits.flatten(0, 1).float(), following, reduction="sum")
    # A batch with no label gives 0, and not a NaN that would spoil the others of its step.
    return total / (following != IGNORED_LABEL).sum().clamp(min=1)
