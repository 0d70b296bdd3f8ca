"""What multiple choice and open questions share: choosing the questions and their examples, and
summing up the scores, each with its 95% confidence interval."""

import math
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import NormalDist, fmean
from typing import Any

import numpy as np

from companion.console import warn
from companion.data.records import shown
from companion.data.task_layouts import LABEL, Task
from companion.data.tasks import Questions, read_tasks
from companion.errors import CompanionError

Z = NormalDist().inv_cdf(0.975)  # 95% of a normal distribution lies within Z standard deviations
RESAMPLES = 4000
FEWEST_TO_RESAMPLE = 30  # with fewer items, the bootstrap's intervals are much too narrow
TEMPLATE = "{query}\nAnswer:"
BETWEEN_EXAMPLES = "\n\n"


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]  # each mean with NAME_low and NAME_high, then `n` and other counts
    items: list[dict[str, Any]]  # for each question: what the model read and did, and its scores


def with_examples(
    data: Questions,
    shots_from: Questions | None,
    with_choices: bool,
    shots: int,
    limit: int | None,
    seed: int,
) -> list[tuple[Task, list[Task]]]:
    """Each question to ask, and the solved ones to show before it.

    Every question gets the first examples of one shuffled order, those of its own subject first.
    An example with the same question or the same passage could give the answer away, so it is
    passed over.
    """
    if shots < 0 or (limit is not None and limit < 1):
        raise CompanionError("--shots must be 0 or more, and --limit must be 1 or more.")
    if shots_from is not None and not shots:
        raise CompanionError("--shots-from needs --shots, the number of examples to show.")
    tasks = read_tasks(data, with_choices)
    pool = list(tasks if shots_from is None else read_tasks(shots_from, with_choices))
    random.Random(seed).shuffle(pool)
    subjects: dict[str, list[Task]] = {}
    for example in pool:
        subjects.setdefault(example.subject, []).append(example)

    asked = []
    for task in tasks[:limit]:
        others = (example for example in pool if example.subject != task.subject)
        candidates = chain(subjects.get(task.subject, []), others)
        examples = list(islice((e for e in candidates if not _gives_away(e, task)), shots))
        if len(examples) < shots:
            raise CompanionError(
                f'Only {len(examples)} examples differ from "{shown(task.question)}" and its '
                f"passage, and --shots is {shots}. Lower it, or name more with --shots-from."
            )
        asked.append((task, examples))
    return asked


def _gives_away(example: Task, task: Task) -> bool:
    def letters(text: str) -> str:
        return re.sub(r"\W", "", text.removeprefix(LABEL).casefold())

    same_passage = bool(task.passage) and letters(example.passage) == letters(task.passage)
    return same_passage or letters(example.question) == letters(task.question)


def check_template(template: str) -> None:
    if "{query}" not in template:
        raise CompanionError(f"The template needs {{query}} in it, as in {TEMPLATE!r}.")


def tally(
    items: list[dict[str, Any]], names: Iterable[str], shots: int, context: int
) -> Evaluation:
    """The mean of each named score. It warns of questions that did not fit the context."""
    scores: dict[str, float] = {}
    for name in names:
        scores |= with_interval(name, [item[name] for item in items])
    n = scores["n"] = len(items)
    fewer = scores["fewer_shots"] = sum(item["shots"] < shots for item in items)
    cropped = scores["cropped"] = sum(item["cropped"] for item in items)
    if fewer:
        warn(f"{fewer:,} of {n:,} questions got fewer examples, to fit the context of {context:,}.")
    if cropped:
        warn(f"{cropped:,} of {n:,} questions lost their start, to fit the context of {context:,}.")
    return Evaluation(scores, items)


def numbered(tasks: Sequence[Task], items: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put each item's position first, and its id and subject where the file gives them."""
    known = [{"item": n, "id": t.id, "subject": t.subject or None} for n, t in enumerate(tasks)]
    return [
        {key: value for key, value in first.items() if value is not None} | item
        for first, item in zip(known, items, strict=True)
    ]


def with_interval(name: str, scores: Sequence[float]) -> dict[str, float]:
    """The mean of scores that lie from 0 to 1, with `NAME_low` and `NAME_high`.

    Scores of only 0 and 1 vary the most that such scores can, so Wilson's interval for them is on
    the safe side for any others.
    """
    mean, values = fmean(scores), set(scores)
    if len(scores) < FEWEST_TO_RESAMPLE or values <= {0, 1} or len(values) == 1:
        low, high = wilson(mean, len(scores))
    else:
        low, high = bootstrap(scores, [1] * len(scores))
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


def wilson(share: float, n: int) -> tuple[float, float]:
    """The lowest and highest true rates that have `share` within Z standard errors of them."""
    pull = Z * Z / n
    middle = (share + pull / 2) / (1 + pull)
    reach = Z * math.sqrt(share * (1 - share) / n + pull / (4 * n)) / (1 + pull)
    return (middle - reach if share > 0 else 0.0), (middle + reach if share < 1 else 1.0)


def bootstrap(amounts: Sequence[float], sizes: Sequence[float]) -> tuple[float, float]:
    """The interval of `sum(amounts) / sum(sizes)`, from drawing the items again many times."""
    top, bottom, generator = np.array(amounts), np.array(sizes), np.random.default_rng(0)
    draws = (generator.integers(len(top), size=len(top)) for _ in range(RESAMPLES))
    ratios = [top[drawn].sum() / max(bottom[drawn].sum(), 1) for drawn in draws]
    low, high = np.quantile(ratios, [0.025, 0.975])
    return float(low), float(high)
