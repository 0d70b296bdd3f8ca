"""The exercises of "Train a Llama in five minutes"."""

import math
from collections.abc import Iterator, Sequence

from companion.course.exercise import Case, Exercise, Slips


def _texts() -> Iterator[Case]:
    yield Case("six tokens", {"ids": [41, 7, 93, 18, 65, 20]})
    yield Case("a text in which a token comes twice", {"ids": [5, 80, 5, 33]})
    yield Case("two tokens", {"ids": [12, 9]})
    yield Case("three tokens", {"ids": [70, 2, 31]})
    yield Case(
        "a text that holds the id 0",
        {"ids": [0, 14, 0, 6]},
        diagnosis="The id 0 is a token like any other, but Python counts it as false. Do not test "
        "a token with `if`, `and` or `or`.",
    )
    yield Case(
        "one token", {"ids": [12]}, diagnosis="One token leaves nothing to guess: return `[]`."
    )


def _flawed_guesses(slips: Slips, ids: list[int]) -> Sequence[object]:
    first = 0 if "empty start" in slips else 2 if "late start" in slips else 1
    last = len(ids) + ("past the end" in slips) - ("early end" in slips)
    pairs: list[tuple[object, object]] = []
    for i in range(first, last):
        before: object = ids[:i]
        if "sees the answer" in slips:
            before = ids[: i + 1]
        if "index" in slips:
            before = ids[: ids.index(ids[i])]
        if "gap" in slips:
            before = ids[: i - 1]
        if "one token" in slips:
            before = ids[i - 1]
        if "one token in a list" in slips:
            before = ids[i - 1 : i]
        if "shared list" in slips:
            before = ids[: last - 1]
        answer: object = ids[i : i + 1] if "answer in a list" in slips else ids[i]
        if "position" in slips:
            answer = i
        pairs.append((answer, before) if "swapped" in slips else (before, answer))
    if "flat" in slips:
        return [half for pair in pairs for half in pair]
    return pairs[:1] if "early return" in slips else pairs


guesses = Exercise(
    title="the guessing game",
    reference=lambda ids: [(ids[:i], ids[i]) for i in range(1, len(ids))],
    cases=_texts,
    flawed=_flawed_guesses,
    mistakes={
        "empty start": "Your first pair has nothing before it. The first token is given, so the "
        "first one to guess is `ids[1]`.",
        "sees the answer": "The tokens before include the answer itself, so the model could just "
        "copy it. Stop the slice one token sooner.",
        "early end": "You never ask for the last token. It has tokens before it too, so it makes "
        "one more pair.",
        "one token": "You give only the one token before the answer. Give a list of all of them.",
        "one token in a list": "Your list holds only the one token before the answer. It should "
        "start at the beginning of the text.",
        "past the end": "You ask for a token after the last one. The last answer is `ids[-1]`.",
        "swapped": "Your pairs are the wrong way round. The tokens before come first.",
        "answer in a list": "Your answer is a list of one token. It should be the token itself.",
        "gap": "You leave out the token just before the answer, which is the most useful of all.",
        "late start": "You skip the first pair, in which one token is given and the next guessed.",
        "shared list": "Every pair holds the same list, which went on growing after you stored it. "
        "Store a copy.",
        "position": "Your answer is the token's position. It should be the token at that position.",
        "early return": "You return after the first pair. Is `return` inside the loop?",
        "flat": "You add each pair with `+=` or `extend`, which takes it apart. Use `append`.",
        "index": "`ids.index` finds the first place where a token occurs, and a token can come "
        "twice. Loop over the positions, with `range` or `enumerate`.",
    },
    errors={
        r"append\(\) takes exactly one": "`append` takes one thing, so a pair needs brackets of "
        "its own: `append((before, answer))`.",
    },
)


def _chances() -> Iterator[Case]:
    yield Case("four guesses", {"chances": [0.5, 0.1, 0.8, 0.03]})
    yield Case("one guess", {"chances": [0.25]})
    yield Case("a certain guess and two others", {"chances": [1.0, 0.2, 0.6]})
    yield Case(
        "a long text",
        {"chances": [0.01] * 500},
        diagnosis="The product of many small chances rounds to 0. Take each logarithm first.",
    )


def _flawed_loss(slips: Slips, chances: list[float]) -> float | list[float]:
    if "sum first" in slips:
        return -math.log(sum(chances)) / len(chances)
    if "mean first" in slips:
        chances = [sum(chances) / len(chances)]
    base = 2 if "bits" in slips else 10 if "base ten" in slips else math.e
    surprises = [-math.log(p, base) for p in chances]
    if "no logarithm" in slips:
        surprises = [1 - p for p in chances]
    if "weighted" in slips:
        surprises = [p * s for p, s in zip(chances, surprises, strict=True)]
    if "sign" in slips:
        surprises = [-s for s in surprises]
    if "list" in slips:
        return surprises
    if "last only" in slips:
        surprises = [0.0] * (len(surprises) - 1) + surprises[-1:]
    if "early return" in slips:
        surprises = surprises[:1] + [0.0] * (len(surprises) - 1)
    if "from 1" in slips:
        surprises = [0.0, *surprises[1:]]
    n = len(surprises)
    if "divides each time" in slips:
        return sum(surprise * n ** (i - n) for i, surprise in enumerate(surprises))
    if "no last" in slips:
        surprises = surprises[:-1]
    total = sum(surprises) + ("starts at 1" in slips)
    return total / (1 if "sum" in slips else n - 1 if "one fewer" in slips else n)


loss = Exercise(
    title="the loss",
    reference=lambda chances: -sum(map(math.log, chances)) / len(chances),
    cases=_chances,
    flawed=_flawed_loss,
    mistakes={
        "sign": "You left out the minus sign. The logarithm of a chance is negative, and a "
        "surprise should be positive.",
        "sum": "You add the surprises up, so a longer text would always look worse. Divide by how "
        "many there are.",
        "mean first": "You average the chances and then take the logarithm, so one good guess can "
        "hide a terrible one. Take each logarithm first.",
        "bits": "You use the logarithm to base 2, which counts bits. Use the natural one.",
        "base ten": "You use the logarithm to base 10. Use the natural one, `math.log`.",
        "weighted": "You multiply each surprise by its chance. These tokens really came, so each "
        "counts once.",
        "no logarithm": "You use 1 − p, which hardly tells 1 in 100 from 1 in 10,000. Use −ln p.",
        "list": "You return every surprise. Return one number, their mean.",
        "last only": "Only the last guess counts: your loop overwrites the total. Use `+=`.",
        "early return": "Only the first guess counts. Is `return` inside the loop?",
        "from 1": "You skip the first guess. The formula counts from 1, but a list starts at 0.",
        "divides each time": "You divide inside the loop, so the early guesses are divided again "
        "and again. Divide once, after the loop.",
        "no last": "You skip the last guess. `range(n)` already stops at the last index.",
        "starts at 1": "Your total is 1 too high before you divide. Start it at 0.",
        "one fewer": "You divide by one fewer than the number of guesses. Divide by "
        "`len(chances)`.",
        "sum first": "You add the chances and then take one logarithm. Take each logarithm first.",
    },
    errors={
        r"(attribute|name) 'ln'": "Python calls the natural logarithm `math.log`.",
        r"must be real number, not list|bad operand type for unary -: 'list'": "`chances` is a "
        "list, and `math.log` and the minus sign work on one number. Take the chances one by one.",
    },
)
