"""What data is made of.

A file holds *rows*, in whatever shape its author chose. Each row becomes a *record*, which is one
of three things: a text, a conversation or a preference pair.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from companion.tokenizer import Tokenizer
from companion.tokenizer.chat import END_OF_TEXT
from companion.tokenizer.messages import Message, is_trained, spelled_out, without_tools

MOST_CHARACTERS = 64_000_000  # in one record
TOO_LARGE = f"this record has more than {MOST_CHARACTERS:,} characters, which is the limit."
SEPARATORS = {"marker": re.escape(END_OF_TEXT), "paragraph": r"\n[ \t]*\n", "line": r"\n"}
PIECE = 2**15  # characters: a longer document is handed on in pieces of about this size


@dataclass(frozen=True)
class Text:
    """A document, or one piece of a document too long to hold in memory."""

    text: str
    starts: bool = True
    ends: bool = True
    # The text of the conversation that the same row holds, so that both are held out together.
    as_conversation: str | None = field(default=None, compare=False)

    def to_encode(self, tokenizer: Tokenizer) -> str:
        """The text, without the space at the start of a later piece if the tokenizer adds one."""
        if tokenizer.adds_space and not self.starts:
            return self.text.removeprefix(" ")
        return self.text


Conversation = list[Message]


@dataclass(frozen=True)
class Preference:
    """Two ways for a conversation to go on. Each starts with the assistant's turn."""

    prompt: Conversation
    chosen: Conversation
    rejected: Conversation


Record = Text | Conversation | Preference


def as_conversation(record: Conversation | Preference) -> Conversation:
    """The conversation itself, or a pair's prompt with its chosen answer."""
    return record.prompt + record.chosen if isinstance(record, Preference) else record


def as_text(record: Record) -> Text:
    """A record as a document: its turns, one to a line, without answers that are not trained."""
    if isinstance(record, Text):
        return record
    turns = spelled_out(as_conversation(record))
    return Text("\n".join(t["content"] for t in turns if t["role"] != "assistant" or is_trained(t)))


def up_to(characters: int, records: Iterator[Record]) -> Iterator[Record]:
    """The next records, as far as the one that reaches so many characters, and not one more."""
    for record in records:
        yield record
        characters -= len(as_text(record).text) + 1
        if characters <= 0:
            return


def canonical(record: Record) -> dict[str, Any]:
    """The record as `data convert` writes it. Reading that gives the same record back."""
    if isinstance(record, Text):
        return {"text": record.text}
    turns = record.prompt if isinstance(record, Preference) else record
    tools = {"tools": turns[0]["tools"]} if turns and "tools" in turns[0] else {}
    turns = list(map(without_tools, turns))
    if not isinstance(record, Preference):
        return {"messages": turns} | tools
    halves: dict[str, Any] = {"chosen": record.chosen, "rejected": record.rejected}
    if all(len(half) == 1 and len(half[0]) == 2 for half in halves.values()):  # only their text
        halves = {name: half[0]["content"] for name, half in halves.items()}
    return {"prompt": turns} | halves | tools


class BadRecord(Exception):
    """What is wrong with a row. The code that catches it adds the file and the line."""


class Row(NamedTuple):
    place: str  # "line 3"
    value: Any  # or a BadRecord, so that a reader can report one and go on


class UnderUnknownHeader(dict[str, str]):
    """A row of a table whose first line we took for a header, though it may be a record."""


def plain_key(key: str) -> str:
    """`System Prompt` as `system_prompt`."""
    return "_".join(key.casefold().replace("-", " ").split())


def with_plain_keys(value: Any) -> dict[str, Any]:
    """A dict with each key as `plain_key` spells it. Anything else gives an empty dict."""
    items = value.items() if isinstance(value, Mapping) else ()
    return {plain_key(str(key)): item for key, item in items}


def listed(keys: Iterable[str]) -> str:
    """The first 30 keys, for a message."""
    return ", ".join(map(shown, list(keys)[:30]))


def shown(value: Any, most: int = 40) -> str:
    """A user's value in a message: short, and with nothing that a terminal would obey."""
    text = "null" if value is None else str(value)
    text = text if len(text) <= most else text[:most] + "…"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def text_of(value: Any, name: str) -> str:
    """The value of the key `name` as a string. Raises BadRecord if it is no text or number."""
    if isinstance(value, int | float):  # an answer such as 42 or true
        return str(value).lower() if isinstance(value, bool) else str(value)
    if not isinstance(value, str):
        raise BadRecord(f'"{shown(name)}" must be a string, not {shown(value)}.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(
            f'"{shown(name)}" holds half of a character, {value[error.start]!a}. Remove it.'
        ) from None
    return value


def split_documents(blocks: Iterable[str], mode: str) -> Iterator[Text]:
    """Cut a stream of text at the separator that `mode` names, holding little of it in memory.

    A document loses the line breaks at its two ends. With mode `none`, nothing is lost.
    """
    separator = SEPARATORS.get(mode)
    edges = "\n" if separator else ""
    rest, starts = "", True

    def finish(text: str) -> Iterator[Text]:
        if text.strip() or not starts:
            yield Text((text.lstrip(edges) if starts else text).rstrip(edges), starts, ends=True)

    for block in blocks:
        rest += block
        if separator:
            *whole, rest = re.split(separator, rest)
            for text in whole:
                yield from finish(text)
                starts = True
        while len(rest) > 2 * PIECE:
            cut = _between_words(rest)
            yield Text(rest[:cut].lstrip(edges) if starts else rest[:cut], starts, ends=False)
            rest, starts = rest[cut:], False
    yield from finish(rest)


def _between_words(text: str) -> int:
    """Where to cut so that the two halves get the tokens that the whole would have got."""
    for boundary in (r"(?<=\S) ", r"(?<=\S)\s"):
        if found := re.compile(boundary).search(text, PIECE // 2, PIECE):
            return found.start()
    return PIECE
