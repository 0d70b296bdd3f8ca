"""Tokenize a source once, into shards in the cache. An interrupted job loses one shard at most.

From a batch of records to the arrays that a shard holds: see `packed.py`.

`room` is how many tokens are still wanted. The conversation or pair that reaches it is kept whole.
`origins` has a line for each text or row: its record's place in the batch, and its tokens.
"""

import errno
import json
import os
import shutil
from array import array
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, tee
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from companion.console import note, progress, warn
from companion.data.megatron import MegatronPair
from companion.data.packed import (
    ENTRY,
    FORMAT_VERSION,
    INDEX,
    PIECE,
    Packed,
    entry_for,
    key_of,
    shard_file,
)
from companion.data.records import (
    BadRecord,
    Conversation,
    Preference,
    Record,
    Text,
    as_conversation,
    as_text,
    up_to,
)
from companion.data.sources import Reader, Source
from companion.errors import CompanionError
from companion.files import cache_folder, digest, flush_to_disk, read_json, refuse_newer, write_json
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


READER_VERSION = 2  # raise it when the same file would be packed differently
BATCH_CHARACTERS = 2**20  # what is in memory at once
SHARD_TOKENS = 2**22
MEGATRON_PIECE = 2**16  # tokens
BYTES_PER_TOKEN = 3  # a cautious guess, for the check of free disk
ENCODERS = {None: encode_chats, "pairs": encode_pairs, "prompts": encode_prompts}


def pack(
    source: Source, tokenizer: Tokenizer, chat: bool = False, max_tokens: int | None = None
) -> Packed:
    """Pack the text or, with `chat`, the conversations. The same content is never packed twice."""
    form = {"form": source.options.form} if chat and source.options.form else {}
    key = digest(READER_VERSION, source.fingerprint, tokenizer.fingerprint, chat, max_tokens, form)
    folder = cache_folder() / "packed" / key
    if source.revisions() and _read_index(folder).get("revisions") not in (
        None,
        source.revisions(),
    ):
        folder = folder.with_name(digest(key, source.revisions()))  # that is another commit's
    folder.mkdir(parents=True, exist_ok=True)
    if not _read_index(folder).get("complete"):
        with FileLock(folder / ".lock"):  # a second job waits here, and then finds it done
            index = _read_index(folder) or {
                "format_version": FORMAT_VERSION,
                "source": source.name,
                "chat": chat,
                **form,
                "dtype": "<u2" if tokenizer.vocab_size <= 2**16 else "<u4",
                "shards": [],
                "position": None,
                "complete": False,
            }
            source.pin(index.get("revisions", {}))
            for part in source.hub_parts() if not index["complete"] else []:
                part.pin()
            index["revisions"] = source.revisions()
            try:
                pairs = [part for part in source.parts if isinstance(part, MegatronPair)]
                if len(pairs) == len(source.parts) and not chat:
                    _copy_tokens(folder, index, pairs, tokenizer, max_tokens)
                else:
                    _write_shards(folder, index, source, tokenizer, max_tokens)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                raise _no_room(folder, "The disk filled up while packing") from error
    packed = Packed(folder)
    for finding in packed.index.get("findings", []):  # kept, so that every run hears of them
        warn(finding)
    return packed


def _read_index(folder: Path) -> dict[str, Any]:
    """A job that found nothing does not count: a newer reader may find something."""
    index = read_json(folder / INDEX) if (folder / INDEX).exists() else {}
    if index:
        refuse_newer(index, FORMAT_VERSION, "data", folder)
    return index if index.get("shards") else {}


def _write_shards(
    folder: Path, index: dict[str, Any], source: Source, tokenizer: Tokenizer, limit: int | None
) -> None:
    if index["complete"]:
        return
    tokens, size = (sum(shard[key] for shard in index["shards"]) for key in ("tokens", "bytes"))
    if tokens:
        note(f"Packing goes on from shard {len(index['shards'])}, after {tokens:,} tokens.")
    expected = min(filter(None, [source.size // BYTES_PER_TOKEN, limit]), default=0)
    _check_disk(folder, (expected - tokens) * (np.dtype(index["dtype"]).itemsize + index["chat"]))

    pairs, form = 0, index.get("form")
    check = partial(check_record, tokenizer, index["chat"], form)
    reader = Reader(source, index["chat"], index["position"], check)
    parts: list[int] = []  # for each record of the batch, the number of its file

    def read() -> Iterator[Record]:
        for record in reader:
            parts.append(reader.part)
            yield record

    records = read()
    encode = ENCODERS[form] if index["chat"] else encode_texts
    with progress("Packing", 1 if expected else None) as update:
        while not index["complete"]:
            number = len(index["shards"])
            kinds = ("tokens", "mask", "rows", "tasks", "entries")
            files = {kind: shard_file(folder, number, kind) for kind in kinds}
            for file in files.values():
                file.unlink(missing_ok=True)  # what an interrupted job left

            shard = {"tokens": 0, "rows": 0, "entries": 0, "bytes": 0, "skipped": 0}
            # Later shards are larger, so that a huge corpus needs few open files.
            while shard["tokens"] < max(SHARD_TOKENS, tokens // 10) and not index["complete"]:
                # Encoding begins while the batch is being read. Nothing beyond it is read.
                parts.clear()
                arriving, arrived = tee(up_to(BATCH_CHARACTERS, records))
                arrays = encode(arriving, tokenizer, limit - tokens if limit else None)
                batch = list(arrived)
                arrays["tokens"] = arrays["tokens"].astype(index["dtype"])
                origins = arrays.pop("origins").tolist()
                entries = [entry_for(batch[i], parts[i], length) for i, length in origins]
                arrays["entries"] = np.array(entries, ENTRY)
                for kind, values in arrays.items():
                    with files[kind].open("ab") as out:
                        out.write(values.tobytes())

                added = sum(len(as_text(record).text.encode()) for record in batch)
                tokens, size = tokens + len(arrays["tokens"]), size + added
                shard["tokens"] += len(arrays["tokens"])
                shard["rows"] += len(arrays.get("rows", []))
                shard["entries"] += len(entries)
                shard["bytes"] += added
                if index["chat"]:
                    shard["skipped"] += sum(_unused(record, form) for record in batch)
                if "tasks" in arrays:
                    shard["task_bytes"] = shard.get("task_bytes", 0) + len(arrays["tasks"])
                pairs += sum(isinstance(record, Preference) for record in batch)
                index["complete"] = not batch or bool(limit and tokens >= limit)
                done = max(size / source.size if source.size else 0, tokens / limit if limit else 0)
                update(1 if index["complete"] else min(done, 0.99), f"{tokens:,} tokens")

            if shard["tokens"]:
                for kind in arrays:
                    flush_to_disk(files[kind])
                index["shards"].append(shard)
            index["position"] = None if index["complete"] else reader.position()
            index["findings"] = source.findings()
            if pairs and not form:
                index["findings"].append(
                    f"{pairs:,} records are preference pairs. Only the prompt and the chosen "
                    "answer of each are used."
                )
            write_json(folder / INDEX, index)


def _unused(record: Record, form: str | None) -> bool:
    """A document that comes in pieces is counted once, at its end."""
    if isinstance(record, Text):
        return record.ends and not (form == "prompts" and record.starts)
    return form == "pairs" and not isinstance(record, Preference)


def _copy_tokens(
    folder: Path,
    index: dict[str, Any],
    pairs: list[MegatronPair],
    tokenizer: Tokenizer,
    limit: int | None,
) -> None:
    """Megatron's files are tokens already. They are checked on the way into one shard."""
    if index["complete"]:
        return
    for pair in pairs:
        pair.check_tokenizer(tokenizer)
    total = sum(pair.tokens for pair in pairs)
    wanted, copied = min(total, limit or total), 0
    dtype = np.dtype(index["dtype"])
    _check_disk(folder, wanted * dtype.itemsize)
    file = shard_file(folder, 0, "tokens")
    with file.open("wb") as out:
        for piece in chain.from_iterable(pair.pieces(tokenizer.vocab_size) for pair in pairs):
            out.write(piece[: wanted - copied].astype(dtype).tobytes())
            if (copied := copied + len(piece)) >= wanted:
                break
    flush_to_disk(file)

    # With no text to hash, each stretch of tokens is known by its first few hundred.
    entries, end = [], 0
    for part, pair in enumerate(pairs):
        begin, end = end, min(wanted, end + pair.tokens)
        for start in range(begin, end, MEGATRON_PIECE):
            length, offset = min(MEGATRON_PIECE, end - start), start * dtype.itemsize
            opening = np.fromfile(file, dtype, min(length, 256), offset=offset)
            entries.append((key_of(opening.tobytes().hex()), length, part, PIECE))
    shard_file(folder, 0, "entries").write_bytes(np.array(entries, ENTRY).tobytes())
    counts = {"tokens": wanted, "rows": 0, "entries": len(entries), "bytes": 0, "skipped": 0}
    shards = [counts] if wanted else []
    write_json(folder / INDEX, index | {"shards": shards, "complete": True})


def _check_disk(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise _no_room(
            folder, f"Packing needs about {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
        )


def _no_room(folder: Path, cause: str) -> CompanionError:
    return CompanionError(
        f"{cause} in {folder.parent}. Free some space, lower data.max_tokens, or point "
        "COMPANION_CACHE at a larger disk. The shards that are finished are kept."
    )
