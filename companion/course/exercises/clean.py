"""The exercises of "Clean a corpus"."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from companion.course.exercise import Case, Exercise, Slips


def _texts() -> Iterator[Case]:
    yield Case("a phrase that repeats itself", {"text": "To be or not to be", "k": 4})
    yield Case("Chinese, which has no spaces", {"text": "渔船回到了港口", "k": 3})
    yield Case("a text shorter than k", {"text": "Hi", "k": 5})
    yield Case("an empty text", {"text": "", "k": 3})


def _flawed_shingles(slips: Slips, text: str, k: int) -> Any:
    if len(text) < k and "short" not in slips:
        return [text] if "list" in slips else set(text) if "set of text" in slips else {text}
    text = text.lower() if "lower" in slips else text
    units = text.split() if "words" in slips else list(text)
    stop = len(units) if "tails" in slips else len(units) - k + ("no last" not in slips)
    size, glue = k - ("narrow" in slips), " " if "words" in slips else ""
    starts = range(0, stop, k if "no overlap" in slips else 1)
    runs = [glue.join(units[i : k if "end at k" in slips else i + size]) for i in starts]
    return runs if "list" in slips else set(runs)


shingles = Exercise(
    title="the shingles of a text",
    reference=lambda text, k: {text[i : i + k] for i in range(max(1, len(text) - k + 1))},
    cases=_texts,
    flawed=_flawed_shingles,
    mistakes={
        "short": "A text shorter than `k` gets no shingles, so its similarity to another would "
        "be 0 / 0. Make the whole text its one shingle.",
        "no last": "You miss the last shingle. A text of n characters has n − k + 1 runs.",
        "tails": "Your last shingles are shorter than `k`, because a slice stops quietly at the "
        "end. The last one starts at `len(text) - k`.",
        "no overlap": "You move `k` characters at a time. One inserted letter would then change "
        "every later shingle. Move by one.",
        "list": "You return a list. Return a set: we need `&` and `|`, and each run only once.",
        "words": "You take runs of words, and a Chinese sentence is then one word. Take runs of "
        "characters.",
        "narrow": "Your shingles are one character short. A slice leaves out its end, so "
        "`text[i : i + k]` has `k` characters.",
        "end at k": "Every slice of yours ends at `k`. It should end at `i + k`.",
        "set of text": "`set(text)` is the set of its characters. The set that holds the whole "
        "text is `{text}`.",
        "lower": "You change the case. That is a good idea, but a separate step: take the text "
        "as it comes.",
    },
)


def _hashes() -> Iterator[Case]:
    for count, functions, smallest in [(7, 4, 2), (6, 9, 0)]:
        about = f"{count} shingles and {functions} functions"
        ids, scale, shift = (torch.randint(1, 1009, (n,)) for n in (count, functions, functions))
        ids[0] = smallest
        yield Case(about, {"ids": ids, "scale": scale, "shift": shift, "prime": 1009})


def _flawed_signature(slips: Slips, ids: Tensor, scale: Tensor, shift: Tensor, prime: int) -> Any:
    shift = 0 * shift if "no shift" in slips else shift
    ids = ids[ids != 0] if "no zero" in slips else ids
    if "swapped" in slips:
        scale, shift = shift, scale
    shift = scale * shift if "shift first" in slips else shift
    table = (ids if "no table" in slips else ids[:, None]) * scale
    table = table + shift if {"no remainder", "late"} & slips else (table + shift) % prime
    if "both" in slips:
        return table.min(dim=0)
    if "argmin" in slips:
        return table.argmin(dim=0)
    axis = (0, 1) if "one number" in slips else 1 if "axis" in slips else 0
    least = table.amax(dim=axis) if "max" in slips else table.amin(dim=axis)
    least = least % prime if "late" in slips else least
    return least.sort().values if "sorted" in slips else least


signature = Exercise(
    title="a MinHash signature",
    reference=lambda ids, scale, shift, prime: ((ids[:, None] * scale + shift) % prime).amin(0),
    cases=_hashes,
    flawed=_flawed_signature,
    mistakes={
        "axis": "You take each shingle's smallest value. Take each function's smallest, over "
        "the shingles, so that every text gets a signature of the same size.",
        "no table": "You pair each shingle with one function. Every function must see every "
        "shingle: `ids[:, None] * scale` makes the table.",
        "one number": "You take the smallest value of the whole table. Keep one for each function.",
        "no remainder": "Your sum is not reduced by `% prime`, so the same shingle wins every "
        "time. `%` binds tighter than `+`: put brackets round the whole sum, and then `% prime`.",
        "late": "You take the remainder after the minimum. It is the remainder that shuffles "
        "the shingles, so it must come first.",
        "both": "`min(dim=...)` returns values and indices. Take `.values`, or call `amin`.",
        "argmin": "You return where the smallest value is. A shingle has a different place in "
        "each text, and the same value in all: return the value.",
        "shift first": "You add `shift` before you multiply. Multiply by `scale` first, and then "
        "add.",
        "swapped": "`scale` and `shift` have changed places. Multiply by `scale`, and add `shift`.",
        "no shift": "You leave out `shift`. Add it before taking the remainder.",
        "max": "You keep the largest value. That would work too, but only if everyone did it. "
        "MinHash keeps the smallest.",
        "no zero": "You leave out the id 0. It is a shingle like any other.",
        "sorted": "You sort the signature. Two signatures are compared place by place, so each "
        "function must keep its place.",
    },
    gradients=False,
)


def _signatures() -> Iterator[Case]:
    yield Case("six values in bands of two", {"values": [52, 7, 31, 90, 52, 7], "rows": 2})
    yield Case("ten values in bands of five", {"values": [9, 4, 8, 1, 6, 3, 7, 2, 5, 0], "rows": 5})


def _flawed_buckets(slips: Slips, values: list[int], rows: int) -> Any:
    rows = len(values) // rows if "bands for rows" in slips else rows
    count = len(values) // rows - ("no last" in slips)
    starts = range(len(values) - rows + 1) if "overlap" in slips else range(0, count * rows, rows)
    starts = range(count) if "not scaled" in slips else starts
    found: list[Any] = []
    for number, start in enumerate(starts, "from 1" in slips):
        band = values[start : rows if "end at rows" in slips else start + rows]
        band = values[number::count] if "strided" in slips else band
        key = tuple(sorted(band) if "sorted" in slips else band)
        found.append(key if "no number" in slips else (start if "offset" in slips else number, key))
    return found if "list" in slips else set(found)


buckets = Exercise(
    title="the buckets of a signature",
    reference=lambda values, rows: _flawed_buckets(Slips(), values, rows),
    cases=_signatures,
    flawed=_flawed_buckets,
    mistakes={
        "no number": "You leave out the band's number. Equal values in different bands come from "
        "different functions, and prove nothing.",
        "offset": "You label a band with the place where it starts. Label it with its number: "
        "0, 1, 2.",
        "bands for rows": "You make `rows` bands. `rows` is the size of each band.",
        "end at rows": "Every slice of yours ends at `rows`, so the later bands are empty. A band "
        "ends at its start plus `rows`.",
        "strided": "Your bands take values from all over the signature. A band is `rows` "
        "neighbours.",
        "not scaled": "Band `i` starts at `i` in your code. It starts at `i * rows`.",
        "overlap": "Your bands overlap, as shingles do. Each value belongs to one band only, "
        "which is what makes the bands independent chances.",
        "no last": "You miss the last band. There are `len(values) // rows` of them.",
        "sorted": "You sort each band. Keep the order: each place has its own function.",
        "from 1": "You number the bands from 1. Start at 0.",
        "list": "You return a list. Return a set, so that `&` finds the buckets that two share.",
    },
    errors={"unhashable type: 'list'": "A set cannot hold a list. Make each band a `tuple`."},
)


def _corpora() -> Iterator[Case]:
    first, other = [0, 2, 3, 4, 5, 6], [21, 22, 23, 24, 25, 26]
    cousin = [0, 2, 13, 14, 15, 16]  # it shares a bucket with `first`, and nothing else
    corpora = {
        "a copy of the first document": [first, other, [0, 2, 3, 4, 5, 9]],
        "two that share a bucket and little else": [first, cousin],
        "two that agree in exactly half": [other, first, [0, 2, 3, 14, 15, 16]],
        "two that agree in half, and share no bucket": [first, [0, 12, 3, 14, 5, 16]],
        "a copy of a dropped copy": [other, first, [0, 2, 3, 4, 7, 8], [31, 32, 3, 4, 7, 8]],
        "a copy of the first in a bucket": [other, first, cousin, [0, 2, 3, 7, 5, 8]],
        "a copy of the second in a bucket": [other, first, cousin, [0, 2, 13, 9, 15, 1]],
        "the same values in other places": [first, [0, 2, 4, 3, 6, 5]],
        "no documents": [],
    }
    for about, signatures in corpora.items():
        yield Case(about, {"signatures": signatures, "rows": 2, "threshold": 0.5})
    signatures = [other, first, [0, 2, 3, 4, 7, 8], [9, 2, 3, 4, 5, 6], list(other)]
    yield Case("bands of three", {"signatures": signatures, "rows": 3, "threshold": 0.8})


def _is_copy(slips: Slips, a: list[int], b: list[int], rows: int, threshold: float) -> bool:
    share = sum(x == y for x, y in zip(a, b, strict=True)) / len(a)
    if "as sets" in slips:
        share = len(set(a) & set(b)) / len(a)
    if "jaccard" in slips:
        share = len(set(a) & set(b)) / len(set(a) | set(b))
    if "by bands" in slips:
        share = len(buckets.reference(a, rows) & buckets.reference(b, rows)) * rows / len(a)
    return "unconfirmed" in slips or (share > threshold if "above" in slips else share >= threshold)


def _flawed_deduplicate(
    slips: Slips, signatures: list[list[int]], rows: int, threshold: float
) -> Any:
    kept: list[int] = []
    filed: dict[Any, list[int]] = {}
    for number, values in enumerate(signatures):
        own = buckets.reference(values, rows)
        found = {other for bucket in own for other in filed.get(bucket, [])}
        found = {other for each in filed.values() for other in each} if "all" in slips else found
        found = found - {0} if "no zero" in slips else found
        found = found | {number} if "itself" in slips else found
        alike = [_is_copy(slips, values, signatures[other], rows, threshold) for other in found]
        is_copy = bool(alike) and (all(alike) if "every one" in slips else any(alike))
        if not is_copy:
            kept.append(number)
        for bucket in own if not is_copy or "copies filed" in slips else ():
            members = [*filed.get(bucket, []), number]
            members = members[:1] if "first only" in slips else members
            filed[bucket] = members[-1:] if "last only" in slips else members
    if "dropped" in slips:
        return [number for number in range(len(signatures)) if number not in kept]
    return [signatures[number] for number in kept] if "signatures" in slips else kept


deduplicate = Exercise(
    title="the deduplicator",
    reference=lambda *args: _flawed_deduplicate(Slips(), *args),
    cases=_corpora,
    flawed=_flawed_deduplicate,
    mistakes={
        "unconfirmed": "You drop every document that shares a bucket with a kept one. That makes "
        "it only a candidate: count the places that agree, divide by the signature's length, and "
        "compare that share with `threshold`.",
        "all": "You compare each document with every kept one, which is the work that buckets "
        "save. Compare it only with those that share a bucket with it.",
        "copies filed": "You put dropped documents in the buckets too, so a document can be lost "
        "with nothing like it kept. Add only those that you keep.",
        "above": "A document that agrees in exactly `threshold` is a copy too. Use `>=`.",
        "last only": "Each document replaces the last one in its bucket. Keep a list for each.",
        "first only": "A bucket of yours holds only its first document. Keep a list for each.",
        "itself": "You add a document to its buckets before you look in them, so it is a copy of "
        "itself. Look first.",
        "no zero": "You miss the copies of document 0, because Python takes 0 for false. Test the "
        "comparison, and not the document's number.",
        "every one": "You drop a document only if it is like all of its candidates. One is enough.",
        "as sets": "You count the values that both signatures hold anywhere. Each place has its "
        "own hash function, so compare them place by place.",
        "jaccard": "You take the Jaccard similarity of the signatures. The estimate of J is the "
        "share of the places in which they agree.",
        "by bands": "You take the share of the bands that agree. Take the share of the values.",
        "dropped": "You return the copies. Return the documents to keep.",
        "signatures": "You return the signatures that you keep. Return their indices.",
    },
    gradients=False,
)
