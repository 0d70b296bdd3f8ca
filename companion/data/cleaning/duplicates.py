"""Find exact and near copies among the records that were kept, with MinHash.

Each record is shrunk to a sketch of a few hundred bytes, from which its likeness to another can be
estimated. The sketches are on disk, so that memory does not grow with the corpus.
"""

import sqlite3
import zlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from companion.data.cleaning.letters import MULTIPLIERS, distinct, fold, maths_in, shingles
from companion.data.records import Conversation, Preference, Record, Text
from companion.errors import require

# Good conversations often differ only in a number or a name, so copies must be more alike.
TEXT_SIMILARITY, CHAT_SIMILARITY = 0.55, 0.85
BANDS, ROWS = 32, 4  # two records are compared if all the hashes of some band are equal
# Short shingles survive the edits to a short text, but any two books have most of them in common.
SHORT, LONG = 5, 9
# A text of a length between these gets both sketches, to match longer and shorter copies.
LONG_FROM, SHORT_UNTIL = 2000, 4000
TINY = 15  # characters. A shorter text is one shingle, since any change alters its meaning
AT_ONCE = 2048  # shingles
# A record is no copy of a much shorter one: the whole article may follow its first paragraph.
MOST_NEW, FOOTER = 0.25, 60  # what a copy may add: a share of its length, or so many characters

SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -65536;  -- kilobytes
CREATE TABLE digests (digest BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID;
CREATE TABLE sketches (id INTEGER PRIMARY KEY, line INTEGER, length INTEGER, signature BLOB);
CREATE TABLE buckets (bucket INTEGER PRIMARY KEY, sketch INTEGER);
"""
CANDIDATES = f"""
SELECT line, signature FROM sketches
WHERE id IN (SELECT sketch FROM buckets WHERE bucket IN ({", ".join("?" * BANDS)}))
AND length >= ? AND length(signature) = ? ORDER BY id
"""
# A bucket holds only its first record. So a record meets one candidate for each band at most,
# however many share a common phrase with it, and the time grows in step with the corpus.
FILL = f"INSERT OR IGNORE INTO buckets VALUES {', '.join(['(?, ?)'] * BANDS)}"


class Sketch(NamedTuple):
    signature: bytes  # the low 16 bits of each MinHash value, for one side after another
    buckets: list[int]  # one for each band
    length: int  # of the folded text


def sketches(record: Record) -> list[Sketch]:
    if not isinstance(record, Text):
        sides = _sides(record)
        return [_sketch([fold(side) for side in sides], SHORT, maths_in("|".join(sides)))]
    text = fold(record.text)
    if len(text) < TINY:
        return [_sketch([text], TINY, maths_in(record.text))] if text else []
    suits = {SHORT: len(text) < SHORT_UNTIL, LONG: len(text) >= LONG_FROM}
    return [_sketch([text], size) for size in suits if suits[size]]


def similarities(signature: bytes, others: list[bytes]) -> np.ndarray:
    """The estimated Jaccard similarity to each other record, on the side where it is lowest."""
    ours = np.frombuffer(signature, np.uint16).reshape(-1, BANDS * ROWS)
    theirs = np.frombuffer(b"".join(others), np.uint16).reshape(-1, *ours.shape)
    return (theirs == ours).sum(axis=2).min(axis=1) / (BANDS * ROWS)


def _sides(record: Conversation | Preference) -> list[str]:
    """The texts that must each match in a copy: what was asked, and what was answered."""

    def said(turns: Conversation, *roles: str) -> str:
        return " ".join(turn["content"] for turn in turns if turn["role"] in roles)

    if isinstance(record, Preference):
        parts = (record.prompt, record.chosen, record.rejected)
        return [said(turns, "user", "tool", "assistant") for turns in parts]
    return [said(record, "user", "tool"), said(record, "assistant")]


def _sketch(sides: list[str], size: int, maths: str = "") -> Sketch:
    """Sketch with shingles of `size`. "1 + 2" is no copy of "1 - 2", however long the text around
    it, so `maths` is mixed into every value: records that differ in it have none in common."""
    values = np.stack([_minhash(side, size) for side in sides]) ^ zlib.crc32(maths.encode())
    bands = np.hstack(list(values.reshape(len(sides), BANDS, ROWS))).astype(np.uint64)
    buckets = bands @ MULTIPLIERS[: bands.shape[1]] + np.arange(BANDS, dtype=np.uint64)
    signature = values.astype(np.uint16).tobytes()
    return Sketch(signature, buckets.view(np.int64).tolist(), sum(map(len, sides)))


def _minhash(text: str, size: int) -> np.ndarray:
    minhash, hashes = _hasher(), distinct(shingles(text, size))
    minhash.clear()
    for start in range(0, len(hashes), AT_ONCE):
        minhash.update_batch(hashes[start : start + AT_ONCE].tolist())
    return minhash.digest()


@cache
def _hasher() -> Any:
    datasketch = require("datasketch", "clean", "Cleaning")
    return datasketch.MinHash(BANDS * ROWS, seed=1, hashfunc=int)  # shingles come hashed


class Index:
    """The records that were kept, each known by its line in the output."""

    def __init__(self, path: Path) -> None:
        self.database = sqlite3.connect(path)
        self.database.executescript(SCHEMA)

    def same(self, digest: bytes) -> int | None:
        """The line of an exact copy, if there is one."""
        query = "SELECT line FROM digests WHERE digest = ?"
        found = self.database.execute(query, [digest]).fetchone()
        return found[0] if found else None

    def nearest(self, sketches: list[Sketch]) -> tuple[float, int]:
        """The highest similarity among the candidates, and that candidate's line."""
        best = (0.0, 0)
        for signature, buckets, length in sketches:
            shortest = min(length * (1 - MOST_NEW), length - FOOTER)
            found = self.database.execute(CANDIDATES, [*buckets, shortest, len(signature)])
            if rows := found.fetchall():
                scores = similarities(signature, [other for _, other in rows])
                best = max(best, (float(scores.max()), rows[scores.argmax()][0]))
        return best

    def add(self, line: int, digest: bytes, sketches: list[Sketch]) -> None:
        execute = self.database.execute
        execute("INSERT OR IGNORE INTO digests VALUES (?, ?)", [digest, line])
        for signature, buckets, length in sketches:
            values = [line, length, signature]
            row = execute("INSERT INTO sketches VALUES (NULL, ?, ?, ?)", values).lastrowid
            execute(FILL, [value for bucket in buckets for value in (bucket, row)])

    def close(self) -> None:
        self.database.commit()  # with no journal, there is nothing to roll back to
        self.database.close()
