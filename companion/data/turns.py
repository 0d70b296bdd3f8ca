"""The many ways to write a conversation, as one: a list of turns, as in `messages.py`."""

import json
import re
from contextlib import suppress
from typing import Any

from companion.data.records import BadRecord, Conversation, plain_key, shown, text_of
from companion.tokenizer.messages import ROLES, Message

ROLE_NAMES = {
    "system": ["system", "developer"],
    "user": ["user", "human", "prompter"],
    "assistant": ["assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"],
    "tool": ["tool", "function", "observation", "ipython", "function_response"],
}
ROLE_OF = {name: role for role, names in ROLE_NAMES.items() for name in names}
ROLE_KEYS, CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text", "parts")
TEXT_KEYS = ("text", "value", "content")  # of one part of a content
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TRAIN_KEYS = ("weight", "train", "training", "loss_mask", "loss")  # 0 or false: only context


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_turn(value: Any) -> bool:
    fields = _fields(value)
    return plain_key(str(_first(fields, ROLE_KEYS))) in ROLE_OF and any(
        key in fields for key in (*CONTENT_KEYS, "tool_calls")
    )


def read_turns(value: Any, name: str) -> Conversation:
    if isinstance(value, str) and is_transcript(value):
        return read_transcript(text_of(value, name))
    if not isinstance(value := from_cell(value), list) or not value:
        raise BadRecord(f'"{shown(name)}" must be a list of one or more turns.')
    turns = []
    for number, item in enumerate(value, 1):
        try:
            turns.append(_turn(_fields(item)))
        except BadRecord as error:
            raise BadRecord(f"in turn {number}, {error}") from None
    return turns


def is_transcript(text: str) -> bool:
    return bool(re.match(r"\s*Human:", text)) and "\nAssistant:" in text


def read_transcript(text: str) -> Conversation:
    """`Human: ...` and `Assistant: ...`, as in Anthropic's pairs and Belle's long chats."""
    gap = "\n\n" if "\n\nAssistant:" in text else "\n"
    _, *parts = re.split(rf"(?:\A\s*|{gap})(Human|Assistant):", text)
    speakers, contents = parts[::2], parts[1::2]
    return [turn(ROLE_OF[s.lower()], c.strip()) for s, c in zip(speakers, contents, strict=True)]


def with_system(turns: Conversation, system: str, tools: Any) -> Conversation:
    """Put a row's own `system` and `tools` into its conversation."""
    if system and turns and turns[0]["role"] == "system":
        both = dict.fromkeys([system, turns[0]["content"]])
        turns = [{**turns[0], "content": "\n\n".join(both)}, *turns[1:]]
    elif system:
        turns = [turn("system", system), *turns]
    if turns and (tools := from_cell(tools)):
        listed = [from_cell(tool) for tool in (tools if isinstance(tools, list) else [tools])]
        if not all(isinstance(tool, dict) for tool in listed):  # they are described in words
            return with_system(turns, f"<tools>{_as_json(tools)}</tools>", None)
        turns = [{**turns[0], "tools": json.loads(_as_json(listed))}, *turns[1:]]
    return turns


def is_false(value: Any) -> bool:
    """As JSON has it, or as a table does."""
    return str(value).strip().lower() == "false"


def from_cell(value: Any) -> Any:
    """A table has to hold a list or an object as JSON inside a cell."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _fields(value: Any) -> dict[str, Any]:
    return {plain_key(k): v for k, v in value.items()} if isinstance(value, dict) else {}


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _turn(fields: dict[str, Any]) -> Message:
    speaker, content = _first(fields, ROLE_KEYS), _first(fields, CONTENT_KEYS)
    if not (role := ROLE_OF.get(plain_key(str(speaker)))):
        raise BadRecord(f'"role" must be one of {", ".join(ROLES)}, not {shown(speaker)}.')
    calls = from_cell(fields.get("tool_calls") or fields.get("function_call") or [])
    calls = [*calls] if isinstance(calls, list) else [calls]
    if speaker == "function_call":
        content, calls = None, [from_cell(content)]
    reasoning = _first(fields, REASONING_KEYS) or ""
    if role == "assistant" and isinstance(content, list):  # these can be among its parts
        calls += [part for part in content if _fields(part).get("type") == "tool_use"]
        thoughts = [part for part in content if _fields(part).get("type") in REASONING_KEYS]
        content = [part for part in content if part not in calls and part not in thoughts]
        reasoning = reasoning or [
            _first(_fields(p), (*REASONING_KEYS, *TEXT_KEYS)) for p in thoughts
        ]

    text = "" if content is None and (calls or reasoning) else _content(content, role)
    message = {"role": role, "content": text} | _names(fields, role)
    if reasoning:
        message["reasoning_content"] = _content(reasoning, role)
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    marks = [fields.get(key) for key in TRAIN_KEYS]
    if role == "assistant" and any(is_false(mark) or mark in (0, "0") for mark in marks):
        return message | {"train": False}
    return message


def _names(fields: dict[str, Any], role: str) -> dict[str, Any]:
    """A template may need these to match a tool's reply with its call."""
    keys = ("name", "tool_call_id") if role == "tool" else ()
    return {key: text_of(fields[key], key) for key in keys if fields.get(key)}


def _content(content: Any, role: str) -> str:
    parts = isinstance(content, list) and all(
        isinstance(part, str) or {"type", "text"} & set(_fields(part)) for part in content
    )
    if role == "tool" and isinstance(content, dict | list) and not parts:
        return _as_json(content)
    if not parts:
        return text_of(content, "content")
    text = ""
    for piece in map(_part, content):
        text += "\n" * bool(text[-1:].strip() and piece[:1].strip()) + piece
    return text


def _part(part: Any) -> str:
    fields = _fields(part)
    kind = str(fields.get("type") or "text")
    if kind == "tool_result":
        return _content(fields.get("content"), "tool")
    if isinstance(part, str):
        return text_of(part, "text")
    text = _first(fields, TEXT_KEYS if kind.endswith("text") else ("text",))
    if text is None:
        raise BadRecord(f"the content has a part of type {shown(kind)}, and not text.")
    return text_of(text, "text")


def _call(call: Any) -> dict[str, Any]:
    fields = _fields(_fields(call).get("function") or call)
    if not fields.get("name"):
        raise BadRecord(f'a tool call needs a "name", and this is {shown(call)}.')
    arguments = from_cell(_first(fields, ("arguments", "input", "parameters")) or {})
    function = {
        "name": text_of(fields["name"], "name"),
        "arguments": json.loads(_as_json(arguments)),
    }
    known_as = {"id": text_of(_fields(call)["id"], "id")} if _fields(call).get("id") else {}
    return {"type": "function", **known_as, "function": function}


def _as_json(value: Any) -> str:
    return text_of(json.dumps(value, ensure_ascii=False, default=str), "tools")
