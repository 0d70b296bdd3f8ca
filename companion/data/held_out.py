"""Which records are held out, where a recipe names no `data.val`.

A record's own text decides, through a hash: its key. So copies of a record fall on one side, every
file gives its share, and the tokenizer, pretraining and fine-tuning all leave the same ones alone.
"""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from companion.data.records import Record, Text, as_text

ONE_IN = 20
MOST = 2048  # documents, and as many conversations
FEWEST = 10  # conversations. Fewer are too few to share
DOCUMENT, PIECE, CONVERSATION = range(3)  # a piece is a part of a long document
# What is kept of each record. `part` numbers the files of the source.
ENTRY = np.dtype([("key", "<u8"), ("tokens", "<u8"), ("part", "<u4"), ("kind", "<u4")])
# Text that comes in few records gives a stretch of each. It stops short of the document's end, so
# that the model still sees how one ends.
STRETCH = (0.90, 0.95)


def entry_for(record: Record, part: int, tokens: int = 0) -> tuple[int, int, int, int]:
    text, kind = as_text(record).text, CONVERSATION
    if isinstance(record, Text) and record.as_conversation is not None:
        text = record.as_conversation
    elif isinstance(record, Text):
        kind = DOCUMENT if record.starts and record.ends else PIECE
    return key_of(text), tokens, part, kind


def key_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.strip().encode(), digest_size=8).digest())


def choose(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two masks: the entries that are held out whole, and those that give their `STRETCH`."""
    keys, kinds = entries["key"], entries["kind"]
    luck = keys / 2.0**64  # from 0 to 1
    is_chat = kinds == CONVERSATION
    for among in (is_chat, ~is_chat):  # a large corpus gives a smaller share
        luck[among] *= max(1, len(np.unique(keys[among])) / (MOST * ONE_IN))

    whole = np.zeros(len(entries), bool)
    divisible = ~is_chat
    for kind, fewest in ((CONVERSATION, FEWEST), (DOCUMENT, ONE_IN)):
        for group in _groups(entries, kind, fewest):
            whole[group] = luck[group] < 1 / ONE_IN
            whole[group[luck[group].argmin()]] = True  # so that each gives at least one
            divisible[group] = False
    whole = np.isin(keys, keys[whole])
    return whole, divisible & ~whole & (luck < 1)


def _groups(entries: np.ndarray, kind: int, fewest: int) -> Iterator[np.ndarray]:
    """The entries of each file that has enough of this kind, and then of the others together."""
    places = np.flatnonzero(entries["kind"] == kind)
    small = [places[:0]]
    for group in np.split(places, np.flatnonzero(np.diff(entries["part"][places])) + 1):
        if len(np.unique(entries["key"][group])) >= fewest:
            yield group
        else:
            small.append(group)
    pooled = np.concatenate(small)
    if len(np.unique(entries["key"][pooled])) >= fewest:
        yield pooled


def for_a_tokenizer(sample: Iterable[tuple[int, Record, str]]) -> Iterator[str]:
    """A sample's texts, without any that training could hold out. Each comes with its part."""
    found = [(entry_for(record, part), text) for part, record, text in sample]
    entries = np.array([entry for entry, _ in found], ENTRY)
    whole, divided = choose(entries)
    if len(found) >= FEWEST:  # the rest of the data may make a group of what is too few here
        whole |= (entries["key"] / 2.0**64 < 1 / ONE_IN) & (entries["kind"] != PIECE)
    for (_, text), is_whole, is_divided in zip(found, whole, divided, strict=True):
        if not is_whole:
            # The stretch is measured in tokens, which do not exist yet. So leave a wide margin.
            yield text[: round(0.8 * len(text))] if is_divided else text
