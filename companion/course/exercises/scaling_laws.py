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
    log = np.log10 if "base ten" in slips else np.log2 if "base two" in slips else np.log
    x = np.array(compute) if "plain compute" in slips else log(compute)
    y = np.array(losses) if "plain losses" in slips else log(losses)
    if "two points" in slips:
        x, y = x[[0, -1]], y[[0, -1]]
    slope, intercept = np.polyfit(y, x, 1) if "axes" in slips else np.polyfit(x, y, 1)
    if "unpacked" in slips:
        slope, intercept = intercept, slope
    a = float(intercept) if "no exp" in slips else math.exp(intercept)
    if "ten to the" in slips:
        a = 10 ** float(intercept)
    if "a negated" in slips:
        a = math.exp(-intercept)
    if "exp of both" in slips:
        slope = np.exp(slope) if "sign" in slips else -np.exp(-slope)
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
        "ten to the": "You take natural logarithms, and undo them with a power of 10. Use `exp`.",
        "base two": "You take logarithms to base 2, and undo them with `exp`. Use `np.log`.",
        "a negated": "You negate the intercept. It is ln a as it stands: only the slope changes "
        "sign.",
        "exp of both": "You apply `exp` to the slope too. Only a is inside a logarithm: alpha is "
        "minus the slope.",
    },
    errors={
        r"must be real number, not list": "`math.log` takes one number. `np.log` takes a whole "
        "list.",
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
    rows = rows[:1] if "first row" in slips else rows[-1:] if "last row" in slips else rows
    stretches = rows.unfold(1, k, k if "no overlap" in slips else 1)
    if "size and step" in slips:
        stretches = rows.unfold(1, 1, k)
    if "down the batch" in slips:
        stretches = rows.unfold(0, k, 1)
    if "short" in slips:
        stretches = stretches[..., :-1]
    if "wrong axis" in slips:
        stretches = stretches.mT
    if "early end" in slips:
        stretches = stretches[:, :-1]
    if "first only" in slips:
        stretches = stretches[:, :1]
    marks = stretches.any(dim=-1) if "any" in slips else stretches.all(dim=-1)
    if "part marks" in slips:
        marks = stretches
    if "rows" in slips:
        marks = marks.any(dim=1)
    if "one row's worth" in slips:
        return int(marks.sum()) / marks.shape[1]
    if "one fewer" in slips:
        return int(marks.sum()) / (len(right) * (right.shape[1] - k))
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
        "wrong axis": "You take `all` across the stretches. `unfold` puts each stretch's tokens "
        "on a new last axis, so use `dim=-1`.",
        "size and step": "You swap the size and the step. It is `unfold(1, k, 1)`.",
        "down the batch": "Your windows slide from row to row. The tokens lie along axis 1.",
        "short": "Your stretches hold k − 1 tokens. The slice is `i : i + k`.",
        "first row": "Only the first row counts. Is `return` inside the loop?",
        "last row": "Only the last row counts. Do you reset your totals inside the loop?",
        "rows": "You count the rows that hold a right stretch. Count the stretches themselves.",
        "one row's worth": "You divide by the stretches of one row. There are B times as many.",
        "one fewer": "You divide by T − k stretches for each row. A row has T − k + 1.",
    },
    errors={
        r"mean\(\).*dtype": "PyTorch will not take the mean of booleans. Call `.float()` first.",
    },
)
