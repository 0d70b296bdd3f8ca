"""Checks for the lesson "Teach a model a new language"."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.model.embeddings import with_new_rows

Word = list[bytes]
ALEF, LAM, MEEM = "ا".encode(), "ل".encode(), "م".encode()


def _pair_cases() -> Iterator[Case]:
    english = ([b" t", b"he"], 50)
    rare = [([MEEM, ALEF, MEEM, LAM], 1), ([MEEM, ALEF], 2)]
    cases = {
        "English beside Arabic": [english, ([LAM, ALEF, LAM], 4), ([ALEF, LAM], 5), *rare],
        "a space before a letter": [english, ([b" ", MEEM], 9), ([ALEF, LAM], 5)],
        "a letter before an English one": [
            ([b" caf", "é".encode(), b"s"], 3),
            (["é".encode(), b"s"], 4),
            english,
            ([ALEF, LAM], 5),
        ],
        "halves of letters": [([b"\xd8", b"\xa7", b"\xd9"], 6), ([b"\xd8", b"\xa7"], 2), english],
        "a common word among rare ones": [*rare, ([LAM, LAM], 8)],
        "a word of one piece": [([MEEM], 9), ([ALEF, LAM], 2)],
        "a pair in several words": [([ALEF, LAM], 4), ([ALEF, LAM, MEEM], 3), ([MEEM, ALEF], 6)],
    }
    for about, words in cases.items():
        yield Case(about, {"words": words})


def _allowed(slips: Slips, left: bytes, right: bytes) -> bool:
    if "whole characters" in slips:
        return not (left + right).decode().isascii()
    foreign = [not left.isascii(), not right.isascii()]
    if "left only" in slips or "right only" in slips:
        return foreign["right only" in slips]
    if "inverted" in slips:
        return not any(foreign)
    return "no rule" in slips or (all(foreign) if "both" in slips else any(foreign))


def _best_pair(slips: Slips, words: list[tuple[Word, int]]) -> Any:
    counts: Counter[tuple[bytes, bytes]] = Counter()
    for word, times in words:
        for pair in pairwise(word):
            if _allowed(slips, *pair):
                before = 0 if "overwrites" in slips else counts[pair]
                counts[pair] = before + (1 if "unweighted" in slips else times)
    best = max(counts) if "largest key" in slips else max(counts, key=counts.__getitem__)
    best = min(counts, key=counts.__getitem__) if "rarest" in slips else best
    if "with count" in slips:
        return best, counts[best]
    return b"".join(best) if "joined" in slips else best


best_pair = Exercise(
    title="the next merge",
    reference=partial(_best_pair, Slips()),
    cases=_pair_cases,
    flawed=_best_pair,
    mistakes={
        "no rule": "You take the commonest pair of all, even if it is English. That merge would "
        "change the ids of English text. Leave out the pairs that are all ASCII.",
        "both": "You ask that both halves be outside ASCII, so a space can never join the word "
        "after it. One such byte in the pair is enough.",
        "left only": "You look at the left half alone, so a space can never join the word after "
        "it. Test the two halves joined.",
        "right only": "You look at the right half alone, and miss a pair such as `é` + `s`. Test "
        "the two halves joined.",
        "inverted": "You keep the English pairs and drop the others. Is a `not` missing?",
        "whole characters": "You decode the pair, but a piece can be half a character. `bytes` "
        "have an `isascii` of their own.",
        "unweighted": "You add 1 for each pair. Add the word's `times`.",
        "overwrites": "Each sighting of a pair replaces its count. Add to it: `+=`, not `=`.",
        "largest key": "`max(counts)` compares the pairs themselves. Give it `key=counts.get`.",
        "rarest": "You pick the rarest pair. `sorted` puts the smallest count first: use `max`.",
        "with count": "You return the pair with its count. Return the pair alone.",
        "joined": "You return the two pieces joined. Return the tuple `(left, right)`.",
    },
    gradients=False,
)


def _merges_cases() -> Iterator[Case]:
    english = ([b" t", b"h", b"e"], 50)
    words = [english, ([ALEF, LAM, MEEM], 5), ([MEEM, ALEF, LAM], 2), ([LAM, LAM], 4)]
    yield Case("three merges, of which one builds on another", {"words": words, "count": 3})
    words = [([MEEM, ALEF], 1), ([MEEM, ALEF, ALEF], 2), ([b" ", LAM, MEEM], 8), ([b" ", LAM], 1)]
    yield Case("four merges", {"words": words, "count": 4})
    yield Case("no merges", {"words": words, "count": 0})


def _merged(word: Word, pair: tuple[bytes, bytes]) -> Word:
    merged: Word = []
    for piece in word:
        if merged and (merged[-1], piece) == pair:
            merged[-1] += piece
        else:
            merged.append(piece)
    return merged


def _new_merges(slips: Slips, words: list[tuple[Word, int]], count: int) -> Any:
    merges, current = [], words
    for _ in range(count - ("one short" in slips)):
        pair = _best_pair(slips & {"no rule"}, current)
        merges.append(pair)
        if "not applied" not in slips:
            source = words if "from the start" in slips else current
            current = [(_merged(w, pair), 1 if "no times" in slips else n) for w, n in source]
    if "words" in slips:
        return current
    return [b"".join(pair) for pair in merges] if "joined" in slips else merges


new_merges = Exercise(
    title="the new merges",
    reference=lambda words, count: _new_merges(Slips(), words, count),
    cases=_merges_cases,
    flawed=_new_merges,
    mistakes={
        "not applied": "You choose the same pair every time, because the words never change. "
        "`merge` returns a new word: keep those, and choose the next pair from them.",
        "from the start": "You apply each merge to the original words, which undoes the merges "
        "before it. Apply it to the words of the last round.",
        "no times": "After the first merge, every word counts once. Keep each word's `times`.",
        "one short": "You learn one merge too few. Go round `count` times.",
        "no rule": "You merge English pairs too. Choose with `best_pair`, which leaves them out.",
        "words": "You return the merged words. Return the list of the pairs that you chose.",
        "joined": "You return the new tokens. Return each as its pair, `(left, right)`: the same "
        "token could be joined from other pieces.",
    },
    gradients=False,
)


def _grow_cases() -> Iterator[Case]:
    axes = Axes(V=7, D=5)
    cases = {
        "three new tokens": [[2, 4], [6, 0, 3, 1], [5, 1, 2]],
        "a token that holds a piece twice": [[3, 1, 3], [0, 6]],
        "a token of one piece": [[4]],
    }
    for about, pieces in cases.items():
        yield Case(about, {"weight": axes.randn("V D"), "pieces": pieces}, axes)


def _grow(slips: Slips, weight: Tensor, pieces: list[list[int]]) -> Tensor:
    rows = []
    for ids in pieces:
        ids = sorted(set(ids)) if "once each" in slips else ids
        ids = [i for i in ids if i] if "no zero" in slips else ids
        ids = ids[:1] if "first" in slips else ids[-1:] if "last" in slips else ids
        chosen = weight if "all rows" in slips else weight[ids]
        row = chosen.sum(dim=0) if "sum" in slips else chosen.mean(dim=0)
        row = chosen.sum(dim=0) / len(pieces) if "over N" in slips else row
        row = chosen.sum(dim=0) / 2 if "halved" in slips else row
        rows.append(row.mean().expand(row.shape) if "one number" in slips else row)
    new = torch.stack(rows)
    if "new alone" in slips:
        return new
    return torch.cat([new, weight] if "in front" in slips else [weight, new])


grow = Exercise(
    title="the new rows",
    reference=lambda weight, pieces: with_new_rows(weight, dict(enumerate(pieces, len(weight)))),
    cases=_grow_cases,
    flawed=_grow,
    mistakes={
        "sum": "You add the pieces' rows up. A long token then gets a long vector, and its logit "
        "can swamp all the others. Take the mean.",
        "over N": "You divide by the number of new tokens. Divide by the number of this token's "
        "pieces.",
        "halved": "You always divide by 2, but a token can have any number of pieces. Take their "
        "mean.",
        "in front": "Your new rows come first, which shifts every old id. Put them at the end.",
        "new alone": "You return the new rows alone. Join them to the old, with `torch.cat`.",
        "first": "You copy the first piece's row, so all the tokens that begin alike start as "
        "twins. Take the mean of all the pieces.",
        "last": "Only the last piece counts. Take the mean of all the pieces.",
        "all rows": "Every new row is the mean of the whole matrix, so the model cannot tell the "
        "new tokens apart. Pick each token's own pieces: `weight[ids]`.",
        "one number": "Each new row is one number, repeated. `mean()` averages everything: give "
        "it `dim=0`.",
        "no zero": "You leave out the piece whose id is 0. It is a token like any other.",
        "once each": "A piece that comes twice in a token counts only once. Keep the list as it "
        "is, with no `set`.",
    },
    errors={
        r"stack expects each tensor to be equal size": "Your new rows differ in length, so the "
        "mean ran along each piece's row. Average over the pieces, with `dim=0`.",
        r"Expected size 5 but got size 1 |zero-dimensional tensor|dimensions: got 2 and 1": "Your "
        "new rows do not make an (N, D) matrix. Give `mean` its `dim=0`, or it averages "
        "everything, and `torch.stack` the rows before you join them to `weight`.",
    },
    gradients=False,
)
