"""Unlabelled runs, and the ways to misread them, for "When training goes wrong"."""

import math
from collections.abc import Iterator
from statistics import mean, median
from typing import Any

from companion.course.exercise import Case, Slips

MISTAKES = {
    "last loss": "You judge by the last loss alone, so one freak batch changes your verdict. Use "
    "the median of the last five.",
    "mean": "You take the mean of the recent losses, so one freak batch changes your verdict. "
    "Use their median.",
    "whole run": "You judge by the whole curve, so early losses hide where the run is now. Use "
    "only the last five.",
    "no nan": "A loss of NaN gets past your test, because every comparison with NaN is false. "
    "Ask `math.isnan`.",
    "any zero": "A learning rate of 0 early in the run is only the warm-up. Look at the last one.",
    "exactly zero": "You look for a norm of exactly 0. A norm under 1e-5 has vanished too.",
    "first val": "You compare the last validation loss with the first. Compare it with the lowest.",
    "any rise": "You take any rise of the validation loss for overfitting, but it wobbles. It "
    "must be more than 0.2 over its lowest.",
    "val first": "You test for overfitting too soon. The validation loss of a run that diverges "
    "rises too, so keep to the order of the table.",
    "rates swapped": "You have the two learning rates the wrong way round. Too high a rate "
    "reaches the counting line and stays there. Too low a rate has not got there yet.",
    "no data test": "You blame the learning rate for a run whose data has no order. Look at "
    "`harm` before you choose between the rates.",
    "last norm": "You judge by the last norm alone, so one freak batch changes your verdict. Use "
    "the median of the last five.",
    "mean norm": "You take the mean of the recent norms, so one large norm hides four that have "
    "vanished. Use their median.",
    "all norms": "You judge by all the norms, so early ones hide where the run is now. Use only "
    "the last five.",
    "wrong baseline": "You measure divergence against `counting`. A run has diverged when its loss "
    "is over 1.25 times `blind`.",
    "over blind": "You call any loss over `blind` diverged. It must be over 1.25 times `blind`.",
    "first rate": "You look at the first learning rate, which may be 0 in a warm-up. Look at the "
    "last one.",
    "harm alone": "You blame the data whenever `harm` is small. That test has two parts: the loss "
    "must also be over `counting - 0.3`.",
    "high first": "You test for a high rate before a low one. A loss over `counting + 0.3` is over "
    "`counting - 0.3` too, so keep to the order of the table.",
    "low first": "You test for a low rate before you look at `harm`. No rate helps on data with no "
    "order, so keep to the order of the table.",
    "highest val": "You compare the highest validation loss with the lowest, but the highest is "
    "usually the first. Use the last.",
    "no margin": "You take a loss just under the counting line for learning. It must be at least "
    "0.3 under it.",
}


def _curve(first: float, last: float) -> list[float]:
    return [
        round(last + (first - last) * max(0, 1 - i / 9) + 0.02 * (-1) ** i, 2) for i in range(14)
    ]


def cases() -> Iterator[Case]:
    well = {"losses": _curve(7.6, 4.1), "lrs": [0.003] * 14, "norms": _curve(1.4, 0.8)}
    well |= {"val_losses": [6.0, 4.6, 4.2]}
    flat = {"losses": _curve(7.6, 7.6), "val_losses": [7.6, 7.6]}
    stuck = {"losses": _curve(7.6, 5.9), "val_losses": [6.1, 5.9]}
    unlabelled: list[tuple[dict[str, Any], str]] = [
        ({}, ""),
        (
            {"losses": _curve(7.6, 31), "norms": _curve(1.4, 90), "val_losses": [9.0, 30.0]},
            "This run has diverged: its recent loss is over 1.25 times `blind`.",
        ),
        (
            flat | {"lrs": [0.0] * 14},
            "This run's last learning rate is 0, and its loss is under 1.25 times `blind`, so the "
            "second test is the first that fits.",
        ),
        (
            flat | {"norms": [0.0] * 14},
            "This run's gradients are 0, and its loss is under 1.25 times `blind`, so the third "
            "test is the first that fits.",
        ),
        (stuck, "This run stays within 0.3 of `counting`, on data with order: its rate is high."),
        (stuck | {"harm": 0.01}, "This run is stuck, and shuffling does its data no harm."),
        (
            {"losses": _curve(7.6, 7.1), "val_losses": [7.4, 7.1]},
            "This run is still more than 0.3 over `counting`, on data with order: its rate is low.",
        ),
        (
            {"losses": _curve(7.6, 1.5), "val_losses": [6.5, 5.1, 5.4, 5.5]},
            "This run overfits: its last validation loss is more than 0.2 over its lowest.",
        ),
        (
            {"losses": [*_curve(7.6, 4.1)[:-1], 60.0]},
            "This run is healthy but for one freak batch. Use the median of the last five losses.",
        ),
        (
            {"losses": [*_curve(7.6, 4.1)[:-3], 60.0, 4.2, 4.0]},
            "This run has got over one freak batch. Use the median of the last five losses.",
        ),
        (
            {"losses": _curve(12, 5.6), "val_losses": [5.7, 5.6]},
            "This run is healthy: its last five losses are over 0.3 under `counting`.",
        ),
        (
            {"losses": _curve(7.6, 6.15), "val_losses": [6.3, 6.2]},
            "This run is a little over `counting`, but within 0.3 of it: its rate is high.",
        ),
        ({"losses": [7.6, 9.0, 55.0, *[math.nan] * 11]}, MISTAKES["no nan"]),
        ({"lrs": [0.0, 0.001, *[0.003] * 12]}, MISTAKES["any zero"]),
        (
            {"lrs": [0.003] * 6 + [0.0] * 8},
            "This run's schedule ended early. Look at the last learning rate.",
        ),
        (
            flat | {"norms": [0.9, 0.01, *[2e-8] * 12]},
            "This run's gradients have vanished: its recent norm is under 1e-5, though not 0.",
        ),
        (
            {"norms": [*_curve(1.4, 0.8)[:-1], 0.0]},
            "This run is healthy but for one norm of 0. Use the median of the last five norms.",
        ),
        (
            flat | {"norms": [0.9] * 9 + [2e-8] * 5},
            "This run's gradients vanished late. Use the median of the last five norms.",
        ),
        (
            flat | {"norms": [2e-8] * 11 + [0.7, 2e-8, 2e-8]},
            "This run's gradients have vanished: the median of its last five norms is under 1e-5.",
        ),
        (
            {"losses": _curve(8.6, 8.2), "val_losses": [8.4, 8.2]},
            "This run is over `blind`, but under 1.25 times it, so it has not diverged.",
        ),
        (
            {"harm": 0.05},
            "This run is healthy: its loss is far under `counting`, whatever `harm` says.",
        ),
        (
            {"losses": _curve(7.6, 7.1), "val_losses": [7.4, 7.1], "harm": 0.02},
            "This run's data has no order, and that test comes before those of the rate.",
        ),
        ({"val_losses": [6.0, 4.2, 4.3]}, MISTAKES["any rise"]),
        (
            {"val_losses": []},
            "This run is healthy, and has no validation losses. Skip the test that needs them.",
        ),
        (
            {"losses": _curve(10.4, 9.9), "val_losses": [], "blind": 10.4, "counting": 7.5},
            "This run has a larger vocabulary, and a rate that is too low. Use the `blind` and "
            "`counting` that you are given.",
        ),
    ]
    for number, (changes, diagnosis) in enumerate(unlabelled, start=1):
        args = well | {"harm": 1.8, "blind": 7.6, "counting": 6.0} | changes
        yield Case(f"unlabelled run {number}", args, diagnosis=diagnosis)


def flawed(
    slips: Slips,
    losses: list[float],
    lrs: list[float],
    norms: list[float],
    val_losses: list[float],
    harm: float,
    blind: float,
    counting: float,
) -> str:
    recent = losses[0 if "whole run" in slips else -1 if "last loss" in slips else -5 :]
    loss = mean(recent) if "mean" in slips else median(recent)
    recent = norms[0 if "all norms" in slips else -1 if "last norm" in slips else -5 :]
    norm = mean(recent) if "mean norm" in slips else median(recent)
    ceiling = counting if "wrong baseline" in slips else blind
    ceiling *= 1 if "over blind" in slips else 1.25
    overfits = False
    if val_losses:
        rival = val_losses[0] if "first val" in slips else min(val_losses)
        latest = max(val_losses) if "highest val" in slips else val_losses[-1]
        overfits = latest > rival + (0 if "any rise" in slips else 0.2)

    if overfits and "val first" in slips:
        return "overfitting"
    if loss > ceiling or (math.isnan(loss) and "no nan" not in slips):
        return "diverged"
    if (min(lrs) if "any zero" in slips else lrs[0 if "first rate" in slips else -1]) == 0:
        return "zero_lr"
    if norm == 0 or (norm < 1e-5 and "exactly zero" not in slips):
        return "vanishing_gradients"
    if harm < 0.1 and "harm alone" in slips:
        return "nothing_to_learn"
    if loss > counting + 0.3 and "low first" in slips:
        return "low_lr"
    if loss > counting - (0 if "no margin" in slips else 0.3):
        if harm < 0.1 and "no data test" not in slips:
            return "nothing_to_learn"
        if "high first" in slips:
            return "high_lr"
        return "low_lr" if (loss > counting + 0.3) != ("rates swapped" in slips) else "high_lr"
    return "overfitting" if overfits else "healthy"
