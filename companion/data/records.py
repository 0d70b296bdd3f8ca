"""The three things that data can hold: text, conversations and preference pairs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from companion.tokenizer import Tokenizer
from companion.tokenizer.messages import Message, is_trained, spelled_out, without_tools


@dataclass(frozen=True)
class Text:
    """A document, or one piece of a document too long to hold in memory."""

    text: str
    starts: bool = True
    ends: bool = True
    # Where the same row also holds a conversation, that as text. It ties the two forms together.
    as_conversation: str | None = field(default=None, compare=False)

    def to_encode(self, tokenizer: Tokenizer) -> str:
        """A later piece begins with a space, which some tokenizers would double."""
        return (
            self.text.removeprefix(" ") if tokenizer.adds_space and not self.starts else self.text
        )


Conversation = list[Message]


@dataclass(frozen=True)
class Preference:
    """Two ways for a conversation to go on. Each starts with the assistant's turn."""

    prompt: Conversation
    chosen: Conversation
    rejected: Conversation


Record = Text | Conversation | Preference


def as_conversation(record: Conversation | Preference) -> Conversation:
    """To learn from a pair without comparing its halves, keep the better one."""
    return record.prompt + record.chosen if isinstance(record, Preference) else record


def as_text(record: Record) -> Text:
    """A conversation as a document: its turns, one to a line, but for answers not to be trained."""
    if isinstance(record, Text):
        return record
    turns = spelled_out(as_conversation(record))
    return Text("\n".join(t["content"] for t in turns if t["role"] != "assistant" or is_trained(t)))


def up_to(characters: int, records: Iterator[Record]) -> Iterator[Record]:
    """The next records, as far as the one that reaches so many characters, and not one more."""
    for record in records:
        yield record
        if (characters := characters - len(as_text(record).text) - 1) <= 0:
            return


def canonical(record: Record) -> dict[str, Any]:
    """The one way in which we write each kind. Reading it gives the same record back."""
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
