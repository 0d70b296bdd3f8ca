"""What goes wrong in the loop that trains BPE."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from companion.course.exercise import Slips
from companion.course.exercises._bpe_counting import Word

Pair = tuple[bytes, bytes]
Words = Sequence[tuple[Word, int]]

TIE_RULE = "Take the lowest left id, then the lowest right id."
NEXT_ID = "A new piece takes the next free id, which is `len(ids)` before you add it."
REPEATS = (
    "The same pair wins again and again. Keep the merged words (`merge` returns a new list), and "
    "count their pairs afresh each time round."
)

TRAIN_MISTAKES = {
    "first tie": f"When counts tie, you take the pair that was counted first. {TIE_RULE}",
    "bytes tie": "When counts tie, you compare the pieces themselves, in alphabetical order. "
    f"Compare their ids. {TIE_RULE}",
    "highest ids": "When counts tie, you take the highest ids. The count should be high and the "
    "ids low, so negate one or the other in your key.",
    "rarest": "You merge the rarest pair. With `min`, negate the count.",
    "stale words": REPEATS,
    "counts once": "You count only once, and work down that list. A merge removes some pairs and "
    "makes new ones, so count again after each.",
    "one more": "You make one merge too many. Stop when `len(merges)` reaches `n_merges`.",
    "one fewer": "You make one merge too few. There should be `n_merges` of them.",
    "from 256": f"You number the new pieces from 256, but an alphabet can have any size. {NEXT_ID}",
    "all bytes": "You start `ids` from the 256 bytes. Start from `alphabet`, in its own order.",
    "skips an id": f"You leave a gap after the alphabet's ids. Ids start at 0. {NEXT_ID}",
    "reuses an id": f"Your first new piece has the id of the alphabet's last. {NEXT_ID}",
    "ranks": f"You give a new piece its rank as its id, which the alphabet has used. {NEXT_ID}",
    "joined merges": "Your list of merges holds the joined pieces, which forget where the halves "
    "met. Record each pair, `(left, right)`.",
    "flat merges": "You add each pair to the merges with `+=` or `extend`, which takes it apart. "
    "Use `append`.",
    "left only": "When the counts and the left pieces both tie, you do not look at the right "
    f"piece. {TIE_RULE}",
    "right first": f"When counts tie, you look at the right piece first. {TIE_RULE}",
    "sum of ids": f"When counts tie, you add the two ids. Compare them in turn. {TIE_RULE}",
    "highest bytes": "When counts tie, you take the pair that comes last in alphabetical order. "
    f"Compare ids. {TIE_RULE}",
    "last tie": f"When counts tie, you take the pair that was counted last. {TIE_RULE}",
    "vocabulary size": "You stop when the vocabulary has `n_merges` entries. `n_merges` counts "
    "only the merges, and not the alphabet.",
    "early return": "You stop after the first merge. Is `return` inside the loop?",
    "stops at one": "You stop when the best pair occurs only once. Go on while any pair is left.",
    "times lost": "After the first merge, every word counts once. Keep each word's `times`.",
    "drops words": "After a merge you keep only the words that held the pair. Keep the others too.",
    "swapped": "You return the ids first. Return `(merges, ids)`.",
    "merges only": "You return only the merges. Return `(merges, ids)`.",
    "inverted ids": "Your dictionary goes from id to piece. It should go from piece to id.",
}


def _flawed_winner(slips: Slips, counts: Mapping[Pair, int], ids: Mapping[bytes, int]) -> Pair:
    top = min(counts.values()) if "rarest" in slips else max(counts.values())
    tied = [pair for pair in counts if counts[pair] == top]
    if "first tie" in slips or "last tie" in slips:
        return tied[0 if "first tie" in slips else -1]
    if "bytes tie" in slips or "highest bytes" in slips:
        return min(tied) if "bytes tie" in slips else max(tied)

    def key(pair: Pair) -> tuple[int, ...]:
        left, right = ids[pair[0]], ids[pair[1]]
        if "left only" in slips or "sum of ids" in slips:
            return (left + right * ("sum of ids" in slips),)
        return (right, left) if "right first" in slips else (left, right)

    return max(tied, key=key) if "highest ids" in slips else min(tied, key=key)


def _flawed_result(slips: Slips, merges: list[Pair], ids: dict[bytes, int]) -> Any:
    listed: list[Any] = merges
    if "joined merges" in slips:
        listed = [left + right for left, right in merges]
    if "flat merges" in slips:
        listed = [half for pair in merges for half in pair]
    table = {i: piece for piece, i in ids.items()} if "inverted ids" in slips else ids
    if "merges only" in slips:
        return listed
    return (table, listed) if "swapped" in slips else (listed, table)


def flawed_train(
    count_pairs: Callable[[Words], dict[Pair, int]],
    merge: Callable[[Word, Pair], Word],
    slips: Slips,
    words: Words,
    n_merges: int,
    alphabet: Word,
) -> Any:
    alphabet = [bytes([byte]) for byte in range(256)] if "all bytes" in slips else alphabet
    ids = {piece: i for i, piece in enumerate(alphabet)}
    n_merges += ("one more" in slips) - ("one fewer" in slips)
    n_merges -= len(ids) * ("vocabulary size" in slips)
    merges: list[Pair] = []
    counts = count_pairs(words)
    while len(merges) < n_merges and counts:
        best = _flawed_winner(slips, counts, ids)
        if "stops at one" in slips and counts[best] == 1:
            break
        new_id = len(ids) + ("skips an id" in slips) - ("reuses an id" in slips)
        if "from 256" in slips or "ranks" in slips:
            new_id = len(merges) + 256 * ("from 256" in slips)
        ids[best[0] + best[1]] = new_id
        merges.append(best)
        if "early return" in slips:
            break
        if "drops words" in slips:
            words = [(word, times) for word, times in words if merge(word, best) != word]
        if "stale words" not in slips:
            words = [(merge(w, best), 1 if "times lost" in slips else n) for w, n in words]
        if "counts once" in slips:
            del counts[best]
        else:
            counts = count_pairs(words)
    return _flawed_result(slips, merges, ids)
