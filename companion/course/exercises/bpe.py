"""BPE by hand: count pairs, merge one, train, and encode a word by rank."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._bpe_counting import COUNT_MISTAKES, Word, flawed_count
from companion.course.exercises._bpe_training import (
    NEXT_ID,
    REPEATS,
    TRAIN_MISTAKES,
    Pair,
    Words,
    flawed_train,
)

Ranks = Mapping[Pair, int]


def _word(pieces: str) -> list[bytes]:
    return pieces.encode().split()


def _pair(pieces: str) -> Pair:
    left, right = _word(pieces)
    return left, right


# Counting


def count_pairs(words: Sequence[tuple[Word, int]]) -> Counter[Pair]:
    counts: Counter[Pair] = Counter()
    for word, times in words:
        for pair in pairwise(word):
            counts[pair] += times
    return counts


def _count_cases() -> Iterator[Case]:
    for about, words in {
        "two words that share a pair": {"t e a m": 5, "e a t": 3},
        "a word that repeats a pair": {"b a n a n a": 2, "a n": 7},
        "a piece with two different neighbours": {"t o t a l": 3},
        "pieces of several bytes": {"t r ai n": 4, "r ai l s": 3},
        "a run of equal pieces": {"z z z": 2, "b u z z": 5},
        "a word of one piece": {"rain": 6, "i t": 2},
    }.items():
        yield Case(about, {"words": [(_word(word), times) for word, times in words.items()]})
    yield Case(
        "no words", {"words": []}, diagnosis="With no words there are no pairs: return `{}`."
    )


count = Exercise(
    title="counting pairs",
    reference=count_pairs,
    cases=_count_cases,
    flawed=flawed_count,
    mistakes=COUNT_MISTAKES,
    errors={
        r"^KeyError": "A pair has no count the first time that you meet it. Use a `Counter`, or "
        "`counts.get(pair, 0)`.",
        r"^IndexError": "The last piece has no neighbour on its right. Stop at `len(word) - 1`.",
        r"'list' object has no attribute '(items|keys|values)'": "`words` is a list, not a "
        "dictionary. Write `for word, times in words`.",
        r"unhashable type: 'list'": "Your key is or holds a list. A slice such as `word[i:i + 2]` "
        "is one, and so is the word itself. Unpack `for word, times in words`, and use the tuple "
        "`(word[i], word[i + 1])`.",
    },
    gradients=False,
)

# Merging


def merge_pair(word: Word, pair: Pair) -> list[bytes]:
    merged, i = [], 0
    while i < len(word):
        step = 2 if tuple(word[i : i + 2]) == tuple(pair) else 1
        merged.append(b"".join(word[i : i + step]))
        i += step
    return merged


def _merge_cases() -> Iterator[Case]:
    for about, (word, pair) in {
        "a pair in the middle": ("t r a i n s", "a i"),
        "a pair that occurs twice in a row": ("b a n a n a", "a n"),
        "a pair at each end": ("e d i t e d", "e d"),
        "a word that holds each half alone": ("t a h t h e", "t h"),
        "a word that holds the pair backwards": ("n o o n", "o n"),
        "pieces of several bytes": ("t r ai n", "r ai"),
        "the same bytes, cut elsewhere": ("ra i r ai l", "r ai"),
        "three equal pieces": ("z z z", "z z"),
        "four equal pieces": ("b z z z z", "z z"),
        "a word without the pair": ("s u n", "a i"),
        "a word of one piece": ("a", "a i"),
    }.items():
        yield Case(about, {"word": _word(word), "pair": _pair(pair)})
    for about, (pieces, halves) in {
        "a piece that only ends with the left half": (_word("r ai n i n g"), _pair("i n")),
        "a piece that only starts with the right half": (_word("t he t h"), _pair("t h")),
        "a word that starts with a space": ([b" ", b"a", b"t"], (b" ", b"a")),
    }.items():
        yield Case(
            about,
            {"word": pieces, "pair": halves},
            diagnosis="Compare whole pieces, in the list. If you join them and use `replace` or "
            "`split`, part of a piece can match, and a piece may itself hold a space.",
        )


def _flawed_match(slips: Slips, here: Word, pair: Pair) -> bool:
    if len(here) < 2 or "nothing" in slips:
        return False
    if "left only" in slips:
        return here[0] == pair[0]
    if "either half" in slips:
        return here[0] == pair[0] or here[1] == pair[1]
    if "any order" in slips:
        return here[0] in pair and here[1] in pair
    if "joined" in slips:
        return b"".join(here) == b"".join(pair)
    return tuple(here) == pair


def _flawed_merge(slips: Slips, word: Word, pair: Pair) -> Any:
    if "from the right" in slips:
        mirrored = merge_pair([piece[::-1] for piece in word[::-1]], (pair[1][::-1], pair[0][::-1]))
        return [piece[::-1] for piece in mirrored[::-1]]
    new = (
        pair if "tuple" in slips else pair[1] + pair[0] if "backwards" in slips else b"".join(pair)
    )
    merged: list[Any] = []
    i, done, covered = 0, False, False
    while i < len(word):
        is_last = i == len(word) - 1
        allowed = not done and not ("not at the end" in slips and i == len(word) - 2)
        if allowed and _flawed_match(slips, word[i : i + 2], pair):
            merged += list(new) if "extend" in slips else [new]
            done, covered = "first only" in slips, "overlaps" in slips
            if "skips a turn" in slips:
                merged += word[i + 2 : i + 3]
            short = {"keeps right", "overlaps"} & slips
            i += 1 if short else 3 if {"skips a turn", "eats next"} & slips else 2
        else:
            if not (covered or "only merged" in slips or (is_last and "no last" in slips)):
                merged.append(word[i])
            i, covered = i + 1, False
    if "last twice" in slips and i == len(word) and merged[-1] == new:
        merged.append(word[-1])
    return merged


merge = Exercise(
    title="merging a pair",
    reference=merge_pair,
    cases=_merge_cases,
    flawed=_flawed_merge,
    mistakes={
        "keeps right": "After a merge you move on by one piece, so the right half is used again. "
        "Move on by two. (In a `for` loop, `i += 1` has no effect on the next turn: use `while`.)",
        "no last": "You lose the last piece whenever it is not part of a merge. The loop must "
        "reach it, even though no pair starts there.",
        "first only": "You merge only the first occurrence. Carry on to the end of the word.",
        "nothing": "Nothing is ever merged. A slice of a list never equals a tuple, nor does one "
        "piece: compare `(word[i], word[i + 1])` with `pair`. And return the new list, not `word`.",
        "last twice": "You always append the last piece, even when a merge has just used it.",
        "not at the end": "You miss a pair at the very end of the word. Your bound is one too "
        "tight: a pair may start at `len(word) - 2`.",
        "tuple": "You put the pair itself in the word. The new piece is one `bytes`: "
        "`pair[0] + pair[1]`.",
        "left only": "You test only the left piece, so it swallows whatever follows. Test both.",
        "either half": "You merge when either half matches. Both must: `and`, not `or`.",
        "any order": "You test whether each piece is `in pair`, which ignores their order.",
        "joined": "You compare the joined bytes, so `ra i` passes for `r ai`. Those are different "
        "pairs: compare the two pieces.",
        "overlaps": "Your merges overlap: in `z z z` the middle piece is used twice. Once a piece "
        "is merged, step past it.",
        "from the right": "You work from the right, so `z z z` becomes `z zz`. Go from the left.",
        "skips a turn": "After a merge you pass over the next piece without testing it, and miss a "
        "pair that follows at once.",
        "eats next": "After a merge you move on by three, and lose a piece. Is there an `i += 1` "
        "that runs after `i += 2`?",
        "only merged": "You keep only the merged pieces. Copy the others across as well.",
        "backwards": "You join the halves the wrong way round. The new piece is left + right.",
        "extend": "You add the new piece with `+=` or `extend`, which takes `bytes` apart into "
        "numbers. Use `append`.",
    },
    errors={
        r"^IndexError": "You read past the end of the word. Test `i + 1 < len(word)` before you "
        "look at `word[i + 1]`, and do not shorten a list while you loop over its old length.",
        r"expected str instance|concat.*(str|bytes)": "The pieces are `bytes`, not `str`. Join "
        'them with `+`, or with `b"".join`.',
        r"'bytes' object cannot be interpreted": "The pieces are `bytes` already. Join them with "
        "`pair[0] + pair[1]`.",
        r"^TooSlow": "Your loop never ends. Move `i` forward on both paths: by two after a merge, "
        "and by one otherwise.",
    },
    gradients=False,
    seconds=1,
)

# Training


def train_bpe(words: Words, n_merges: int, alphabet: Word) -> tuple[list[Pair], dict[bytes, int]]:
    merges: list[Pair] = []
    ids = {piece: i for i, piece in enumerate(alphabet)}
    while len(merges) < n_merges and (counts := count_pairs(words)):
        best = min(counts, key=lambda pair: (-counts[pair], ids[pair[0]], ids[pair[1]]))
        words = [(merge_pair(word, best), times) for word, times in words]
        merges.append(best)
        ids[best[0] + best[1]] = len(ids)
    return merges, ids


def _train_cases() -> Iterator[Case]:
    def case(about: str, words: dict[str, int], n: int, alphabet: str, diagnosis: str = "") -> Case:
        spelled = [(_word(" ".join(word)), times) for word, times in words.items()]
        args = {"words": spelled, "n_merges": n, "alphabet": _word(" ".join(alphabet))}
        return Case(about, args, diagnosis=diagnosis)

    yield case(
        "merges that build on each other", {"hat": 4, "at": 3, "hats": 1, "so": 2}, 3, "ahost"
    )
    yield case("pairs that tie", {"ab": 2, "cd": 2, "bc": 2, "da": 2}, 2, "cadb")
    yield case("tied pairs with the same left piece", {"ab": 3, "ad": 3, "ac": 3}, 2, "dcab")
    yield case("a tie between an old piece and a new one", {"abc": 2, "ab": 3, "dc": 2}, 2, "abcd")
    yield case("a run of equal pieces", {"zzzzz": 2, "az": 1}, 4, "za")
    yield case("no merges", {"ab": 2}, 0, "ba")
    stop = "When no pair is left, stop, and return the merges and the ids that you have so far."
    yield case("more merges than the words allow", {"abc": 2, "ab": 1}, 5, "abc", stop)
    yield case("no words", {}, 2, "ab", stop)


def _no_merge_comes_twice(answer: Any, case: Case) -> str | None:
    merges, _ = answer(*case.args.values())
    pairs = [pair for pair in merges if isinstance(pair, tuple)]
    return REPEATS if len(set(pairs)) < len(pairs) else None


def _ids_follow_the_merges(answer: Any, case: Case) -> str | None:
    right_merges, right_ids = train_bpe(*case.args.values())
    merges, ids = answer(*case.args.values())
    if list(merges) != right_merges or ids == right_ids:
        return None
    return (
        "Your merges are right, but `ids` is not. It is a dict from each piece to its id: first "
        f"the alphabet, in order from 0, then `left + right` for each merge. {NEXT_ID}"
    )


train = Exercise(
    title="training BPE",
    reference=train_bpe,
    cases=_train_cases,
    flawed=partial(flawed_train, count_pairs, merge_pair),
    mistakes=TRAIN_MISTAKES,
    errors={
        r"(min|max)\(\) (arg is an empty|iterable argument is empty)": "There is no pair to choose "
        "from. Once every word is one piece, the counts are empty: test for that, and stop.",
        r"^KeyError: b'": "You look up a piece that has no id. Start `ids` from the alphabet, and "
        "add each new piece, `left + right`, as soon as you make it: it can be half of a pair.",
        r"^ValueError: b'.*is not in list": "You look for a piece in a list that lacks it. A "
        "merged piece is not in the alphabet, so look its id up in `ids`.",
    },
    properties=[_no_merge_comes_twice, _ids_follow_the_merges],
    gradients=False,
    seconds=1,
)

# Encoding


def encode_word(word: Word, ranks: Ranks) -> list[bytes]:
    while known := [pair for pair in pairwise(word) if pair in ranks]:
        word = merge_pair(word, min(known, key=ranks.__getitem__))
    return list(word)


def _encode_cases() -> Iterator[Case]:
    for about, (word, merges) in {
        "two merges that want the same piece": ("h e r s", "e r, h e"),
        "merges that build on each other": ("s t r a i n", "a i, r ai, rai n, t rain"),
        "a word that becomes one piece": ("t h e n", "o f, t h, e n, th e, th en"),
        "an early merge on the left": ("t h e m e", "o f, t h, h e, m e"),
        "a pair that occurs twice": ("b a n a n a s", "o f, b a, a n, n a"),
        "a new pair that outranks an old one": ("s t o n e", "o f, t o, to n, n e, s t"),
        "a merge that opens a pair on its left": ("s h o p", "i n, o p, h op"),
        "three equal pieces": ("z z z", "o f, z z"),
        "two merged pieces that meet": ("m a m a s", "o f, m a, ma ma"),
        "a word with no known pair": ("s k y", "a i, r ai"),
        "a word of one piece": ("a", "a i"),
    }.items():
        ranks = {_pair(pair): rank for rank, pair in enumerate(merges.split(","))}
        yield Case(about, {"word": _word(word), "ranks": ranks})
    yield Case(
        "no merges at all",
        {"word": _word("s k y"), "ranks": {}},
        diagnosis="When `ranks` is empty, no merge applies: return the pieces as they are.",
    )
    many = [*((b"#", str(i).encode()) for i in range(1200)), _pair("o x")]
    yield Case(
        "a merge that was learned late",
        {"word": _word("b o x"), "ranks": {pair: rank for rank, pair in enumerate(many)}},
        diagnosis="Your stand-in for a missing pair is smaller than a real rank. Use `math.inf`.",
    )


def _sweep(word: Word, ranks: Ranks, grows: bool) -> list[bytes]:
    """One pass from the left, which takes any known pair that it meets."""
    pieces, i = list(word), 0
    while i < len(pieces) - 1:
        if (pieces[i], pieces[i + 1]) in ranks:
            pieces[i : i + 2] = [pieces[i] + pieces[i + 1]]
            if grows:
                continue
        i += 1
    return pieces


def _longest_match(word: Word, ranks: Ranks) -> list[bytes]:
    vocab = {*word, *(left + right for left, right in ranks)}
    rest, pieces = b"".join(word), []
    while rest:
        pieces.append(max((piece for piece in vocab if rest.startswith(piece)), key=len))
        rest = rest[len(pieces[-1]) :]
    return pieces


def _flawed_choice(slips: Slips, word: Word, ranks: Ranks) -> Pair | None:
    pairs = list(pairwise(word[:-1] if "no last" in slips else word))
    known = [pair for pair in pairs if pair in ranks]
    if not known or ("unknown wins" in slips and known != pairs):
        return None
    if "leftmost" in slips or "rightmost" in slips:
        return known[0 if "leftmost" in slips else -1]
    if "alphabetical" in slips:
        return min(known)
    if "commonest" in slips:
        return max(known, key=known.count)
    best = (max if "highest" in slips else min)(known, key=ranks.__getitem__)
    return None if "stops at 0" in slips and ranks[best] == 0 else best


def _flawed_encode(slips: Slips, word: Word, ranks: Ranks) -> Any:
    if "unchanged" in slips:
        return word
    if "ignores 0" in slips:
        ranks = {pair: rank for pair, rank in ranks.items() if rank}
    if "stale pairs" in slips:
        ranks = {pair: rank for pair, rank in ranks.items() if pair in pairwise(word)}
    if "sweep" in slips or "growing sweep" in slips:
        return _sweep(word, ranks, grows="growing sweep" in slips)
    if "longest" in slips:
        return _longest_match(word, ranks)
    if {"replay backwards", "replay stops", "replay sorted"} & slips:
        order = sorted(ranks) if "replay sorted" in slips else list(ranks)
        for step in order[::-1] if "replay backwards" in slips else order:
            if "replay stops" in slips and step not in pairwise(word):
                break
            word = merge_pair(word, step)
        return word
    while "in rounds" in slips and (known := [pair for pair in pairwise(word) if pair in ranks]):
        for step in sorted(known, key=ranks.__getitem__):
            word = merge_pair(word, step)
    while pair := _flawed_choice(slips, word, ranks):
        if "stops at two" in slips and len(word) == 2:
            break
        word = merge_pair(word, pair)
        if "one merge" in slips:
            break
    return word


IN_ORDER = "Of all the known pairs in the word, merge the one with the lowest rank."

encode = Exercise(
    title="encoding a word",
    reference=encode_word,
    cases=_encode_cases,
    flawed=_flawed_encode,
    mistakes={
        "leftmost": f"You merge the first known pair from the left, whatever its rank. {IN_ORDER}",
        "highest": "You take the highest rank. Rank 0 was learned first and goes first: use `min`.",
        "one merge": "You stop after one merge. Look again, until no known pair is left. If you "
        "keep the lowest rank so far, reset it before each look.",
        "in rounds": "You merge all the known pairs before you look again. A merge can make a new "
        "pair that outranks the rest, so look again after each one.",
        "stale pairs": "You list the pairs only once. A merge makes new neighbours, which may "
        "merge in their turn: list them again after each one.",
        "unchanged": "The word comes back as it went in. `merge` returns a new list, so keep it: "
        "`word = merge(word, pair)`. And look pairs up as tuples, `(left, right)`.",
        "unknown wins": "You stop as soon as any pair is missing from `ranks`. Leave such pairs "
        "out, or rank them at infinity (not 0 or −1), and stop only when none is known.",
        "ignores 0": "You never use the merge of rank 0, because 0 counts as false. Test "
        "`pair in ranks`.",
        "stops at 0": "You stop when the best rank is 0, because 0 counts as false. Compare with "
        "`is None`.",
        "sweep": "You make one pass from the left, and never look at the ranks or at the pieces "
        f"that you have made. {IN_ORDER} Then look again.",
        "growing sweep": f"You grow each piece from the left, whatever the ranks say. {IN_ORDER}",
        "alphabetical": "You take the pair that comes first in the alphabet. Give `min` a key: "
        "`key=ranks.get`.",
        "rightmost": f"You merge the last known pair that you see, whatever its rank. {IN_ORDER}",
        "commonest": f"You merge the word's commonest pair, as in training. {IN_ORDER}",
        "longest": "You take the longest piece that fits. BPE follows its merges, which can cut "
        f"the word elsewhere. {IN_ORDER}",
        "no last": "You never look at the last pair of the word. There are `len(word) - 1` pairs.",
        "stops at two": "You stop when two pieces are left, but those two may merge as well.",
        "replay backwards": "You replay the merges from last to first. Start at rank 0.",
        "replay sorted": "You replay the merges in alphabetical order: `sorted(ranks)` sorts the "
        "pairs. Sort by rank, with `key=ranks.get`.",
        "replay stops": "You stop at the first merge that is not in the word. Skip it: a later one "
        "may still apply.",
    },
    errors={
        r"(min|max)\(\) (arg is an empty|iterable argument is empty)": "There is no pair to choose "
        "from: the word is down to one piece, or none of its pairs is known. Test for that before "
        "you call `min`, and return the word.",
        r"^KeyError|not supported between.*NoneType": "Most pairs are not in `ranks`. Keep only "
        "those that are, or use `ranks.get(pair, math.inf)`.",
        r"'int' object is not (subscriptable|iterable)|unpack non-iterable int": "You use a rank "
        "where a pair is needed. `min(pairs, key=ranks.get)` gives the pair itself.",
        r"^TooSlow": "Your loop never ends. Keep what `merge` returns, list the pairs again after "
        "each merge, and stop when none of them is in `ranks`.",
    },
    gradients=False,
    seconds=1,
)
