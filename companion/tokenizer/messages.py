"""A turn of a conversation, with the keys that Transformers' chat templates read.

role, content         always there
reasoning_content     what the assistant thought before it answered
tool_calls            [{"type": "function", "function": {"name": ..., "arguments": {...}}}]
name, tool_call_id    which call a tool's turn answers

Two keys are ours. `train` is False on an answer that is only context. `tools`, on the first turn,
lists the tools of the whole conversation.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import Any

Message = Mapping[str, Any]

ROLES = ("system", "user", "assistant", "tool")
EXTRAS = ("reasoning_content", "tool_calls", "tools")  # not every template has a place for these
THINK_TAG = re.compile("(</?think>)")
SAMPLE_ID = "call00001"  # of a made-up tool call. Mistral's template wants nine characters


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("train", True)


def as_context(messages: Sequence[Message]) -> list[Message]:
    """The same turns, with no answer to be trained."""
    return [{**m, "train": False} if m["role"] == "assistant" else m for m in messages]


def without_tools(message: Message) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != "tools"}


def spelled_out(messages: Sequence[Message], extras: Collection[str] = EXTRAS) -> list[Message]:
    """The same conversation, with these extras written into the text of its turns."""
    turns: list[Message] = []
    for message in messages:
        turn = dict(message)
        if "tool_calls" in extras and "tool_calls" in turn:
            calls = [_tagged("tool_call", call["function"]) for call in turn.pop("tool_calls")]
            turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        if "reasoning_content" in extras and "reasoning_content" in turn:
            turn["content"] = f"<think>{turn.pop('reasoning_content')}</think>{turn['content']}"
        if "tools" in extras and "tools" in turn:
            listing = _tagged("tools", turn.pop("tools"))
            if turn["role"] == "system":
                turn["content"] += f"\n\n{listing}"
            else:
                turns.append({"role": "system", "content": listing})
        turns.append(turn)
    return turns


def texts_of(message: Message) -> list[tuple[str, str]]:
    """Each text of a turn that a template must not lose, as what it is and the text itself."""
    texts = [(f"{message['role']} text", part) for part in _stretches(message["content"])]
    texts += [("reasoning", part) for part in _stretches(message.get("reasoning_content", ""))]
    texts += [("tool call", call["function"]["name"]) for call in message.get("tool_calls", [])]
    texts += [("tools", t.get("function", t).get("name")) for t in message.get("tools", [])]
    return [(what, text) for what, text in texts if isinstance(text, str)]


def outline(messages: Sequence[Message]) -> list[Message]:
    """A conversation of the same shape, in which each piece of text is replaced by a unique word.

    Real text can be so short, or so repeated, that it seems to be there when it has been lost.
    """
    marks = (f"mark{number}z" for number in count())

    def marked(text: str) -> str:
        parts = THINK_TAG.split(text)
        return "".join(next(marks) if _stretches(part) else part for part in parts)

    turns: list[Message] = []
    for message in messages:
        turn = {key: message[key] for key in ("role", "train") if key in message}
        turn |= {k: marked(message[k]) for k in ("content", "reasoning_content") if k in message}
        turn |= {key: SAMPLE_ID for key in ("name", "tool_call_id") if key in message}
        if "tool_calls" in message:
            turn["tool_calls"] = [sample_call(next(marks)) for _ in message["tool_calls"]]
        if "tools" in message:
            turn["tools"] = [sample_tool(next(marks))]
        turns.append(turn)
    return turns


def sample_call(name: str) -> dict[str, Any]:
    return {"type": "function", "id": SAMPLE_ID, "function": {"name": name, "arguments": {"x": 1}}}


def sample_tool(name: str) -> dict[str, Any]:
    x = {"type": "integer", "description": "A number."}
    parameters = {"type": "object", "properties": {"x": x}, "required": ["x"]}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def _stretches(text: str) -> list[str]:
    """What lies between the think tags. A template may trim the white space at its ends."""
    return [part.strip() for part in THINK_TAG.split(text)[::2] if part.strip()]


def _tagged(tag: str, value: Any) -> str:
    return f"<{tag}>{json.dumps(value, ensure_ascii=False, default=str)}</{tag}>"
