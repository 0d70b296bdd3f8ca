"""The exercises of "What 'large' buys"."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from companion.course.exercise import Case, Exercise, Slips


def _fit(compute: list[float], losses: list[float]) -> tuple[float, float]:
    slope, intercept = np.polyfit(np.log(compute), np.log(losses), 1)
    return math.exp(intercept), -float(slope)


def _ladders() -> Iterator[Case]:
    yield Case("four runs", {"compute": [2e3, 9e3, 5e4, 7e5], "losses": [5.1, 4.2, 3.9, 2.8]})
    yield Case("runs out of order", {"compute": [3e10, 1e9, 8e9], "losses": [3.7, 4.9, 4.4]})


def _flawed_fit(slips: Slips, compute: list[float], losses: list[float]) -> tuple[float, float]:
    log = np.log10 if "base ten" in slips else np.log
    x = np.array(compute) if "plain compute" in slips else log(compute)
    y = np.array(losses) if "plain losses" in slips else log(losses)
    if "two points" in slips:
        x, y = x[[0, -1]], y[[0, -1]]
    slope, intercept = np.polyfit(y, x, 1) if "axes" in slips else np.polyfit(x, y, 1)
    if "unpacked" in slips:
        slope, intercept = intercept, slope
    a = float(intercept) if "no exp" in slips else math.exp(intercept)
    alpha = float(slope if "sign" in slips else -slope)
    return (alpha, a) if "order" in slips else (a, alpha)


fit = Exercise(
    title="the power law",
    reference=_fit,
    cases=_ladders,
    flawed=_flawed_fit,
    mistakes={
        "sign": "You return the slope, which is negative. The law has its own minus sign, so alpha "
        "is minus the slope.",
        "no exp": "You return the intercept, which is ln a. Undo the logarithm with `exp`.",
        "order": "You return alpha first. Return `(a, alpha)`.",
        "unpacked": "You take the slope for the intercept. `np.polyfit` returns the slope first.",
        "plain losses": "You fit the losses themselves. A power law is straight only when both "
        "axes are logarithmic, so take their logarithms too.",
        "plain compute": "You fit against the compute itself. Take its logarithm.",
        "base ten": "You take logarithms to base 10, and undo them with `exp`. Use `np.log`.",
        "axes": "You fit the compute as a function of the loss. `np.polyfit` takes x first, and x "
        "is the logarithm of the compute.",
        "two points": "Your line joins the first run to the last, so their luck decides it. Fit "
        "all the runs.",
    },
)


def _marks() -> Iterator[Case]:
    rows = ["111011011", "110111101", "001111111"]
    right = torch.tensor([[mark == "1" for mark in row] for row in rows])
    yield Case("stretches of 2", {"right": right, "k": 2})
    yield Case("stretches of 4", {"right": right, "k": 4})
    yield Case("single tokens", {"right": right, "k": 1})
    yield Case("stretches of 3, in rows of 8", {"right": right[:, :8], "k": 3})
    yield Case(
        "no stretch that is all right",
        {"right": right, "k": 9},
        diagnosis="When k is T, each row is one stretch. If none is all right, return 0.",
    )


def _flawed_exact_match(slips: Slips, right: Tensor, k: int) -> float:
    if "power" in slips:
        return right.float().mean().item() ** k
    rows = right.reshape(1, -1) if "across rows" in slips else right
    stretches = rows.unfold(1, k, k if "no overlap" in slips else 1)
    if "early end" in slips:
        stretches = stretches[:, :-1]
    if "first only" in slips:
        stretches = stretches[:, :1]
    marks = stretches.any(dim=-1) if "any" in slips else stretches.all(dim=-1)
    if "part marks" in slips:
        marks = stretches
    total = 1 if "count" in slips else right.numel() if "by tokens" in slips else marks.numel()
    return int(marks.sum()) / total


exact_match = Exercise(
    title="exact match",
    reference=lambda right, k: right.unfold(1, k, 1).all(dim=-1).float().mean().item(),
    cases=_marks,
    flawed=_flawed_exact_match,
    mistakes={
        "early end": "You miss the last stretch of each row. A row of T tokens has T − k + 1.",
        "no overlap": "You cut each row into separate pieces. A stretch starts at every token.",
        "across rows": "Your stretches run from the end of one row into the next, which is another "
        "text. Keep each within its row.",
        "any": "You pass a stretch if any of its tokens is right. All of them must be.",
        "part marks": "You give partial credit, by averaging within a stretch. Use `all` first.",
        "power": "You raise the share of right tokens to the power k. That assumes that they are "
        "independent, and easy tokens come in runs. Count the real stretches.",
        "first only": "You score only the first k tokens of each row. Try every starting place.",
        "by tokens": "You divide by the number of tokens. Divide by the number of stretches.",
        "count": "You return how many stretches are right. Divide by how many there are.",
    },
    errors={
        r"mean\(\).*dtype": "PyTorch will not take the mean of booleans. Call `.float()` first.",
    },
)
