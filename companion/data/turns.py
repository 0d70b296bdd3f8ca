"""Read the many ways to write a conversation, into the turns of `tokenizer/messages.py`."""

import json
import re
from contextlib import suppress
from typing import Any

from companion.data.records import (
    BadRecord,
    Conversation,
    plain_key,
    shown,
    text_of,
    with_plain_keys,
)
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
    fields = with_plain_keys(value)
    has_role = plain_key(str(_first(fields, ROLE_KEYS))) in ROLE_OF
    return has_role and any(key in fields for key in (*CONTENT_KEYS, "tool_calls"))


def holds_turns(value: Any) -> bool:
    value = from_cell(value)
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def read_turns(value: Any, name: str) -> Conversation:
    """The conversation in the key `name`, which holds a list of turns or a transcript."""
    if isinstance(value, str) and is_transcript(value):
        return read_transcript(text_of(value, name))
    value = from_cell(value)
    if not isinstance(value, list) or not value:
        raise BadRecord(f'"{shown(name)}" must be a list of one or more turns.')
    turns = []
    for number, item in enumerate(value, 1):
        try:
            turns.append(_read_turn(with_plain_keys(item)))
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
    tools = from_cell(tools)
    if turns and tools:
        listed = [from_cell(tool) for tool in (tools if isinstance(tools, list) else [tools])]
        if not all(isinstance(tool, dict) for tool in listed):  # they are described in words
            return with_system(turns, f"<tools>{_as_json(tools)}</tools>", None)
        turns = [{**turns[0], "tools": json.loads(_as_json(listed))}, *turns[1:]]
    return turns


def is_false(value: Any) -> bool:
    """Whether it is JSON's false, or a table's FALSE."""
    return str(value).strip().lower() == "false"


def from_cell(value: Any) -> Any:
    """The list or object that a string holds as JSON. Any other value comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _read_turn(fields: dict[str, Any]) -> Message:
    speaker, content = _first(fields, ROLE_KEYS), _first(fields, CONTENT_KEYS)
    role = ROLE_OF.get(plain_key(str(speaker)))
    if not role:
        raise BadRecord(f'"role" must be one of {", ".join(ROLES)}, not {shown(speaker)}.')
    calls = from_cell(fields.get("tool_calls") or fields.get("function_call") or [])
    calls = [*calls] if isinstance(calls, list) else [calls]
    if speaker == "function_call":
        content, calls = None, [from_cell(content)]
    reasoning = _first(fields, REASONING_KEYS)
    if role == "assistant" and isinstance(content, list):  # its parts may be calls or reasoning
        parts, content, thoughts = content, [], []
        for part in parts:
            inside = with_plain_keys(part)
            if inside.get("type") == "tool_use":
                calls.append(part)
            elif inside.get("type") in REASONING_KEYS:
                thoughts.append(_first(inside, REASONING_KEYS + TEXT_KEYS))
            else:
                content.append(part)
        reasoning = reasoning or thoughts

    text = "" if content is None and (calls or reasoning) else _text(content, role)
    message: dict[str, Any] = {"role": role, "content": text}
    for key in ("name", "tool_call_id"):  # a template may match a tool's reply to its call by these
        if role == "tool" and fields.get(key):
            message[key] = text_of(fields[key], key)
    if reasoning:
        message["reasoning_content"] = _text(reasoning, role)
    if calls:
        message["tool_calls"] = list(map(_read_call, calls))
    marks = [fields.get(key) for key in TRAIN_KEYS]
    if role == "assistant" and any(is_false(mark) or mark in (0, "0") for mark in marks):
        message["train"] = False
    return message


def _text(content: Any, role: str) -> str:
    """A turn's content as one string. It may be a list of parts or, from a tool, any JSON."""
    if isinstance(content, list) and all(map(_is_part, content)):
        text = ""
        for piece in map(_text_of_part, content):
            would_touch = text[-1:].strip() and piece[:1].strip()
            text += f"\n{piece}" if would_touch else piece
        return text
    if role == "tool" and isinstance(content, dict | list):
        return _as_json(content)
    return text_of(content, "content")


def _is_part(value: Any) -> bool:
    return isinstance(value, str) or not {"type", "text"}.isdisjoint(with_plain_keys(value))


def _text_of_part(part: Any) -> str:
    fields = {"text": part} if isinstance(part, str) else with_plain_keys(part)
    kind = str(fields.get("type") or "text")
    if kind == "tool_result":
        return _text(fields.get("content"), "tool")
    text = _first(fields, TEXT_KEYS if kind.endswith("text") else ("text",))
    if text is None:
        raise BadRecord(f"the content has a part of type {shown(kind)}, and not text.")
    return text_of(text, "text")


def _read_call(call: Any) -> dict[str, Any]:
    """A tool call in OpenAI's form, but with its arguments as an object."""
    outer = with_plain_keys(call)
    fields = with_plain_keys(outer.get("function") or call)
    if not fields.get("name"):
        raise BadRecord(f'a tool call needs a "name", and this is {shown(call)}.')
    name = text_of(fields["name"], "name")
    arguments = from_cell(_first(fields, ("arguments", "input", "parameters")) or {})
    function = {"name": name, "arguments": json.loads(_as_json(arguments))}
    known_as = {"id": text_of(outer["id"], "id")} if outer.get("id") else {}
    return {"type": "function", **known_as, "function": function}


def _as_json(value: Any) -> str:
    return text_of(json.dumps(value, ensure_ascii=False, default=str), "tools")
