"""Makes the examples that a run trains on and is judged by, and says what became of each."""

import dataclasses
import hashlib
import itertools
import random
from collections.abc import Sequence

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from executorch_go._errors import Error
from executorch_go._hf.batches import IGNORED_LABEL
from executorch_go._hf.tuning.examples import Example
from executorch_go._hf.tuning.tokens import Encoder, Tokens
from executorch_go._text import counted, printable_lines

# With fewer different examples, each is likely a fact that the user wants learned.
_FEWEST_TO_SPLIT = 20
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 100
_MOST_SHOWN_CHARACTERS = 600


@dataclasses.dataclass
class Dataset:
    train: list[Tokens]
    held_out: list[Tokens]
    # What the user must know of them.
    notes: list[str]

    def judged(self) -> list[Tokens]:
        return self.held_out or self.train[:_MOST_HELD_OUT]

    def digest(self) -> str:
        digest = hashlib.sha256(str(len(self.train)).encode())
        for tokens in self.train + self.held_out:
            digest.update(hashlib.sha256(_bytes_of(tokens)).digest())
        return digest.hexdigest()


def _bytes_of(tokens: Tokens) -> bytes:
    return tokens.ids.tobytes() + tokens.counts.tobytes()


def prepare(train: list[Example], held_out: list[Example] | None, encoder: Encoder, max_length: int) -> Dataset:
    notes: list[str] = []
    encoded = [(example, encoder.encode(example)) for example in train]
    if held_out is None:
        encoded, judged = _split(encoded)
    else:
        judged = [(example, encoder.encode(example)) for example in held_out]
    source = "from the training data" if held_out is None else "from the validation data"
    to_train_on = f"{counted(len(encoded), 'example')} to train on"
    notes.append(
        f"{to_train_on}, and {len(judged)} held out {source}."
        if judged
        else f"{to_train_on}. That is too few to spare any, so there is no held-out loss."
    )
    dataset = Dataset(_fitted(encoded, max_length, "training", notes), [], notes)
    if not dataset.train:
        raise Error(f"no example has a token that counts within its first {max_length}; raise --max-length")
    if judged:
        dataset.held_out = _fitted(judged, max_length, "held-out", notes)
    if encoder.changed:
        changed = counted(len(encoder.changed), "example")
        notes.append(f"The chat template changes an answer in {changed}, as in {encoder.changed[0]}.")
    with_tools = next((example for example in train if example.tools), None)
    if with_tools and encoder.ignores_tools(with_tools):
        notes.append(f"The model's chat template leaves out 'tools', as in {with_tools.position}.")
    return dataset


Encoded = list[tuple[Example, Tokens]]


def _split(encoded: Encoded) -> tuple[Encoded, Encoded]:
    """The copies of an example stay on one side. The choice is the same for any seed, so that runs can be compared."""
    distinct = list(dict.fromkeys(_bytes_of(tokens) for _, tokens in encoded))
    count = min(int(len(distinct) * _HELD_OUT_SHARE), _MOST_HELD_OUT) if len(distinct) >= _FEWEST_TO_SPLIT else 0
    chosen = set(random.Random(0).sample(distinct, count))
    train: Encoded = []
    held_out: Encoded = []
    for pair in encoded:
        (held_out if _bytes_of(pair[1]) in chosen else train).append(pair)
    return train, held_out


def _fitted(encoded: Encoded, max_length: int, kind: str, notes: list[str]) -> list[Tokens]:
    fitted = []
    fates: dict[str, list[str]] = {}
    for example, tokens in encoded:
        is_text = not example.messages
        # A text's pieces overlap by a token, so that each token is predicted once.
        starts = range(0, max(1, len(tokens.ids) - 1), max_length - 1) if is_text else [0]
        pieces = [piece for start in starts if (piece := tokens.part(start, start + max_length)).counts.any()]
        fitted += pieces
        if not pieces:
            fates.setdefault("left out, since no token that counts is within that", []).append(example.position)
        elif len(tokens.ids) > max_length:
            fates.setdefault("split into pieces" if is_text else "cut at the end", []).append(example.position)
    too_long = sum(map(len, fates.values()))
    notes.append(f"{too_long} of {len(encoded)} {kind} examples are too long for --max-length {max_length}.")
    notes += [f"  {len(positions)} {fate}; the first is {positions[0]}" for fate, positions in fates.items()]
    return fitted


def marked(tokens: Tokens, tokenizer: transformers.PreTrainedTokenizerBase) -> str:
    """The example's text, with the tokens that count between double brackets."""
    parts = []
    for counts, run in itertools.groupby(
        zip(tokens.ids.tolist(), tokens.counts, strict=True), key=lambda pair: pair[1]
    ):
        text = str(tokenizer.decode([token for token, _ in run]))
        if len(text) > _MOST_SHOWN_CHARACTERS:
            text = f"{text[: _MOST_SHOWN_CHARACTERS // 2]} (...) {text[-_MOST_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"[[{text}]]" if counts else text)
    return printable_lines("".join(parts))


def collate(examples: Sequence[Tokens]) -> dict[str, Tensor]:
    """It pads on the right, where the engine skips it."""
    ids = [torch.from_numpy(each.ids.astype(np.int64)) for each in examples]
    labels = [row.where(torch.from_numpy(each.counts), IGNORED_LABEL) for row, each in zip(ids, examples, strict=True)]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL),
    }
