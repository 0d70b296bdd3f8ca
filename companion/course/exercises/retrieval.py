"""The exercises of "Retrieval-augmented generation"."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips


def _documents() -> Iterator[Case]:
    def case(about: str, letters: str, size: int, overlap: int) -> Case:
        return Case(about, {"words": list(letters), "size": size, "overlap": overlap})

    yield case("a text with a short last chunk", "abcdefghijkl", 5, 2)
    yield case("a text that the chunks fit exactly", "abcdefghij", 4, 1)
    yield case("no overlap", "abcdefg", 3, 0)
    yield case("a text that is shorter than the overlap", "ab", 7, 3)
    yield case("no words", "", 4, 1)


def _flawed_chunks(slips: Slips, words: list[str], size: int, overlap: int) -> list[list[str]]:
    step = size if "no overlap" in slips else size - overlap
    if "step by overlap" in slips:
        step = overlap
    width = size
    if "too wide" in slips:
        step, width = size, size + overlap
    end = max(len(words) - overlap, 1) if words or "empty chunk" in slips else 0
    if "leftover" in slips or "no overlap" in slips or "too wide" in slips:
        end = len(words)
    elif "whole only" in slips:
        end = len(words) - size + 1
    elif "short text" in slips:
        end = len(words) - overlap
    return [words[start : start + width] for start in range(0, end, step)]


chunk = Exercise(
    title="chunking",
    reference=lambda words, size, overlap: _flawed_chunks(Slips(), words, size, overlap),
    cases=_documents,
    flawed=_flawed_chunks,
    mistakes={
        "leftover": "You go on after a chunk has reached the end, so your last chunk only repeats "
        "words of the one before. Stop at the first chunk that holds the last word.",
        "whole only": "You keep only chunks of the full size, so the end of a text can never be "
        "found. Keep a short last chunk.",
        "short text": "A text that is no longer than the overlap gets no chunk at all. It should "
        "get one.",
        "no overlap": "Your chunks do not overlap. Each should start `size - overlap` words after "
        "the one before.",
        "step by overlap": "You move on by `overlap` words. That is how many two neighbours share, "
        "so move on by `size - overlap`.",
        "too wide": "You add the overlap to the chunk. The overlap is part of its `size` words.",
        "empty chunk": "A text with no words gives one empty chunk. Return no chunks.",
    },
)


def _terms() -> Iterator[Case]:
    names = ("count", "length", "holders", "total", "k", "b")
    for about, values in {
        "a rare word in a long passage": (3, 1.7, 4, 200, 1.2, 0.75),
        "a common word in a short passage": (2, 0.4, 170, 230, 1.5, 0.6),
        "a word that comes once": (1, 1.1, 9, 50, 0.9, 0.4),
    }.items():
        yield Case(about, dict(zip(names, values, strict=True)))


def _weight(count: int, length: float, holders: int, total: int, k: float, b: float) -> float:
    rarity = math.log((total + 1) / (holders + 0.5))
    return rarity * count / (count + k * (1 - b + b * length))


def _flawed_weight(
    slips: Slips, count: int, length: float, holders: int, total: int, k: float, b: float
) -> float:
    if "fixed" in slips:
        k, b = 1.2, 0.75
    ratio = (total + ("no 1" not in slips)) / (holders + (0 if "no half" in slips else 0.5))
    ratio = total / holders if "plain ratio" in slips else ratio
    ratio = total + 1 / holders + 0.5 if "ratio brackets" in slips else ratio
    ratio = 1 / ratio if "upside down" in slips else ratio
    rarity = ratio if "no log" in slips else math.log(ratio, 10 if "base 10" in slips else math.e)
    rarity = math.log(total + 1) / (holders + 0.5) if "log early" in slips else rarity
    rarity = math.log2(ratio) if "base 2" in slips else rarity
    stretch = 1 if "no length" in slips else 1 - b + b * length
    stretch = 1 - b + length if "no b" in slips else stretch
    half_way = k * (1 - b) + b * length if "brackets" in slips else k * stretch
    share = count / (half_way if "no ceiling" in slips else count + half_way)
    share = 1 + half_way if "divisor brackets" in slips else share
    return (1 if "no rarity" in slips else rarity) * share * (k + 1 if "k + 1" in slips else 1)


weight = Exercise(
    title="BM25's weight for one word",
    reference=_weight,
    cases=_terms,
    flawed=_flawed_weight,
    mistakes={
        "brackets": "Your `k` multiplies only `1 - b`. It should multiply all of "
        "`1 - b + b * length`.",
        "no ceiling": "Your weight grows with the count for ever. Add the count to the divisor "
        "too, so that the share levels off at 1.",
        "no length": "You ignore the length, so a long passage wins by holding more words.",
        "no rarity": "You leave out the rarity, so *the* counts as much as any other word.",
        "no log": "You leave out the logarithm, so one very rare word would drown all the others.",
        "upside down": "Your rarity is upside down. The number of holders goes below the line.",
        "plain ratio": "Your rarity is log(total / holders). Add 1 above the line and 0.5 below.",
        "no 1": "Your rarity has `total` above the line. It should be `total + 1`.",
        "no half": "Your rarity has `holders` below the line. It should be `holders + 0.5`.",
        "ratio brackets": "Your rarity lacks its brackets: `(total + 1) / (holders + 0.5)`.",
        "log early": "Your logarithm covers only `total + 1`. It should cover the whole ratio.",
        "divisor brackets": "You divide the count by itself, and then add the rest. Put the whole "
        "divisor in brackets.",
        "no b": "You add `length` as it is. It should be `b * length`.",
        "base 2": "You take the logarithm to base 2. Use the natural one, `math.log`.",
        "base 10": "You take the logarithm to base 10. Use the natural one, `math.log`.",
        "k + 1": "You multiply by k + 1, as some accounts of BM25 do. That changes no ranking, "
        "but leave it out here, so that the share levels off at 1.",
        "fixed": "You use 1.2 and 0.75 in place of the arguments `k` and `b`.",
    },
)


def _weigh(count: int, length: float, holders: int, total: int) -> float:
    return _weight(count, length, holders, total, k=1.2, b=0.75)


def _collections() -> Iterator[Case]:
    for about, texts in {
        "three passages": ["red hat red", "red drum", "a drum a hat a box"],
        "four passages, one of them empty": ["hat", "", "box box hat", "hat"],
        "one passage": ["red hat"],
    }.items():
        yield Case(about, {"passages": [text.split() for text in texts], "weigh": _weigh})


def _flawed_index(
    slips: Slips, passages: list[list[str]], weigh: Callable[[int, float, int, int], float]
) -> dict[str, dict[int, float]]:
    kept = [words for words in passages if words or "empty dropped" not in slips]
    size = (lambda words: len(set(words))) if "distinct" in slips else len
    average = 1 if "raw length" in slips else sum(map(size, kept)) / len(kept)
    average = int(average) if "floored" in slips else average
    average = average * len(kept) if "not averaged" in slips else average
    if "average without empty" in slips:
        average = sum(map(size, kept)) / sum(map(bool, kept))
    size = (lambda words: len(set(words))) if "own distinct" in slips else size
    total = sum(map(len, kept)) if "total words" in slips else len(kept)
    index: dict[str, dict[int, float]] = {}
    for i, words in enumerate(passages):
        for word, count in Counter(words).items():
            seen = passages[: i + 1] if "so far" in slips else passages
            holders = sum(p.count(word) if "mentions" in slips else word in p for p in seen)
            length = average / size(words) if "upside down" in slips else size(words) / average
            counts = (total, holders) if "order" in slips else (holders, total)
            amount = weigh(1 if "once" in slips else count, length, *counts)
            if "overwritten" in slips or word not in index:
                index[word] = {}
            amount *= count if "added up" in slips else 1
            index[word][i + ("from one" in slips)] = amount
    return index


build_index = Exercise(
    title="an inverted index",
    reference=lambda *args: _flawed_index(Slips(), *args),
    cases=_collections,
    flawed=_flawed_index,
    mistakes={
        "mentions": "Your `holders` counts every mention of a word. It is the number of passages "
        "that hold it, so count each passage once.",
        "raw length": "Your `length` is the number of words. Divide it by the average.",
        "so far": "You weigh a word before you have seen the later passages. Count `holders` over "
        "all of them first.",
        "overwritten": "Each passage replaces a word's dictionary, so only the last is left. Add "
        "to the dictionary that is there.",
        "distinct": "You measure a passage by its different words. Count the repeats too.",
        "own distinct": "Your `length` counts a passage's different words, as `len` of a "
        "`Counter` does. Count the repeats too.",
        "not averaged": "You divide a passage's length by the words in all the passages. Divide it "
        "by their average.",
        "average without empty": "You leave an empty passage out of the average. It counts, with a "
        "length of 0.",
        "upside down": "Your `length` is upside down. Divide the passage's words by the average.",
        "order": "You pass `total` before `holders`. It is `weigh(count, length, holders, total)`.",
        "floored": "You round the average length down. Divide with `/`, and not `//`.",
        "total words": "Your `total` counts words. It is the number of passages.",
        "once": "You give every word a count of 1. Count how often it comes in the passage.",
        "added up": "You add a word's weight once for each mention. `count` allows for the repeats "
        "already, so weigh it once.",
        "from one": "You number the passages from 1. Start at 0.",
        "empty dropped": "You leave an empty passage out of the average and the total. It counts.",
    },
)


def _batches() -> Iterator[Case]:
    for about, axes, lengths in [
        ("texts of different lengths", Axes(B=3, T=5, D=7), [5, 2, 3]),
        ("one text with no padding", Axes(B=1, T=4, D=6), [4]),
    ]:
        hidden = axes.randn("B T D")
        mask = hidden.new_tensor([[t < n for t in range(axes["T"])] for n in lengths]).long()
        yield Case(about, {"hidden": hidden, "mask": mask}, axes)


def _flawed_pool(slips: Slips, hidden: Tensor, mask: Tensor) -> Tensor:
    keep = (1 - mask if "inverted" in slips else mask)[..., None]
    if "padding" in slips:
        keep = keep * 0 + 1
    if "unit first" in slips:
        hidden = F.normalize(hidden, dim=-1)
    mean = (hidden * keep).sum(1) / keep.sum(1).clamp(min=1)
    if "first token" in slips:
        mean = hidden[:, 0]
    if "as index" in slips:
        mean = hidden.gather(1, mask[..., None].expand_as(hidden)).mean(1)
    if "no unit" in slips:
        return mean
    if "whole batch" in slips:
        return mean / mean.norm()
    return F.normalize(mean, dim=0 if "batch axis" in slips else -1)


pool = Exercise(
    title="one vector for a text",
    reference=lambda hidden, mask: F.normalize((hidden * mask[..., None]).sum(1), dim=-1),
    cases=_batches,
    flawed=_flawed_pool,
    mistakes={
        "padding": "You average over the padding too, so a text's vector depends on what shares "
        "its batch. Multiply by the mask first.",
        "no unit": "Your vectors are not of length 1, so a long one would match everything. "
        "Divide each by its norm.",
        "first token": "You take the first token's vector. Some encoders are trained for that, but "
        "this one is trained for the mean.",
        "as index": "You index with a mask of integers, which picks tokens 0 and 1 again and "
        "again. Use `mask.bool()`, or multiply by the mask.",
        "inverted": "You keep the padding and drop the text. The mask is 1 on real tokens.",
        "batch axis": "You normalise over the batch. Normalise each text's vector, the last axis.",
        "whole batch": "You divide by the norm of the whole batch. Give `norm` the last axis, "
        "with `keepdim=True`.",
        "unit first": "You scale each token's vector before the mean. Take the mean first, and "
        "scale that.",
    },
)
