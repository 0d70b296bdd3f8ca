"""Packed data on disk, read through memory maps.

index.json    the format version, the token type, and the counts for each shard
00000.tokens  token ids, little-endian, one document or conversation after another
00000.mask    conversations only: a byte for each token, 1 where it is trained on
00000.rows    conversations only: two int64 for each, its length and its first trained token
00000.entries for each document or row, what decides if it is held out: see `held_out.py`
00000.tasks   prompts only: a line of JSON for each, its messages and the answer in the data

The index may name a `form` of conversations. With `pairs`, each chosen row is followed by its
rejected one. With `prompts`, a row ends where the reply is to start.
"""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from companion.data.held_out import ENTRY
from companion.errors import CompanionError
from companion.files import read_json, refuse_newer

FORMAT_VERSION = 1
INDEX = "index.json"


def shard_file(folder: Path, shard: int, kind: str) -> Path:
    return folder / f"{shard:05}.{kind}"


class Packed:
    """The shards, as if they were one long array."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = read_json(folder / INDEX)
        refuse_newer(self.index, FORMAT_VERSION, "data", folder)
        self._starts = np.cumsum([0, *(shard["tokens"] for shard in self.index["shards"])])
        self._tokens = self._map("tokens", self.index["dtype"], "tokens")
        if self.index["chat"]:
            self._mask = self._map("mask", "u1", "tokens")
            rows = np.concatenate([np.empty(0, "<i8"), *self._map("rows", "(2,)<i8", "rows")], None)
            self.lengths, self.first_targets = rows.reshape(-1, 2).T
            self.row_starts = np.cumsum(self.lengths) - self.lengths
        # None in data from before there were entries, which is held out by its place instead.
        self.entries: np.ndarray | None = None
        if all("entries" in shard for shard in self.index["shards"]):
            entries = self._map("entries", ENTRY, "entries")
            self.entries = np.concatenate([np.empty(0, ENTRY), *entries])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def tokens(self, start: int, stop: int) -> np.ndarray:
        return self._slice(self._tokens, start, stop).astype(np.int64)

    def mask(self, start: int, stop: int) -> np.ndarray:
        return self._slice(self._mask, start, stop).astype(bool)

    def task(self, row: int) -> tuple[list[Any], str | None]:
        messages, answer = json.loads(self._tasks[row])
        return messages, answer

    @cached_property
    def _tasks(self) -> list[bytes]:
        shards = self._map("tasks", "u1", "task_bytes")
        return [line for shard in shards for line in shard.tobytes().splitlines()]

    def _slice(self, shards: list[np.ndarray], start: int, stop: int) -> np.ndarray:
        first, last = np.searchsorted(self._starts, [start, stop - 1], side="right") - 1
        return np.concatenate(
            [
                shards[i][max(0, start - self._starts[i]) : stop - self._starts[i]]
                for i in range(first, last + 1)
            ]
        )

    def _map(self, kind: str, dtype: str | np.dtype, count: str) -> list[np.ndarray]:
        arrays: list[np.ndarray] = []
        for i, shard in enumerate(self.index["shards"]):
            file = shard_file(self.folder, i, kind)
            if not file.exists() or file.stat().st_size != shard[count] * np.dtype(dtype).itemsize:
                raise CompanionError(
                    f"{file} is missing or damaged. Delete {self.folder}, and the data will be "
                    "packed again."
                )
            arrays.append(np.memmap(file, dtype=np.dtype(dtype), mode="r"))
        return arrays


class Excerpt:
    """Some spans of packed text, as if they were one array. Each is a start and a stop."""

    def __init__(self, packed: Packed, spans: np.ndarray) -> None:
        self.packed, self.spans = packed, spans[spans[:, 0] < spans[:, 1]]
        self._starts = np.cumsum([0, *(self.spans[:, 1] - self.spans[:, 0])])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def tokens(self, start: int, stop: int) -> np.ndarray:
        first, last = np.searchsorted(self._starts, [start, stop - 1], side="right") - 1
        parts = []
        for i in range(first, last + 1):
            begin, end = self.spans[i]
            shift = begin - self._starts[i]
            parts.append(self.packed.tokens(max(begin, start + shift), min(end, stop + shift)))
        return np.concatenate(parts)
