"""From a batch of records to the arrays that a shard holds: see `packed.py`.

`room` is how many tokens are still wanted. The conversation or pair that reaches it is kept whole.
`origins` has a line for each text or row: its record's place in the batch, and its tokens.
"""

import json
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from companion.data.records import (
    Conversation,
    Preference,
    Record,
    Text,
    as_conversation,
    as_text,
    up_to,
)
from companion.data.rows import BadRecord
from companion.errors import CompanionError
from companion.tokenizer import Tokenizer
from companion.tokenizer.chat import Encoded
from companion.tokenizer.messages import as_context, is_trained

Arrays = dict[str, np.ndarray]  # what one batch adds to each of a shard's files

CHUNK_CHARACTERS = 2**17
CHUNKS_AT_ONCE = 2 + (os.cpu_count() or 1) // 4  # a chunk can be as few as four pieces
OFF = ("", "0", "f", "false", "n", "no", "off")  # as `tokenizers` itself reads its variable
EXTRA_NAMES = {"reasoning_content": "reasoning", "tool_calls": "tool calls", "tools": "tools"}


def check_record(tokenizer: Tokenizer, chat: bool, form: str | None, record: Record) -> list[str]:
    """Can the model's chat template take it? This is a `Check`, once given the first three."""
    encoder = tokenizer._chat
    if isinstance(record, Text):
        if record.starts and encoder.template.wrote(record.text):
            raise BadRecord(
                "this text is a conversation that is already in the model's chat template, and "
                "its control tokens would be trained as plain characters. Give the turns "
                'themselves, as {"messages": [{"role": ..., "content": ...}]}.'
            )
        return []
    if not chat or (form == "pairs" and not isinstance(record, Preference)):
        return []
    try:
        if form == "prompts":
            encoder.prompt(_task(record)[0])
            rows = [1]
        elif isinstance(record, Preference) and form == "pairs":
            rows = list(map(encoder.check, _halves(record)))
        else:
            rows = [encoder.check(as_conversation(record))]
    except CompanionError as error:
        raise BadRecord(f"t{str(error)[1:]}") from None
    if form == "pairs" and max(rows) > 1:
        raise BadRecord("the model's chat template loses some text of an answer of several turns.")
    turns = as_conversation(record)
    remarks = [
        f"{EXTRA_NAMES[extra]}, for which the chat template has no place but in the text"
        for extra in encoder.template.lacks
        if any(extra in turn for turn in turns)
    ]
    apart = "a row for each answer, since as one row the chat template would lose some text"
    return remarks + [apart] * (max(rows) > 1)


def encode_texts(batch: Iterable[Record], tokenizer: Tokenizer, room: int | None) -> Arrays:
    """`tokenizers` works without Python's lock. So while it encodes one chunk on every core, we
    read the next chunk, and collect the ids of the one before."""
    encode, chunks = partial(_encode_chunk, tokenizer), _chunks(batch)
    if os.environ.get("TOKENIZERS_PARALLELISM", "true").lower() in OFF:
        encoded = list(map(encode, chunks))
    else:
        with ThreadPoolExecutor(CHUNKS_AT_ONCE) as pool:
            encoded = list(pool.map(encode, chunks))
    tokens = np.frombuffer(b"".join(tokens for tokens, _ in encoded), np.uintc)[:room]
    ends = np.cumsum([0, *(length for _, lengths in encoded for length in lengths)])
    lengths = np.diff(ends.clip(max=len(tokens)))
    origins = np.stack([np.arange(len(lengths)), lengths], axis=1)
    return {"tokens": tokens, "origins": origins[lengths > 0]}


def _chunks(batch: Iterable[Record]) -> Iterator[list[Text]]:
    records = iter(batch)
    while chunk := list(up_to(CHUNK_CHARACTERS, records)):
        yield list(map(as_text, chunk))


def _encode_chunk(tokenizer: Tokenizer, pieces: list[Text]) -> tuple[bytes, list[int]]:
    encoded = tokenizer.encode_batch([piece.to_encode(tokenizer) for piece in pieces])
    tokens = array("I")  # it takes in a list four times as fast as NumPy does
    lengths = []
    for piece, ids in zip(pieces, encoded, strict=True):
        before = len(tokens)
        if piece.text or not (piece.starts and piece.ends):  # an empty document is left out
            tokens.fromlist(tokenizer.prefix_ids * piece.starts)
            tokens.fromlist(ids)
            tokens.fromlist([tokenizer.eos_id] * piece.ends)
        lengths.append(len(tokens) - before)
    return tokens.tobytes(), lengths


def encode_chats(batch: Iterable[Record], tokenizer: Tokenizer, room: int | None) -> Arrays:
    chats = {i: as_conversation(r) for i, r in enumerate(batch) if not isinstance(r, Text)}
    return _as_rows(zip(chats, tokenizer.encode_chat_rows([*chats.values()]), strict=True), room)


def encode_pairs(batch: Iterable[Record], tokenizer: Tokenizer, room: int | None) -> Arrays:
    """Two rows for each pair."""
    pairs = {i: record for i, record in enumerate(batch) if isinstance(record, Preference)}
    rows = tokenizer.encode_chat_batch([half for pair in pairs.values() for half in _halves(pair)])
    return _as_rows(((i, rows[2 * n : 2 * n + 2]) for n, i in enumerate(pairs)), room)


def _halves(pair: Preference) -> list[Conversation]:
    """The prompt's own answers are in both, so neither trains on them."""
    return [as_context(pair.prompt) + half for half in (pair.chosen, pair.rejected)]


def encode_prompts(batch: Iterable[Record], tokenizer: Tokenizer, room: int | None) -> Arrays:
    """A row ends where the reply is to start. Its text is kept too, for the reward to read."""
    tasks = {i: task for i, task in enumerate(map(_task, batch)) if task[0]}
    rows = ((i, [tokenizer.encode_chat(task[0], True)]) for i, task in tasks.items())
    arrays = _as_rows(rows, room)
    arrays["mask"][:] = 0
    arrays["rows"][:, 1] = arrays["rows"][:, 0]
    lines = "".join(json.dumps(tasks[i]) + "\n" for i in arrays["origins"][:, 0])
    return arrays | {"tasks": np.frombuffer(lines.encode(), "u1")}


def _task(record: Record) -> tuple[Conversation, str | None]:
    """The turns to reply to, and the reply that the data gives, if it gives a good one."""
    if isinstance(record, Text):
        whole = record.starts and record.ends and record.text.strip()
        return [{"role": "user", "content": record.text}] if whole else [], None
    turns = as_conversation(record)
    if turns and turns[-1]["role"] == "assistant":
        return turns[:-1], turns[-1]["content"] if is_trained(turns[-1]) else None
    return turns, None


def _as_rows(records: Iterable[tuple[int, Sequence[Encoded]]], room: int | None) -> Arrays:
    tokens: list[int] = []
    masks: list[bool] = []
    rows, origins = [], []
    for place, record in records:
        if room is not None and len(tokens) >= room:
            break
        for ids, mask in record:
            tokens += ids
            masks += mask
            rows.append((len(ids), mask.index(True) if any(mask) else -1))
            origins.append((place, len(ids)))
    return {
        "tokens": np.array(tokens),
        "mask": np.array(masks, "u1"),
        "rows": np.array(rows, "<i8").reshape(-1, 2),
        "origins": np.array(origins, int).reshape(-1, 2),
    }
