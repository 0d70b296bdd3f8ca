"""What mere counting achieves on a run's data, which is what its loss has to be judged against."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from companion.data.packed import Packed
from companion.errors import CompanionError
from companion.files import read_json
from companion.recipe import Recipe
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
