"""What a run has logged, arranged for the checks.

What mere counting achieves on a run's data, which is what its loss has to be judged against.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from companion.data.packed import Packed
from companion.errors import CompanionError
from companion.files import read_json, read_records
from companion.recipe import Recipe, load_recipe
from companion.recipe.schema import SHAPE_DEFAULTS
from companion.run import RunFolder
from companion.train.rank import load_rows

PIECES, PIECE_TOKENS = 100, 5000  # the sample, taken from all over the data
FEWEST_TOKENS = 20_000  # in fewer, even good text repeats too few pairs to count


@dataclass(frozen=True)
class DataFacts:
    rows: int
    frequency_loss: float | None = None  # of a model that knows only how common each token is
    pair_gain: float = 0.0  # what it would save by also knowing the token before


def read_data(folder: RunFolder, recipe: Recipe) -> DataFacts | None:
    """None if the cache is gone, or is on another machine."""
    try:
        packed = Packed(Path(read_json(folder.data)["train"]["packed"]))
        if packed.index["chat"]:  # a row may be a pair, or several conversations
            return DataFacts(len(load_rows(folder, recipe)[0]))
    except (OSError, KeyError, CompanionError):
        return None
    rows = len(packed) // recipe.seq_len
    if len(packed) < FEWEST_TOKENS:
        return DataFacts(rows)
    if len(packed) <= PIECES * PIECE_TOKENS:
        tokens = packed.tokens(0, len(packed))
    else:
        starts = np.linspace(0, len(packed) - PIECE_TOKENS, PIECES, dtype=np.int64)
        tokens = np.concatenate([packed.tokens(at, at + PIECE_TOKENS) for at in starts])
    return DataFacts(rows, frequency_loss(tokens), pair_gain(tokens))


def frequency_loss(tokens: np.ndarray) -> float:
    shares = np.bincount(tokens)[tokens] / len(tokens)
    return float(-np.log(shares).mean())


def pair_gain(tokens: np.ndarray) -> float:
    """Each token is guessed from the counts of all the others, so nothing is known by heart."""
    before, after, size = tokens[:-1], tokens[1:], int(tokens.max()) + 1
    _, pair, counts = np.unique(before * size + after, return_inverse=True, return_counts=True)
    alone = np.bincount(after)[after] / (len(after) - 1 + size)  # the others, and one for each id
    paired = (counts[pair] - 1) / np.maximum(1, np.bincount(before)[before] - 1)
    mixes = (1 - share + share * paired / alone for share in (0, 0.1, 0.3, 0.5, 0.7, 0.9))
    return max(float(np.log(mix).mean()) for mix in mixes)


STEPS_TO_JUDGE = 100  # every run crawls for a while, so an earlier verdict would be a guess
FEWEST, MOST_BLOCKS = 5, 40


class Point(NamedTuple):
    step: int
    value: float


class Curve(list[Point]):
    """One metric against the step. A median is used throughout, so one odd batch counts little."""

    def values(self) -> list[float]:
        return [point.value for point in self]

    def levels(self) -> list[Point]:
        """The median of each block of neighbours, at its middle step. The last block is whole."""
        size = max(FEWEST, len(self) // MOST_BLOCKS)
        blocks = [Curve(self[i : i + size]) for i in range(len(self) % size, len(self), size)]
        return [Point(block[size // 2].step, median(block.values())) for block in blocks]

    def recent(self) -> float:
        return median(self.values()[-max(FEWEST, len(self) // MOST_BLOCKS) :])

    def near(self, step: int) -> float:
        return median(p.value for p in sorted(self, key=lambda p: abs(p.step - step))[:FEWEST])

    def noise(self) -> float:
        """How far one line usually is from the next."""
        return median([abs(a - b) for a, b in pairwise(self.values())] or [0.0])


@dataclass(frozen=True)
class History:
    folder: RunFolder
    recipe: Recipe
    records: list[dict[str, Any]]
    data: DataFacts | None
    loss: Curve
    val: Curve
    lr: Curve
    grad: Curve

    @property
    def step(self) -> int:
        return self.loss[-1].step

    @property
    def compares(self) -> bool:
        """Whether it learns from pairs. Its loss then starts at a coin's, ln 2."""
        return self.recipe.objective in ("reward", "dpo")

    def curve(self, name: str) -> Curve:
        return Curve(Point(int(r["step"]), r[name]) for r in self.records if name in r)

    @property
    def usual_lr(self) -> float:
        """A rough rate for a new model: the wider it is, the smaller its steps must be."""
        return 0.25 / (self.recipe.model.dim or SHAPE_DEFAULTS["dim"])

    @property
    def has_had_time(self) -> bool:
        warming = len(self.lr) > 1 and self.lr[-1].value > self.lr[-2].value
        return self.step >= STEPS_TO_JUDGE and len(self.loss) >= 2 * FEWEST and not warming


def read_history(folder: RunFolder) -> History | None:
    """None until a step has been logged."""
    names = ("loss", "val_loss", "lr", "grad_norm")
    try:
        records = [_numbers(record) for record in read_records(folder.metrics)]
        loss, val, lr, grad = (
            Curve(Point(int(r["step"]), r[name]) for r in records if name in r) for name in names
        )
    except (KeyError, TypeError):
        raise CompanionError(
            f'{folder.metrics} is damaged: each line should be an object with a "step". Mend or '
            "remove the line that is not."
        ) from None
    if not loss:
        return None
    recipe = load_recipe(folder.recipe)
    return History(folder, recipe, records, read_data(folder, recipe), loss, val, lr, grad)


def _numbers(record: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in record.items() if isinstance(v, int | float) and math.isfinite(v)}
