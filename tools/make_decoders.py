"""Exports small decoders as joint graphs. They are written in the many ways that people write attention and a loss.

usage: make_decoders.py OUT [NAME...]

Each OUT/NAME.pte holds no weights. A test gives it those of an eager Decoder, by name.
"""

import dataclasses
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORDS = 200
MAX_BATCH, MAX_LENGTH = 3, 160


@dataclasses.dataclass(frozen=True)
class Style:
    heads: int = 4
    key_heads: int = 4
    head_width: int = 8
    value_width: int = 8
    # "add", "old" (-10,000), "fill", "both" (a fill, and then padding that is added) or "none"
    mask: str = "add"
    window: int = 0
    cap: float = 0
    alibi: bool = False
    # "softmax", or one of the cases in `weigh`, which no kernel knows
    weights: str = "softmax"
    # "shifted labels", "sliced logits", "capped", "weighted", "smoothed" or "preference"
    loss: str = "shifted labels"
    trains_head: bool = False
    dropout: float = 0
    dynamic: bool = True
    layers: int = 1
    max_batch: int = MAX_BATCH
    base_dtype: torch.dtype = torch.float32


STYLES = {
    "usual": Style(key_heads=2, layers=3),
    "many_rows": Style(layers=3, max_batch=256),
    "static": Style(mask="old", loss="sliced logits", dynamic=False),
    "window_and_caps": Style(key_heads=1, window=9, cap=2, loss="capped"),
    "filled": Style(mask="fill", value_width=5, loss="sliced logits"),
    "alibi": Style(mask="fill", alibi=True, head_width=20, loss="weighted"),
    "two_masks": Style(mask="both", trains_head=True),
    "unmasked": Style(mask="none", heads=1, key_heads=1, loss="preference"),
    "dropout": Style(dropout=0.25, layers=2),
    "bfloat16": Style(key_heads=2, layers=2, base_dtype=torch.bfloat16),
    "float16": Style(mask="old", base_dtype=torch.float16),
    "dropped_weights": Style(weights="dropped", layers=2),
    "sigmoid": Style(weights="sigmoid", loss="smoothed"),
    "written_out": Style(weights="written out"),
    "sink": Style(weights="sink"),
    "across_queries": Style(weights="across queries"),
    "scaled_late": Style(weights="scaled after the mask"),
}


class LoRA(nn.Module):
    def __init__(self, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        self.a, self.b = nn.Linear(inputs, 3, bias=False), nn.Linear(3, outputs, bias=False)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(self.a.weight.dtype)
        update = self.b(self.a(F.dropout(wide, self.dropout) if self.dropout else wide))
        total: Tensor = self.base(x) + 1.5 * update
        return total.to(x.dtype)


def normalized(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, style: Style, width: int) -> None:
        super().__init__()
        self.style = style
        self.parts = [style.heads * style.head_width, style.key_heads * style.head_width]
        self.parts.append(style.key_heads * style.value_width)
        self.qkv = LoRA(width, sum(self.parts), style.dropout)
        self.out = nn.Linear(style.heads * style.value_width, width).requires_grad_(False)
        self.up = LoRA(width, 80, style.dropout)
        self.down = nn.Linear(40, width, bias=False).requires_grad_(False)

    def masked(self, scores: Tensor, padding: Tensor) -> Tensor:
        style, at = self.style, torch.arange(scores.shape[-1])
        distance = at[:, None] - at
        visible = (distance >= 0) & (distance < (style.window or 10**6))
        lowest = torch.finfo(scores.dtype).min
        if style.alibi:
            scores = scores - (distance * (1 + torch.arange(style.heads))[:, None, None] / 8).to(scores.dtype)
        if style.mask == "both":
            return torch.where(visible, scores, lowest) + (~padding * lowest).to(scores.dtype)
        if style.mask == "fill":
            return scores.masked_fill(~(visible & padding), lowest)
        if style.mask == "none":
            return scores
        return scores + torch.where(visible & padding, 0, -1e4 if style.mask == "old" else lowest).to(scores.dtype)

    def weigh(self, scores: Tensor) -> Tensor:
        match self.style.weights:
            case "dropped":
                return F.dropout(scores.softmax(-1), 0.1)
            case "sigmoid":
                return scores.sigmoid() / 4
            case "written out":
                raised = (scores - scores.amax(-1, keepdim=True).detach()).exp()
                return raised / raised.sum(-1, keepdim=True)
            case "sink":
                return torch.cat([scores, torch.zeros_like(scores[..., :1])], -1).softmax(-1)[..., :-1]
            case "across queries":
                return scores.softmax(-2)
            case "scaled after the mask":
                return (scores * 0.5).softmax(-1)
        return scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(scores.dtype)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        style, (batch, length, _) = self.style, x.shape
        q, k, v = self.qkv(normalized(x)).split(self.parts, -1)
        q = q.view(batch, length, style.heads, -1).transpose(1, 2)
        k, v = (
            each.view(batch, length, style.key_heads, 1, -1)
            .permute(0, 2, 3, 1, 4)
            .expand(-1, -1, style.heads // style.key_heads, -1, -1)
            .flatten(1, 2)
            for each in (k, v)
        )
        scores = q @ k.transpose(-1, -2) / math.sqrt(style.head_width)
        if style.cap:
            scores = style.cap * torch.tanh(scores / style.cap)
        x = x + self.out((self.weigh(self.masked(scores, padding)) @ v).transpose(1, 2).flatten(2))
        gate, up = self.up(normalized(x)).chunk(2, -1)
        return torch.add(x, self.down(gate * gate.sigmoid() * up))


class Decoder(nn.Module):
    def __init__(self, style: Style, width: int = 24, words: int = WORDS) -> None:
        super().__init__()
        self.style = style
        self.table = nn.Embedding(words, width).requires_grad_(False)
        self.layers = nn.ModuleList(Layer(style, width) for _ in range(style.layers))
        self.head = nn.Linear(width, words, bias=style.trains_head).requires_grad_(style.trains_head)
        self.word_weights = nn.Buffer(torch.rand(words) + 0.5)
        for parameter in self.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(style.base_dtype)

    def forward(self, ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        x = self.table(ids)
        for layer in self.layers:
            x = layer(x, mask[:, None, None, :] != 0)
        logits: Tensor = self.head(normalized(x))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        following = F.pad(labels, (0, 1), value=-100)[:, 1:].flatten()
        match self.style.loss:
            case "sliced logits":
                return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
            case "capped":
                logits = 3 * torch.tanh(logits / 3)
            case "weighted":
                return F.cross_entropy(logits.flatten(0, 1), following, self.word_weights.to(logits.dtype))
            case "smoothed":
                return F.cross_entropy(logits.flatten(0, 1), following, label_smoothing=0.1)
            case "preference":
                chosen = logits.log_softmax(-1).gather(-1, ids[..., None]).squeeze(-1)
                return -(chosen.mean(1) + 5).sigmoid().log().mean()
        return F.cross_entropy(logits.flatten(0, 1), following)


def exported(model: Decoder) -> bytes:
    from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
    from torch.export.experimental import _export_forward_backward

    batch, length = model.style.max_batch, MAX_LENGTH
    sizes = {0: torch.export.Dim("batch", min=1, max=batch), 1: torch.export.Dim("length", min=3, max=length)}
    inputs = tuple(torch.ones(batch, length, dtype=torch.int64) for _ in range(3))
    program = torch.export.export(model, inputs, dynamic_shapes=(sizes,) * 3 if model.style.dynamic else None)
    edge = to_edge(_export_forward_backward(program), compile_config=EdgeCompileConfig(_check_ir_validity=False))
    # The exporter cannot make a static view of an external constant, such as the weights of words.
    has_views = model.style.loss != "weighted"
    config = ExecutorchBackendConfig(external_constants=True, external_mutable_weights=True, remove_view_copy=has_views)
    return bytes(edge.to_executorch(config).buffer)


def main() -> None:
    for name in sys.argv[2:] or STYLES:
        Path(sys.argv[1], f"{name}.pte").write_bytes(exported(Decoder(STYLES[name])))
        print(name)


if __name__ == "__main__":
    main()
