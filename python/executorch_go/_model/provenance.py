"""What trained weights belong to. A state dict carries that in its metadata, where it is no key."""

import dataclasses
from collections.abc import Mapping

import msgspec

from executorch_go._errors import Code, Error
from executorch_go._native import go, messages

_ALPHA, _BASE = "executorch_go.lora_alpha", "executorch_go.base"


@dataclasses.dataclass(frozen=True)
class Provenance:
    base: messages.Base
    # None if the model does not state it.
    alpha: float | None

    def as_metadata(self) -> dict[str, object]:
        return {_ALPHA: self.alpha, _BASE: msgspec.json.encode(self.base).decode()}

    def require_of_state_dict(self, metadata: Mapping[str, object]) -> None:
        alpha, base = metadata.get(_ALPHA), metadata.get(_BASE)
        if alpha and self.alpha and alpha != self.alpha:
            raise Error(
                f"the state dict was trained with a lora_alpha of {alpha}, and this model has {self.alpha}. Load it "
                "into its own export, whose save() writes a file that load_adapter rescales",
                Code.INVALID_EXTERNAL_DATA,
            )
        mismatch = isinstance(base, str) and base_mismatch(self.base, msgspec.json.decode(base, type=messages.Base))
        if mismatch:
            raise Error(
                f"the state dict would give another model: {mismatch}. To load it on purpose, pass dict(state_dict)",
                Code.INVALID_EXTERNAL_DATA,
            )


def base_mismatch(now: messages.Base, trained_on: messages.Base) -> str:
    """It does not enter Go for the same base, so that works in a forked child."""
    return "" if now == trained_on else go.base_mismatch(now, trained_on)
