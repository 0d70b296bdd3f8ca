"""What goes wrong in finding the likeliest cut."""

import math
from collections.abc import Mapping
from typing import Any

from companion.course.exercise import Slips

VITERBI_MISTAKES = {
    "reversed": "Your pieces are in reverse order. Walking back finds the last one first, so "
    "turn the list round.",
    "lowest": "You keep the lowest total, which is the least likely cut. The scores are "
    "negative, and the best total is the highest: the one closest to 0.",
    "uncut": "The word comes back uncut. Check three things. When a candidate wins, store "
    "its total in `best`, as well as its start. Start `best[0]` at 0 and the rest at `-math.inf`: "
    "real totals are negative, so a 0 beats them all. And skip a piece that is not in `scores`: "
    "do not score it as 0.",
    "empty": "You return no pieces, so no candidate ever beat the total that you started with. "
    "Real totals are negative: start `best[0]` at 0 and the rest at `-math.inf`, and let "
    "`end` reach `len(word)`.",
    "last piece": "You compare last pieces by their own scores. Add the best total of what "
    "comes before: `best[start] + scores[piece]`.",
    "longest": "You take the longest piece each time, as WordPiece does. That can leave a poor "
    "remainder. Compare the totals of whole cuts.",
    "likeliest": "You take the likeliest next piece each time. That can leave a poor "
    "remainder. Compare the totals of whole cuts.",
    "letters": "You always end up with single letters. Does each candidate replace the one "
    "before it? Keep one only if its total is higher, and store that total too.",
    "first fit": "You keep the longest last piece that fits, whatever its total. Compare "
    "`best[start] + scores[piece]` for every start. The scores are logarithms: add them.",
    "multiplied": "You multiply the scores. They are logarithms, so add them.",
    "probabilities added": "You add probabilities, which rewards having many pieces. Add the "
    "scores as they are: that multiplies the probabilities.",
    "fewest": "You find the cut with the fewest pieces. Add up their scores, not their number.",
    "no last": "You lose the last letter. `best` needs `len(word) + 1` entries, and the answer "
    "is at `len(word)`.",
    "no first": "You lose the first piece. Walk back until you reach position 0.",
    "score": "You return the best total. Return the pieces that give it.",
    "score first": "You return the total and then the pieces. Return only the pieces.",
    "score last": "You return the pieces with their total. Return only the pieces.",
}


def _flawed_greedy(slips: Slips, word: str, scores: Mapping[str, float]) -> list[str]:
    pieces = []
    while word:
        fits = [piece for piece in scores if word.startswith(piece)]
        pieces.append(max(fits, key=len if "longest" in slips else scores.__getitem__))
        word = word[len(pieces[-1]) :]
    return pieces


def _flawed_total(slips: Slips, before: float, score: float) -> float:
    if "multiplied" in slips:
        return before * score
    if "last piece" in slips:
        return score
    if "fewest" in slips:
        return before - 1
    return before + (math.exp(score) if "probabilities added" in slips else score)


def flawed_viterbi(slips: Slips, word: str, scores: Mapping[str, float]) -> Any:
    if "uncut" in slips:
        return [word]
    if "empty" in slips:
        return []
    if "letters" in slips:
        return list(word)
    if "longest" in slips or "likeliest" in slips:
        return _flawed_greedy(slips, word, scores)
    word = word[:-1] if "no last" in slips else word
    best: list[tuple[float, list[str]]] = [(float("multiplied" in slips), [])]
    for end in range(1, len(word) + 1):
        options = [
            (_flawed_total(slips, total, scores[word[start:end]]), [*pieces, word[start:end]])
            for start, (total, pieces) in enumerate(best)
            if word[start:end] in scores
        ]
        choose = min if "lowest" in slips else max
        best.append(options[0] if "first fit" in slips else choose(options, key=lambda o: o[0]))
    total, pieces = best[-1]
    pieces = pieces[1:] if "no first" in slips else pieces
    pieces = pieces[::-1] if "reversed" in slips else pieces
    if "score first" in slips or "score last" in slips:
        return (total, pieces) if "score first" in slips else (pieces, total)
    return total if "score" in slips else pieces
