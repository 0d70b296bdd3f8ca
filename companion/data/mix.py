"""Several corpora in one run, each giving its share of the trained tokens: `data.weights`.

In a run's `data.json` they are `train`, `train.1`, `train.2` and so on.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from companion.data.batches import IGNORE, Conversations, Mix, Pairs, Rows, Windows
from companion.data.packed import Packed
from companion.data.split import Bins, held_out_keys, hold_out, is_a_copy, rows_for, train_and_val
from companion.errors import CompanionError
from companion.recipe import Recipe

ROWS_MEASURED = 4096  # to find how many tokens a corpus's rows hold


def all_rows(recipe: Recipe, packs: Mapping[str, Packed]) -> tuple[Rows, Rows | None, Rows | None]:
    """A run's rows for training, validation and testing, whether it is a mix or not."""
    val = packs.get("val")
    if not recipe.data.weights:
        return rows_for(recipe, packs["train"], val)
    corpora = [packed for key, packed in packs.items() if key != "val"]
    if val and any(is_a_copy(val, packed) for packed in corpora):
        raise CompanionError(
            "data.val is one of the corpora in data.train, or most of it, so it cannot show how "
            "the model does on new data. Leave it out: each corpus holds out a part of its own."
        )
    val_rows = train_and_val(corpora[0], val, recipe.seq_len)[1] if val else None
    return _mix(recipe, corpora, val), val_rows, None


def _mix(recipe: Recipe, packs: Sequence[Packed], val: Packed | None) -> Mix:
    """Each corpus holds out a part of its own. What one holds out, no other trains on."""
    taken = held_out_keys(packs, val)
    corpora: list[Rows] = []
    held_out: dict[str, Rows] = {}
    for name, packed in zip(corpus_names(recipe.data.train), packs, strict=True):
        rows, val_rows = hold_out(packed, recipe.seq_len, name, taken)
        if recipe.data.packing and isinstance(rows, Conversations):
            corpora.append(Bins(rows))
        else:
            corpora.append(rows)
        if val_rows:
            held_out[name] = val_rows

    # A corpus of short rows needs more of them to give the same tokens.
    weights = zip(recipe.data.weights or [], corpora, strict=True)
    return Mix(corpora, [weight / _tokens_per_row(rows) for weight, rows in weights], held_out)


def corpus_names(given: Sequence[str]) -> list[str]:
    """Short names for the logs: a file's own, and a number where two are alike."""
    names = [Path(name).name if Path(name).is_absolute() else name for name in given]
    return [f"{name} ({i})" if names.count(name) > 1 else name for i, name in enumerate(names, 1)]


def _tokens_per_row(rows: Rows) -> float:
    """Those that are trained on. GRPO has yet to write them, so each of its prompts counts as 1."""
    if isinstance(rows, Windows):
        return rows.seq_len
    if not isinstance(rows, Conversations | Bins | Pairs):
        return 1
    size = min(len(rows), ROWS_MEASURED)
    sample: list = [rows.row(i * len(rows) // size) for i in range(size)]
    halves = [half for pair in sample for half in pair] if isinstance(rows, Pairs) else sample
    return sum(int(np.count_nonzero(half[1] != IGNORE)) for half in halves) / size
