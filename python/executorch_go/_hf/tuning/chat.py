"""`executorch-go chat`."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

import peft
import torch
import transformers

from executorch_go._errors import Error
from executorch_go._hf.models import architecture
from executorch_go._hf.tuning import adapter
from executorch_go._hf.tuning.examples import ASSISTANT, Message
from executorch_go._text import printable_lines, summary_of


def chat(args: argparse.Namespace) -> None:
    model = adapter.load_model(args.adapter, args.base, args.dtype)
    speaker = _Speaker(model, adapter.tokenizer_of(args.adapter, model), args)
    messages: list[Message] = [{"role": "system", "content": args.system}] if args.system else []
    with model.disable_adapter() if args.no_adapter else contextlib.nullcontext():
        for question in _questions() if args.prompt is None else [args.prompt]:
            messages.append({"role": "user", "content": question})
            messages.append({"role": ASSISTANT, "content": speaker.answer(messages)})


def _questions() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        print("Type a message, or Ctrl-D to end.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_typed else "").strip("\ufeff\r \t"):
                yield line


class _Streamer(transformers.TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: transformers.PreTrainedTokenizerBase, ends: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._ends = ends

    def put(self, value: torch.Tensor) -> None:
        # An end token need not be marked as special.
        if self.next_tokens_are_prompt or value.item() not in self._ends:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable_lines(text), end="\n" if stream_end else "", flush=True)


class _Speaker:
    def __init__(
        self, model: peft.PeftModel, tokenizer: transformers.PreTrainedTokenizerBase, args: argparse.Namespace
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._most_new = args.max_new_tokens
        self._sampling = (
            {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
        )
        self._ends = adapter.end_tokens(model, tokenizer)

    def answer(self, messages: list[Message]) -> str:
        prompt = self._prompt(messages)
        room = architecture.longest_row(self._model.get_base_model()) - prompt.shape[1]
        if room < 1:
            raise Error(f"the conversation has {prompt.shape[1]} tokens, and the model has no room to answer")
        most = min(room, self._most_new)
        reply = self._model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=most,
            eos_token_id=self._ends or None,
            streamer=_Streamer(self._tokenizer, self._ends),
            **self._sampling,
        )[0, prompt.shape[1] :].tolist()
        if reply[-1] in self._ends:
            reply.pop()
        else:
            print(f"(The answer was stopped after {most} tokens.)", file=sys.stderr)
        return str(self._tokenizer.decode(reply, skip_special_tokens=True))

    def _prompt(self, messages: list[Message]) -> torch.Tensor:
        """A model with no chat template goes on with the last message, as it was trained to."""
        try:
            if self._tokenizer.chat_template:
                ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            else:
                ids = self._tokenizer(messages[-1]["content"])["input_ids"]
        except Exception as failure:
            raise Error(f"the tokenizer refuses the conversation: {summary_of(failure)}") from None
        if not ids:
            raise Error("the prompt is empty")
        return torch.tensor([ids])
