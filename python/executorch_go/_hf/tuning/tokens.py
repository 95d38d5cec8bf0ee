"""Turns an example into tokens, and finds those that count in the loss.

Few chat templates mark the assistant's turns, and many render a turn otherwise once others follow it. So each turn is
found in the whole text, by rendering that again with a marker in the turn's place.
"""

import contextlib
import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import transformers

from executorch_go._errors import Code, Error
from executorch_go._hf.tuning.examples import ASSISTANT, Example, Message, is_answer
from executorch_go._text import summary_of

# From Unicode's private use area, so that no template trims or escapes it.
_MARKER = "\ue000\ue001"


class Tokens(NamedTuple):
    ids: npt.NDArray[np.int32]
    counts: npt.NDArray[np.bool_]

    def part(self, start: int, end: int) -> "Tokens":
        """Nothing predicts its first token."""
        counts = self.counts[start:end].copy()
        counts[0] = False
        return Tokens(self.ids[start:end], counts)


def load_tokenizer(name: str, revision: str | None = None) -> transformers.PreTrainedTokenizerBase:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as failure:
        raise Error(f"cannot load the tokenizer of {name!r}: {summary_of(failure)}", Code.ACCESS_FAILED) from failure
    # Without its files, transformers builds one that has only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise Error(f"{name!r} has no tokenizer", Code.ACCESS_FAILED)
    return tokenizer


class Encoder:
    def __init__(self, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        # The positions of the examples with an answer that the template has changed, as by dropping its thoughts.
        self.changed: list[str] = []

    def encode(self, example: Example) -> Tokens:
        try:
            if example.messages and self._tokenizer.chat_template:
                tokens = self._conversation(example)
            elif example.plain:
                tokens = self._plain(*example.plain)
            else:
                raise ValueError(
                    "it is a chat, and the model has no chat template; choose one that has, often named Instruct"
                )
        except ValueError as failure:
            raise Error(f"{example.position}: {failure}") from None
        return tokens.part(0, len(tokens.ids))

    def ignores_tools(self, example: Example) -> bool:
        return self._render(example.messages, example.tools) == self._render(example.messages, None)

    def end_of_turn(self) -> list[int]:
        """The token that the template ends an answer with, if it has one."""
        chat = [{"role": "user", "content": "a"}, {"role": ASSISTANT, "content": "b"}]
        tokens = self._conversation(Example("", chat * 2))
        last_of_turns = tokens.ids[tokens.counts & ~np.append(tokens.counts[1:], False)]
        return [int(token) for token in last_of_turns if token in self._added]

    def _split(self, text: str, *, adds_special: bool) -> tuple[npt.NDArray[np.int32], Any, Any]:
        """The tokens, and where each starts and ends in the text."""
        encoded = self._tokenizer(text, add_special_tokens=adds_special, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise ValueError(
                "the model's tokenizer cannot say where its tokens lie in a text; it needs a tokenizer.json"
            )
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        return np.array(encoded["input_ids"], np.int32), starts, ends

    def _plain(self, prompt: str, completion: str) -> Tokens:
        start, end = self._tokenizer.bos_token, self._tokenizer.eos_token_id
        text = prompt + completion
        ids, _, ends = self._split(text, adds_special=not (start and text.startswith(start)))
        counts = ends > len(prompt)
        if end is not None and end not in ids[-1:]:
            ids, counts = np.append(ids, np.int32(end)), np.append(counts, True)
        counts[-1] = True
        return Tokens(ids, counts)

    def _render(self, messages: Sequence[Message], tools: Any, *, asks: bool = False) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=asks))
        # A template is a program, and may raise anything.
        except Exception as failure:
            raise ValueError(f"the model's chat template refuses it: {summary_of(failure)}") from None

    def _conversation(self, example: Example) -> Tokens:
        text = self._render(example.messages, example.tools)
        ids, starts, ends = self._split(text, adds_special=False)
        counts = np.zeros(len(ids), np.bool_)
        answers = [at for at, each in enumerate(example.messages) if is_answer(each) and at >= example.first_counted]
        for number in answers:
            start, end = self._turn_in(text, example, number)
            inside = np.flatnonzero((ends > start) & (starts < end))
            if self._drops_tool_calls(text, example, number):
                raise ValueError(f"the model's chat template leaves out the tool calls of message {number + 1}")
            if not len(inside):
                raise ValueError(f"the model's chat template leaves out message {number + 1}")
            stop = self._through_end_token(text, ids, starts, ends, inside[-1], end)
            counts[inside[0] : stop] = True
        if any(example.messages[number]["content"].strip() not in text for number in answers):
            self.changed.append(example.position)

        # Some templates leave it to the next turn to end an answer.
        is_unended = answers[-1] == len(example.messages) - 1 and ids[stop - 1] not in self._added
        if is_unended and self._tokenizer.eos_token_id is not None:
            return Tokens(np.append(ids[:stop], np.int32(self._tokenizer.eos_token_id)), np.append(counts[:stop], True))
        return Tokens(ids, counts)

    def _drops_tool_calls(self, text: str, example: Example, number: int) -> bool:
        without = list(example.messages)
        without[number] = {name: each for name, each in without[number].items() if name != "tool_calls"}
        with contextlib.suppress(ValueError):
            return "tool_calls" in example.messages[number] and self._render(without, example.tools) == text
        return False

    def _turn_in(self, text: str, example: Example, number: int) -> tuple[int, int]:
        """From where the model would begin to write, up to what the template puts after every answer."""
        marked = list(example.messages)
        marked[number] = {"role": ASSISTANT, "content": _MARKER}
        before, found, after = self._render(marked, example.tools).partition(_MARKER)
        if not found:
            return 0, 0
        start = _shared_length(before, text)
        end = len(text) - _shared_length(after[::-1], text[start:][::-1])
        asking = self._render(example.messages[:number], example.tools, asks=True) if number else ""
        # A template with no prompt for an answer would have the turn's header count.
        has_prompt = bool(asking) and asking != self._render(example.messages[:number], example.tools)
        return (min(start, len(asking)) if has_prompt and start < end and text.startswith(asking) else start), end

    def _through_end_token(self, text: str, ids: Any, starts: Any, ends: Any, last: int, end: int) -> int:
        """The position after a turn's end token: the next one, white space aside, if that is an added token."""
        if ids[last] in self._added and ends[last] > end:
            return last + 1
        for position in range(last + 1, len(ids)):
            if text[starts[position] : ends[position]].strip():
                closing = list(itertools.takewhile(self._added.__contains__, ids[position:]))
                # Other added tokens may come before the tokenizer's own end token.
                own = self._tokenizer.eos_token_id
                return position + 1 + (closing.index(own) if own in closing else 0) if closing else last + 1
        return last + 1


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
