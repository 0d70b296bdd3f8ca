"""The exercises of "Evaluation"."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.inference import examination


def _texts() -> Iterator[Case]:
    def case(about: str, T: int, start: int, scale: float = 2, diagnosis: str = "") -> Case:
        axes = Axes(T=T, V=11)
        args = {"logits": scale * axes.randn("T V"), "ids": torch.randperm(11)[:T], "start": start}
        return Case(about, args, axes, diagnosis=diagnosis)

    yield case("a choice of three tokens", T=7, start=4)
    yield case("a choice of one token", T=6, start=5)
    yield case("a choice that is longer than its prompt", T=9, start=3)
    axes = Axes(T=6, V=11)
    args = {"logits": axes.randn("T V"), "ids": torch.tensor([0, 4, 0, 7, 7, 0]), "start": 2}
    yield Case("a choice with token 0 and a repeated token", args, axes)
    underflow = (
        "A very small probability rounds to 0, and its logarithm is -inf. Use `log_softmax`, and "
        "add logarithms in place of multiplying probabilities."
    )
    yield case("a choice that the model is sure is wrong", 8, 3, scale=200, diagnosis=underflow)


def _log_likelihood(logits: Tensor, ids: Tensor, start: int) -> float:
    return logits[start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum().item()


def _flawed_likelihood(slips: Slips, logits: Tensor, ids: Tensor, start: int) -> float:
    scores = logits.log_softmax(0 if "token axis" in slips else -1)
    if "raw logits" in slips:
        scores = logits
    elif "probabilities" in slips:
        scores = scores.exp()
    first = 1 if "prompt too" in slips else start + ("late" in slips) - ("early" in slips)
    places = torch.arange(first, len(ids) - ("no last" in slips))
    rows = scores[places if "no shift" in slips else places - 1]
    picked = rows.amax(-1) if "likeliest" in slips else rows.gather(1, ids[places, None])
    picked = picked[ids[places] != 0] if "zero" in slips else picked
    total = (picked.mean() if "mean" in slips else picked.sum()).item()
    return -total if "loss" in slips else math.exp(total) if "product" in slips else total


log_likelihood = Exercise(
    title="the log-likelihood of a choice",
    reference=_log_likelihood,
    cases=_texts,
    flawed=_flawed_likelihood,
    mistakes={
        "no shift": "You look up token t in row t, which predicts the token after it. The "
        "prediction of token t is in row t - 1.",
        "prompt too": "You count the prompt's tokens as well. Begin at `ids[start]`.",
        "mean": "You average over the choice's tokens. Add them up: we will deal with length next.",
        "loss": "You return the loss, which is minus the log-likelihood. A likelier choice should "
        "get a higher score.",
        "raw logits": "You add up the logits. They become log-probabilities only after "
        "`log_softmax`.",
        "probabilities": "You add probabilities. The tokens must all happen, so their "
        "probabilities multiply, and it is their logarithms that add.",
        "product": "You return the probability. Return its logarithm.",
        "late": "You leave out the choice's first token, `ids[start]`. Row `start - 1`, the "
        "prompt's last, predicts it.",
        "early": "You count the prompt's last token too. The choice begins at `ids[start]`.",
        "no last": "You leave out the choice's last token. It is the last row of the logits that "
        "has no use, and not the last id.",
        "token axis": "Your softmax runs over the positions. It should run over the vocabulary, "
        "the last axis.",
        "likeliest": "You take each row's likeliest token. Take the token that the choice has "
        "there, likely or not.",
        "zero": "You skip the id 0. It is a token like any other, and not padding.",
    },
    gradients=False,
)


def _scores() -> Iterator[Case]:
    for right, n in [(26, 40), (3, 10), (1300, 2376), (10, 10), (1, 7), (0, 9)]:
        yield Case(f"{right} right out of {n}", {"right": right, "n": n}, tolerance=1e-3)


def _flawed_wilson(slips: Slips, right: int, n: int) -> tuple[float, float]:
    z = 1.0 if "one error" in slips else 1.96
    share, c = right / n, (z if "z not squared" in slips else z * z) / n
    if "plain" in slips:
        middle, reach = share, z * math.sqrt(share * (1 - share) / n)
    else:
        middle = share if "not pulled" in slips else (share + c / 2) / (1 + c)
        square = c * share * (1 - share) + (
            0 if "no extra" in slips else c * c / (2 if "half" in slips else 4)
        )
        square += (c - c * c) / 4 if "c not squared" in slips else 0
        square += (1 - c) * share * (1 - share) if "no c" in slips else 0
        reach = square if "no root" in slips else math.sqrt(square)
        reach /= 1 if "not divided" in slips else 1 + c
    if "brackets" in slips:
        middle, reach = middle * (1 + c) + c, reach * (1 + c)
    if "never divided" in slips:
        middle, reach = middle * (1 + c), reach * (1 + c)
    if "whole c" in slips:
        middle += c / 2 / (1 + c)
    if "z again" in slips:
        reach *= z
    if "root alone" in slips:
        middle *= 1 + c
    if "middle and reach" in slips:
        return middle, reach
    return (
        (middle + reach, middle - reach) if "order" in slips else (middle - reach, middle + reach)
    )


def _ends(answer: Any, *args: Any) -> Any:
    """The two ends as floats. One that is 0 but for rounding is 0."""
    ends = answer(*args)
    is_row = isinstance(ends, tuple | list) or getattr(ends, "ndim", 0) == 1
    if not is_row or any(getattr(end, "ndim", 0) for end in ends):
        return ends
    return [0.0 if abs(end) < 1e-6 else float(end) for end in ends]


wilson = Exercise(
    title="Wilson's interval",
    reference=lambda right, n: examination.wilson(right / n, n),
    cases=_scores,
    flawed=_flawed_wilson,
    mistakes={
        "plain": "That is the score, plus or minus 1.96 standard errors. For 10 out of 10 it has "
        "no width at all. Use the formula with c in it.",
        "not pulled": "Your interval is centred on the score. Its middle is "
        "(score + c / 2) / (1 + c), a little nearer to one half.",
        "not divided": "You divide the middle by 1 + c, but not the square root. Divide both.",
        "brackets": "You do not divide by 1 + c. Without brackets, `x / 1 + c` adds c to x.",
        "root alone": "You divide only the square root by 1 + c. Put the whole top line in "
        "brackets.",
        "half": "You have c² / 2 under the root. It should be c² / 4.",
        "c not squared": "You have c / 4 under the root. It should be c² / 4.",
        "no c": "Under the root, score × (1 - score) lacks its factor c.",
        "never divided": "You leave out the bottom line. Divide both ends by 1 + c.",
        "whole c": "You add c to the score. Add c / 2.",
        "z again": "You multiply the root by z. It is inside c already.",
        "z not squared": "Your c is z / n. It should be z squared, over n.",
        "no extra": "You leave out c² / 4 under the root, which gives a perfect score its width.",
        "no root": "You leave out the square root.",
        "one error": "Your z is 1, which covers about 68%. For 95%, z is 1.96.",
        "middle and reach": "You return the middle and the half-width. Return the two ends.",
        "order": "You return the high end first. Return (low, high).",
    },
    observe=_ends,
)


Quiz = list[dict[str, Any]]
SCORES = {
    "Sun?": {"a star": -5.0, "ice": -4.0, "a very big lamp": -18.0},
    "Bees?": {"honey": -2.0, "milk": -3.0},
    "Moon?": {"hot": -3.0, "on fire": -9.0, "it is lit": -8.0, "reflection": -7.0},
    "Fish?": {"fins": -6.0, "lungs": -5.5, "gills": -1.0},
    "Ice?": {"salt": -2.0, "frozen water": -9.0, "air": -7.0},
}


def _look_up(query: str, choice: str) -> float:
    if choice not in SCORES.get(query, {}):
        raise ValueError("`score` takes a query and one of its choices.")
    return SCORES[query][choice]


def _quizzes() -> Iterator[Case]:
    golds = zip(SCORES, [0, 0, 3, 2, 1], strict=True)
    quiz = [{"query": query, "choices": list(SCORES[query]), "gold": gold} for query, gold in golds]
    for about, rows, per_character in [
        ("five questions, by the total", quiz, False),
        ("five questions, per character", quiz, True),
        ("two questions", quiz[2:4], True),
        ("no questions", [], False),
    ]:
        yield Case(about, {"quiz": rows, "score": _look_up, "per_character": per_character})


def _flawed_mark(
    slips: Slips, quiz: Quiz, score: Callable[[str, str], float], per_character: bool
) -> Any:
    divides = "always" in slips or (per_character and "never" not in slips)
    marks = []
    for row in quiz:
        scores = []
        for choice in row["choices"]:
            length = len(choice.split()) if "words" in slips else len(choice)
            scores.append(score(row["query"], choice) / (length if divides else 1))
        pick = scores.index(min(scores) if "lowest" in slips else max(scores))
        pick = 0 if "from zero" in slips else pick
        is_right = pick == row["gold"] and "text" not in slips and (pick or "zero" not in slips)
        marks.append(pick if "picks" in slips else int(bool(is_right)))
    return sum(marks) / len(marks) if "mean" in slips else marks


mark = Exercise(
    title="marking an exam",
    reference=lambda *args: _flawed_mark(Slips(), *args),
    cases=_quizzes,
    flawed=_flawed_mark,
    mistakes={
        "lowest": "You pick the lowest score. Log-likelihoods are negative, and the likeliest "
        "choice has the highest, nearest to 0.",
        "never": "You never divide by the length. Do so when `per_character` is true.",
        "always": "You always divide by the length. Do so only when `per_character` is true.",
        "words": "You divide by the number of words. Divide by the characters, `len(choice)`.",
        "picks": "You return the picks. Return 1 where the pick equals `gold`, and 0 elsewhere.",
        "mean": "You return the accuracy. Return the list of marks, one for each question.",
        "text": "Every mark is 0. `gold` is an index, so compare it with the index of the pick, "
        "and not with its text. If you do, see whether your best score starts at 0, which no "
        "log-likelihood can beat.",
        "from zero": "You always pick the first choice. If your best score starts at 0, no "
        "log-likelihood can beat it: start at `-math.inf`.",
        "zero": "You never give a mark when the right choice is number 0. Python takes 0 for "
        "false, so compare with `==` alone.",
    },
    errors={"`score` takes": "Call `score(query, choice)` with the two texts as they are."},
)


def _marks() -> Iterator[Case]:
    for about, n, exams in [("forty questions", 40, 401), ("an odd number of questions", 23, 601)]:
        first = (torch.rand(n) < 0.7).float()
        second = torch.where(torch.rand(n) < 0.4, 1 - first, first)
        args = {"first": first, "second": second, "drawn": torch.randint(n, (exams, n))}
        yield Case(about, args, Axes(n=n, exams=exams))


def _flawed_paired(
    slips: Slips, first: Tensor, second: Tensor, drawn: Tensor
) -> tuple[float, float]:
    gaps = second - first if "reversed" in slips else first - second
    table = (gaps.abs() if "abs" in slips else gaps)[drawn]
    if "one drawn" in slips:
        table = first[drawn] - second
    axis = 0 if "axis" in slips else 1
    results = table.sum(axis) if "sum" in slips else table.mean(axis)
    results = table.sum(1) / len(drawn) if "by exams" in slips else results
    results = 100 * results if "points" in slips else results
    results = table if "no mean" in slips else results
    tail = 0.05 if "90" in slips else 0 if "extremes" in slips else 0.025
    return results.quantile(tail).item(), results.quantile(1 - tail).item()


paired_interval = Exercise(
    title="a paired bootstrap",
    reference=lambda *args: _flawed_paired(Slips(), *args),
    cases=_marks,
    flawed=_flawed_paired,
    mistakes={
        "90": "You leave out 5% at each end, which keeps 90%. Use the quantiles 0.025 and 0.975.",
        "reversed": "You take second minus first. Take first minus second.",
        "axis": "You average over the exams. Each row is one exam, so average along `dim=1`.",
        "sum": "You count the questions. Accuracy is their mean.",
        "one drawn": "You draw new exams for `first` alone. Index `second` with the same `drawn`.",
        "by exams": "You divide by the number of exams. Divide by the number of questions, n.",
        "points": "You return percentage points. Leave each accuracy as a share, from 0 to 1.",
        "no mean": "You take quantiles of single marks. First take each exam's mean.",
        "abs": "You drop the sign of each difference, so a loss counts as a win. Keep it.",
        "extremes": "You return the lowest and highest results. Leave out 2.5% at each end.",
    },
    errors={r"q (values )?must be in the range": "`quantile` takes a share, such as 0.025."},
    observe=_ends,
    gradients=False,
)


def _answers() -> Iterator[Case]:
    def case(about: str, answer: str, reference: str) -> Case:
        return Case(about, {"answer": answer.split(), "reference": reference.split()})

    yield case("a wordy answer", "it was marie curie of paris i think", "marie skłodowska curie")
    yield case("another order", "curie marie", "marie skłodowska curie")
    yield case("an answer that repeats itself", "paris paris paris france", "in paris")
    yield case("a word that both repeat", "bora bora", "bora bora in french polynesia")
    yield case("nothing in common", "rome", "in paris")
    yield case("an empty answer", "", "in paris")


def _f1(answer: list[str], reference: list[str]) -> float:
    return 2 * (Counter(answer) & Counter(reference)).total() / (len(answer) + len(reference))


def _flawed_f1(slips: Slips, answer: list[str], reference: list[str]) -> float:
    shared = (Counter(answer) & Counter(reference)).total()
    if "sets" in slips:
        shared = len(set(answer) & set(reference))
    elif "every repeat" in slips:
        shared = sum(word in reference for word in answer)
    elif "recounted" in slips:
        shared = sum(min(answer.count(word), reference.count(word)) for word in answer)
    elif "union" in slips:
        shared = (Counter(answer) | Counter(reference)).total()
    elif "by position" in slips:
        shared = sum(a == b for a, b in zip(answer, reference, strict=False))
    if not shared and "no guard" not in slips:
        return 0.0
    precision, recall = shared / len(answer), shared / len(reference)
    if "distinct lengths" in slips:
        precision, recall = shared / len(set(answer)), shared / len(set(reference))
    if "precision" in slips or "recall" in slips:
        return precision if "precision" in slips else recall
    if "brackets" in slips:
        return 2 * precision * recall / precision + recall
    if "average" in slips:
        return (precision + recall) / 2
    return (1 if "half" in slips else 2) * precision * recall / (precision + recall)


f1 = Exercise(
    title="token F1",
    reference=_f1,
    cases=_answers,
    flawed=_flawed_f1,
    mistakes={
        "no guard": "With no shared word, you divide by zero. Return 0 for that case first.",
        "sets": "You count each shared word once. A word that both say twice counts twice: use "
        "`Counter`, and not `set`.",
        "every repeat": "You count every repeat in the answer, so saying one right word again and "
        "again would pay. A word counts only as often as the reference has it.",
        "recounted": "You add a word's shared count again at each of its repeats. Go through each "
        "different word once.",
        "union": "You keep the larger of each count, as `|` does. The shared words are `a & b`.",
        "by position": "You compare the words position by position. F1 ignores their order.",
        "precision": "You return the precision alone, so one safe word would get full marks.",
        "recall": "You return the recall alone, so reciting the dictionary would get full marks.",
        "brackets": "You divide by P alone, and then add R. Put the divisor in brackets: `(P + "
        "R)`.",
        "distinct lengths": "You divide by the number of different words. Divide by each list's "
        "length, with its repeats.",
        "average": "You take the ordinary mean, which gives half marks for reciting the "
        "dictionary. Take the harmonic mean, 2PR / (P + R).",
        "half": "You leave out the 2 in 2PR / (P + R), so a perfect answer gets one half.",
    },
)
