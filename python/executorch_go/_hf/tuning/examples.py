"""Says what a record means: a text, or a conversation."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

from executorch_go._errors import Error
from executorch_go._hf.tuning.records import Record
from executorch_go._text import quoted

Message = dict[str, Any]
ASSISTANT = "assistant"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", ASSISTANT, "tool")},
    "human": "user",
    "gpt": ASSISTANT,
    "bot": ASSISTANT,
    "model": ASSISTANT,
    "observation": "tool",
    "ipython": "tool",
}


@dataclasses.dataclass(frozen=True)
class Example:
    position: str
    messages: list[Message] = dataclasses.field(default_factory=list)
    tools: list[Any] | None = None
    # The assistant's turns count from this message on.
    first_counted: int = 0
    # For a model with no chat template, or a record with no messages: what does not count, and then what does.
    plain: tuple[str, str] | None = None


def is_answer(message: Message) -> bool:
    """In OpenAI's files, a weight of 0 marks a turn that must not be learned."""
    return bool(message["role"] == ASSISTANT and message.get("weight") != 0)


def example_of(record: Record) -> Example:
    try:
        fields = _fields_of(record.fields, "a record")
        kinds = [kind for kind in _KINDS if fields.keys() >= set(kind)]
        # Datasets often have a rendering of the rest under "text".
        kinds = [kind for kind in kinds if kind != ("text",)] or kinds
        if len(kinds) > 1:
            raise ValueError(f"it has both {quoted(kinds[0])} and {quoted(kinds[1])}; keep only those to train on")
        if not kinds:
            known = "; ".join(" and ".join(map(repr, kind)) for kind in _KINDS)
            raise ValueError(f"it has {quoted(fields) or 'no fields'}, but needs one of: {known}")
        return _KINDS[kinds[0]](Example(record.position), fields)
    except ValueError as failure:
        raise Error(f"{record.position}: {failure}") from None


def _fields_of(value: object, what: str) -> dict[str, Any]:
    """A table has None or NaN where a record lacks a field."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} must be an object with fields, not {_short(value)}")
    given = [(name.strip().casefold(), each) for name, each in value.items() if each is not None and each == each]
    names = [name for name, _ in given]
    if len(set(names)) < len(names):
        raise ValueError(f"{what} has {max(names, key=names.count)!r} twice, in another letter case")
    return dict(given)


def _short(value: object) -> str:
    return json.dumps(value, default=str)[:60]


def _text(value: object, name: str, *, may_be_empty: bool = False) -> str:
    if isinstance(value, list) and value and all(isinstance(part, Mapping) and "text" in part for part in value):
        value = "".join(_text(part["text"], name, may_be_empty=True) for part in value)
    if not isinstance(value, str | int | float):
        raise ValueError(f"{name!r} must be text, not {_short(value)}")
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if not text.strip() and not may_be_empty:
        raise ValueError(f"{name!r} is empty")
    if text != text.encode(errors="replace").decode():
        raise ValueError(f"{name!r} has half of a surrogate pair, which is no character")
    return text


def _parsed(value: Any, name: str) -> Any:
    """A cell of a table holds a list or an object as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as failure:
        raise ValueError(f"{name!r} is text, and not valid JSON: {failure}") from None


def _list(value: Any, name: str) -> list[Any]:
    listed = _parsed(value or [], name)
    if not isinstance(listed, list):
        raise ValueError(f"{name!r} must be a list, not {_short(listed)}")
    return listed


def _message(value: object, number: int) -> Message:
    fields = _fields_of(value, f"message {number}")
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    if str(role).casefold() == "function_call":
        call = {"type": "function", "function": _parsed(content, f"message {number}")}
        role, content, fields["tool_calls"] = ASSISTANT, None, [call]
    known = _ROLES.get(str(role).strip().casefold())
    if known is None:
        raise ValueError(
            f"message {number} has the role {role!r}, and not one of {quoted(dict.fromkeys(_ROLES.values()))}"
        )
    calls = list(map(_tool_call, _list(fields.pop("tool_calls", None), "tool_calls")))
    if content is None and not calls:
        raise ValueError(f"message {number} has no 'content'")
    text = _text(
        "" if content is None else content, f"message {number}", may_be_empty=known != ASSISTANT or bool(calls)
    )
    return {"role": known, "content": text, **fields, **({"tool_calls": calls} if calls else {})}


def _tool_call(call: Any) -> Any:
    """OpenAI's files have the arguments as text, and templates take an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "arguments" not in function:
        return call
    return {**call, "function": {**function, "arguments": _parsed(function["arguments"], "arguments")}}


def _messages(value: Any, name: str, role: str) -> list[Message]:
    """`role` is that of a plain text."""
    if isinstance(value, list) and not any(isinstance(part, Mapping) and "text" in part for part in value):
        return [_message(each, number) for number, each in enumerate(value, 1)]
    return [{"role": role, "content": _text(value, name)}]


def _conversation(
    example: Example, fields: Mapping[str, Any], before: list[Message], counted: list[Message]
) -> Example:
    system = _text(fields.get("system", ""), "system", may_be_empty=True)
    if system and not any(message["role"] == "system" for message in before + counted):
        before = [{"role": "system", "content": system}, *before]
    if not any(map(is_answer, counted)):
        raise ValueError("it has no turn of the assistant's, so there is nothing to learn from it")
    tools = _list(fields.get("tools"), "tools") or None
    return dataclasses.replace(example, messages=before + counted, tools=tools, first_counted=len(before))


def _chat(example: Example, fields: Mapping[str, Any]) -> Example:
    name = "messages" if "messages" in fields else "conversations"
    messages = [_message(each, number) for number, each in enumerate(_list(fields[name], name), 1)]
    return _conversation(example, fields, [], messages)


def _completion(example: Example, fields: Mapping[str, Any]) -> Example:
    prompt = _messages(fields["prompt"], "prompt", "user")
    completion = _messages(fields["completion"], "completion", ASSISTANT)
    if not isinstance(fields["prompt"], list) and not isinstance(fields["completion"], list):
        example = dataclasses.replace(example, plain=(prompt[0]["content"], completion[0]["content"]))
    return _conversation(example, fields, prompt, completion)


def _alpaca(example: Example, fields: Mapping[str, Any]) -> Example:
    given = _text(fields.get("input", ""), "input", may_be_empty=True)
    question = _text(fields["instruction"], "instruction") + (f"\n\n{given}" if given.strip() else "")
    answer = _text(fields["output"], "output")
    history = _list(fields.get("history"), "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("'history' must be a list of pairs, each a question and its answer")
    turns = [turn for pair in [*history, (question, answer)] for turn in zip(("user", ASSISTANT), pair, strict=True)]
    messages = [{"role": role, "content": _text(text, "history")} for role, text in turns]
    plain = None if history else (f"{question}\n\n", answer)
    return _conversation(dataclasses.replace(example, plain=plain), fields, [], messages)


def _plain_text(example: Example, fields: Mapping[str, Any]) -> Example:
    return dataclasses.replace(example, plain=("", _text(fields["text"], "text")))


_KINDS: dict[tuple[str, ...], Callable[[Example, Mapping[str, Any]], Example]] = {
    ("messages",): _chat,
    ("conversations",): _chat,
    ("prompt", "completion"): _completion,
    ("instruction", "output"): _alpaca,
    ("text",): _plain_text,
}
