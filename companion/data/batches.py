"""Packed tokens as rows to train on, and the order in which a run meets them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol, Self

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from companion.data.packed import Excerpt, Packed
from companion.data.records import Conversation

IGNORE = -100  # a target that adds nothing to the loss
Row = tuple[np.ndarray, ...]  # inputs and targets, and in a packed row their positions
Pair = tuple[Row, Row]  # chosen and rejected


@dataclass(frozen=True)
class Batch:
    inputs: Int[Tensor, "B T"]
    targets: Int[Tensor, "B T"]  # the token that follows each input, or IGNORE
    count: int  # what the loss is a mean over: targets that are not IGNORE, or pairs
    tokens: int  # inputs that are not padding
    positions: Int[Tensor, "B T"] | None = None  # for packed rows only


def collate(rows: Sequence[Row], pad_id: int = 0) -> Batch:
    """Pad on the right, where no real token can see it.

    The targets alone say what is trained, so the id that pads the inputs makes no difference.
    With no rows, the batch is one token of padding.
    """
    shape = (max(1, len(rows)), max((len(row[0]) for row in rows), default=1))

    def padded(part: int, filler: int) -> Tensor:
        array = np.full(shape, filler, np.int64)
        for i, row in enumerate(rows):
            array[i, : len(row[part])] = row[part]
        return torch.from_numpy(array)

    inputs, targets = padded(0, pad_id), padded(1, IGNORE)
    positions = padded(2, 0) if rows and len(rows[0]) > 2 else None
    count, tokens = int((targets != IGNORE).sum()), sum(len(row[0]) for row in rows)
    return Batch(inputs, targets, count, tokens, positions)


def collate_pairs(pairs: Sequence[Pair], pad_id: int = 0) -> Batch:
    """All the chosen rows, and then all the rejected."""
    rows = [pair[half] for half in (0, 1) for pair in pairs]
    return replace(collate(rows, pad_id), count=len(pairs))


class Rows(Protocol):
    """What an objective draws from."""

    def __len__(self) -> int: ...
    def row(self, index: int, epoch: int = 0) -> Any: ...
    def first_prompt(self) -> list[int]: ...


@dataclass(frozen=True)
class Windows:
    """Text from token `start` to token `stop`, cut into rows of `seq_len`."""

    packed: Packed | Excerpt
    seq_len: int
    start: int
    stop: int

    def __len__(self) -> int:
        return max(0, self.stop - self.start - 1) // self.seq_len

    def row(self, index: int, epoch: int = 0) -> Row:
        shift = int(epoch * 0.618034 % 1 * self.seq_len)  # each epoch cuts in new places
        start = min(self.start + index * self.seq_len + shift, self.stop - self.seq_len - 1)
        tokens = self.packed.tokens(start, start + self.seq_len + 1)
        return tokens[:-1], tokens[1:]

    def first_prompt(self) -> list[int]:
        return []

    def split(self, rows: int) -> tuple["Windows", "Windows"]:
        """Set the last rows aside. No target is in both parts."""
        cut = self.stop - rows * self.seq_len
        return replace(self, stop=cut), replace(self, start=cut - 1)


@dataclass(frozen=True)
class Selection:
    """The rows of packed conversations that are numbered in `chosen`."""

    packed: Packed
    seq_len: int
    chosen: np.ndarray

    def __len__(self) -> int:
        return len(self.chosen)

    def first_prompt(self) -> list[int]:
        number = self.chosen[0]
        return self._read(number)[0][: self.packed.first_targets[number]].tolist()

    def split(self, rows: int) -> tuple[Self, Self]:
        """Set some rows aside, from all over the file, and the same ones in every run."""
        shuffled = self.chosen[_permutation(len(self), seed=0, epoch=0)]
        return replace(self, chosen=shuffled[rows:]), replace(self, chosen=shuffled[:rows])

    def _read(self, number: int) -> Row:
        """The first `seq_len + 1` tokens, and the same with IGNORE for those not trained on."""
        start = self.packed.row_starts[number]
        stop = start + min(self.packed.lengths[number], self.seq_len + 1)
        tokens = self.packed.tokens(start, stop)
        return tokens, np.where(self.packed.mask(start, stop), tokens, IGNORE)


class Conversations(Selection):
    """One to a row, cut to `seq_len`."""

    def row(self, index: int, epoch: int = 0) -> Row:
        tokens, targets = self._read(self.chosen[index])
        return tokens[:-1], targets[1:]


class Pairs(Selection):
    """The rejected half follows the chosen. Each keeps its last token, where a reward is read."""

    def row(self, index: int, epoch: int = 0) -> Pair:
        return self._half(self.chosen[index]), self._half(self.chosen[index] + 1)

    def _half(self, number: int) -> Row:
        tokens, targets = self._read(number)
        return tokens[: self.seq_len], np.append(targets[1:], IGNORE)[: self.seq_len]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    messages: Conversation
    answer: str | None  # the reply that the data gives
    place: tuple[int, int]  # the epoch and the row: no two in a run are the same


class Prompts(Selection):
    def row(self, index: int, epoch: int = 0) -> Prompt:
        number = self.chosen[index]
        return Prompt(self._read(number)[0].tolist(), *self.packed.task(number), (epoch, index))


@dataclass(frozen=True)
class Mix:
    """Corpora that take turns. Each is shuffled, and runs out and starts again, by itself."""

    corpora: list[Rows]
    weights: list[float]  # in rows
    held_out: dict[str, Rows]  # by the corpus's name

    def __len__(self) -> int:
        return sum(map(len, self.corpora))

    def turn(self, place: int) -> tuple[Rows, int]:
        """Whose turn this place is, and how many turns that corpus has had before."""
        for i, rows in enumerate(self.corpora[:-1]):
            share = self.weights[i] / sum(self.weights[i:])
            turns = int(place * share)
            if int((place + 1) * share) > turns:  # it would fall a whole row behind its share
                return rows, turns
            place -= turns  # the later corpora share out the places that are left
        return self.corpora[-1], place

    def row(self, index: int, epoch: int = 0) -> Any:
        return shuffled_rows(self, epoch, range(index, index + 1))[0]

    def first_prompt(self) -> list[int]:
        return [*self.held_out.values(), *self.corpora][0].first_prompt()


def shuffled_rows(rows: Rows, seed: int, places: range) -> list[Any]:
    """The rows at these places in an endless stream of shuffled epochs.

    Nothing is remembered between calls, so a run's step number is all that it needs to resume.
    """
    found = []
    for place in places:
        corpus, turn = rows.turn(place) if isinstance(rows, Mix) else (rows, place)
        epoch, index = divmod(turn, len(corpus))
        found.append(corpus.row(int(_permutation(len(corpus), seed, epoch)[index]), epoch))
    return found


@lru_cache(maxsize=64)  # an epoch or two of each corpus
def _permutation(length: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState, unlike its newer generators, never changes its numbers.
    return np.random.RandomState([seed, epoch]).permutation(length)
