"""What a source holds, and what training would make of it."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any

from companion.data.pack import check_record
from companion.data.records import Preference, Record, Text, as_conversation, up_to
from companion.data.sources import Reader, Source
from companion.errors import CompanionError
from companion.tokenizer import Tokenizer

RECORDS_AT_ONCE = 128
MOST_CHARACTERS, FOR_EACH_RECORD = 20_000_000, 400  # more records may have more characters


def inspect(source: Source, tokenizer: Tokenizer, seq_len: int, most: int) -> dict[str, Any]:
    """The report of `data inspect` on up to `most` records, or pieces of a long document."""
    characters = most_characters(most)
    counts, roles, lengths = Counter[str](), Counter[str](), list[int]()
    example, shows_answer = list[dict[str, Any]](), False
    records = iter(Reader(source, chat=True, check=partial(check_record, tokenizer, True, None)))
    for record, ids, mask in _encoded(up_to(characters, islice(records, most)), tokenizer):
        if isinstance(record, Text):
            if record.starts:
                lengths.append(0)
            lengths[-1] += len(ids)
            counts["documents"] += record.starts
            counts["text_tokens"] += len(ids)
        else:
            lengths.append(len(ids))
            counts["pairs" if isinstance(record, Preference) else "conversations"] += 1
            roles.update(turn["role"] for turn in as_conversation(record))
            usable = any(mask[: seq_len + 1])
            counts["no_answer"] += not any(mask)
            counts["prompt_too_long"] += any(mask) and not usable
            counts["cut_short"] += usable and len(ids) > seq_len + 1
            counts["answer_tokens"] += sum(mask)
            counts["answer_tokens_cut"] += sum(mask[seq_len + 1 :])
        # The example is the first conversation that would be trained on, or else the first record.
        has_answer = not isinstance(record, Text) and any(mask[: seq_len + 1])
        if not example or (has_answer and not shows_answer):
            example, shows_answer = _spans(ids[: seq_len + 1], mask, tokenizer), has_answer
    if not lengths:
        raise CompanionError(f"{source.name} holds no records.")

    tallies = [tally for _, tally in source.tallies()]
    return {
        "formats": dict(sum((tally.formats for tally in tallies), Counter())),
        "layouts": dict(sum((tally.layouts for tally in tallies), Counter())),
        "unused_keys": sorted({key for tally in tallies for key in tally.unused}),
        "records": len(lengths),
        "skipped": sum(tally.skipped for tally in tallies),
        **{key: counts[key] for key in ("documents", "conversations", "pairs")},
        "turns": dict(roles),
        "tokens": sum(lengths),
        "median": sorted(lengths)[len(lengths) // 2],
        "longest": max(lengths),
        "histogram": _histogram(lengths),
        "seq_len": seq_len,
        "text_rows": max(0, counts["text_tokens"] - 1) // seq_len,
        **{key: counts[key] for key in ("no_answer", "prompt_too_long", "cut_short")},
        **{key: counts[key] for key in ("answer_tokens", "answer_tokens_cut")},
        "example": example,
        "complete": next(records, None) is None,  # last, since it reads one more record
    }


def most_characters(records: int) -> int:
    return max(MOST_CHARACTERS, FOR_EACH_RECORD * records)


def _encoded(
    records: Iterator[Record], tokenizer: Tokenizer
) -> Iterator[tuple[Record, list[int], list[bool]]]:
    """Each record's tokens as they are packed, and which of them are trained on."""
    while batch := list(islice(records, RECORDS_AT_ONCE)):
        plain = [record.to_encode(tokenizer) for record in batch if isinstance(record, Text)]
        talks = [as_conversation(record) for record in batch if not isinstance(record, Text)]
        texts, chats = iter(tokenizer.encode_batch(plain)), iter(tokenizer.encode_chat_rows(talks))
        for record in batch:
            if isinstance(record, Text):
                start = tokenizer.prefix_ids if record.starts else []
                end = [tokenizer.eos_id] if record.ends else []
                ids = start + next(texts) + end
                yield record, ids, [True] * len(ids)
            else:
                yield from ((record, *row) for row in next(chats))


def _spans(ids: list[int], mask: list[bool], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The text, cut wherever it changes between trained and not trained."""
    spans = []
    for trained, run in groupby(zip(ids, mask, strict=False), key=lambda pair: pair[1]):
        data = b"".join(tokenizer.token_bytes(token) for token, _ in run)
        spans.append({"text": data.decode(errors="replace"), "trained": trained})
    return spans


def _histogram(lengths: list[int]) -> list[dict[str, int]]:
    """Each bin is twice as wide as the last, since a few records are usually far longer."""
    bins = Counter((length - 1).bit_length() for length in lengths)
    return [{"up_to": 2**n, "records": bins[n]} for n in range(min(bins), max(bins) + 1)]
