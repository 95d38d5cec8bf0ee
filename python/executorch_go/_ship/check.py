"""Runs shipped files on ExecuTorch's runtime, beside the model that was trained."""

import dataclasses

import torch
from torch import Tensor

from executorch_go._errors import Error
from executorch_go._export import extra, screen
from executorch_go._model.causal_lm import CausalLM
from executorch_go._model.loading import load
from executorch_go._ship.design import Design
from executorch_go._ship.folder import DeviceFolder

_MOST_TOKENS = 64
# The last tokens go in one by one, through the cache, as when the device generates.
_SINGLE_TOKENS = 4


@dataclasses.dataclass(frozen=True)
class Distance:
    largest_difference: float
    relative_difference: float
    agreeing_tokens: int
    tokens: int


@torch.no_grad()
def distance(trained: CausalLM, device: DeviceFolder, design: Design, prompt: str) -> Distance:
    twin = trained.as_peft()
    with screen.without_logs():
        # Training follows eager attention, and the fused one leaves out a soft cap.
        twin.set_attn_implementation("eager")
        ids = _tokens(device, prompt, twin.config.get_text_config().vocab_size)[:, : min(design.length, _MOST_TOKENS)]
        expected = twin(input_ids=ids).logits.float()
    actual = _on_the_runtime(device, ids)
    return Distance(
        largest_difference=(actual - expected).abs().max().item(),
        relative_difference=((actual - expected).norm() / expected.norm()).item(),
        agreeing_tokens=int((actual.argmax(-1) == expected.argmax(-1)).sum()),
        tokens=ids.shape[1],
    )


def _tokens(device: DeviceFolder, prompt: str, words: int) -> Tensor:
    """With no tokenizer.json, the prompt's bytes stand for its tokens."""
    with extra.importing():
        import tokenizers

    path = device.path / "tokenizer.json"
    try:
        ids = tokenizers.Tokenizer.from_file(str(path)).encode(prompt).ids if path.exists() else list(prompt.encode())
    # It raises no narrower kind.
    except Exception as failure:
        raise Error(f"cannot tokenize the prompt with {str(path)!r}: {failure}") from failure
    return torch.tensor([ids or [0]], device="cpu") % words


def _on_the_runtime(device: DeviceFolder, ids: Tensor) -> Tensor:
    count = ids.shape[1]
    singles = min(_SINGLE_TOKENS, count - 1)
    parts = torch.arange(count, device="cpu").split([count - singles] + [1] * singles)
    with load(device.program, [device.base, device.adapter]) as shipped:
        return torch.cat([shipped(ids[:, positions], positions) for positions in parts], dim=1)
