"""The exercises of "Muon". Its Newton–Schulz exercise is `fast.orthogonalize`."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises import _fast_muon as newton_schulz


def _gradients() -> Iterator[Case]:
    def case(about: str, shapes: list[tuple[int, int]], steps: int, lr: float) -> Case:
        starts = [torch.randn(shape) for shape in shapes]
        grads = [torch.randn(steps, *shape) for shape in shapes]
        args = {"start": torch.cat([x.flatten() for x in starts]), "grads": grads, "lr": lr}
        return Case(about, args, tolerance=2e-3)

    yield case("three steps on a wide matrix and a tall one", [(3, 7), (6, 4)], 3, 0.5)
    yield case("two steps on three matrices of one shape", [(5, 5)] * 3, 2, 0.1)


def _observe(answer: Any, start: Tensor, grads: list[Tensor], lr: float) -> Tensor:
    """How far every number has moved, after a step for each gradient."""
    pieces = start.split([grad[0].numel() for grad in grads])
    weights = [nn.Parameter(x.view_as(g[0]).clone()) for x, g in zip(pieces, grads, strict=True)]
    averages = [torch.zeros_like(weight) for weight in weights]
    for step in range(len(grads[0])):
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad[step].clone()
        answer(list(weights), averages, lr)
    return torch.cat([weight.detach().flatten() for weight in weights]) - start


def _orthogonal(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:  # the same result, from a smaller square
        return _orthogonal(matrix.T).T
    return newton_schulz.flawed(Slips(), matrix[None], 5)[0]


@torch.no_grad()
def _flawed(slips: Slips, weights: list[Tensor], averages: list[Tensor], lr: float) -> None:
    keep = 0.1 if "shares swapped" in slips else 0.9
    for weight, average in zip(weights, averages, strict=True):
        assert weight.grad is not None
        grad = _orthogonal(weight.grad) if "too early" in slips else weight.grad
        new = keep * average + (1 - keep) * grad
        if "added on" in slips:
            new = average + new
        if "no decay" in slips:
            new = average + (1 - keep) * grad
        if "whole gradient" in slips:
            new = keep * average + grad
        direction = keep * new + (1 - keep) * grad
        if "forgets" not in slips:
            average.copy_(direction if "stores the mix" in slips else new)
        if "no look ahead" in slips:
            direction = new
        if not slips & {"not orthogonal", "too early"}:
            direction = _orthogonal(direction)
        side = min(weight.shape) if "shorter side" in slips else max(weight.shape)
        side = len(weight) if "rows" in slips else side
        side = weight.shape[1] if "columns" in slips else side
        side = weight.numel() if "entries" in slips else side
        size = 1 if "no side" in slips else side if "no root" in slips else math.sqrt(side)
        size = 1 / size if "divides" in slips else size
        size *= (1 if "no fifth" in slips else 0.2) * (1 if "no lr" in slips else lr)
        if "not in place" not in slips:
            weight += (size if "uphill" in slips else -size) * direction
        if "first only" in slips:
            return


step = Exercise(
    title="a step of Muon",
    reference=lambda weights, averages, lr: _flawed(Slips(), weights, averages, lr),
    cases=_gradients,
    observe=_observe,
    flawed=_flawed,
    mistakes={
        "forgets": "Each update follows only the newest gradient, so there is no momentum. "
        "`average = ...` makes a new tensor, which is lost when you return. Change the one that "
        "you were given, as in `average.copy_(...)`, and use it.",
        "not in place": "The weights do not move. `weight = weight - ...` makes a new tensor. "
        "Change the model's own, with `weight -= ...`.",
        "no look ahead": "You orthogonalize the new average itself. Update the average first, and "
        "then mix the gradient in once more: `0.9 * average + 0.1 * grad`.",
        "not orthogonal": "You step along the momentum as it is. Pass it through `orthogonal`.",
        "no side": "You leave out the square root of the longer side, so a larger matrix gets "
        "smaller entries in its update.",
        "no fifth": "You leave out the factor 0.2, so your steps are five times AdamW's size.",
        "uphill": "You add the update, which raises the loss. Subtract it.",
        "shares swapped": "You keep a tenth of the average. Keep 0.9 of it, and take 0.1 of the "
        "gradient. The number in `lerp` is the share of its argument.",
        "too early": "You orthogonalize each gradient and then average. An average of orthogonal "
        "matrices is not orthogonal, so do it last.",
        "shorter side": "You scale by the shorter side. Use `max(weight.shape)`.",
        "rows": "You scale by the number of rows. Use the longer side, `max(weight.shape)`.",
        "no root": "You multiply by the longer side itself. Take its square root.",
        "columns": "You scale by the number of columns. Use the longer side, `max(weight.shape)`.",
        "added on": "You add the new average to the old one, so it keeps growing. Replace it, with "
        "`average.copy_(...)`.",
        "no decay": "Your average never forgets. Multiply it by 0.9 before you add a tenth of the "
        "gradient.",
        "whole gradient": "You add the whole gradient to the average. Add a tenth of it.",
        "stores the mix": "You store the second mix in the average too. It is for this step only, "
        "so make it in a new tensor, and not in place.",
        "entries": "You scale by the number of entries. Use the longer side, `max(weight.shape)`.",
        "divides": "You divide by the root of the longer side. Multiply by it.",
        "first only": "Only the first matrix moves. Look for a `return` inside your loop.",
        "no lr": "You never multiply by `lr`.",
    },
    errors={
        r"leaf Variable that requires grad": "Autograd refuses to let you change a weight that it "
        "is watching. Keep `@torch.no_grad()` above your function.",
    },
    gradients=False,
)
