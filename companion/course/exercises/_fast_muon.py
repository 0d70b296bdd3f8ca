"""The cases and mistakes of the Newton–Schulz exercise in "Muon"."""

from collections.abc import Iterator

import torch
from torch import Tensor

from companion.course.exercise import Case, Slips

MISTAKES = {
    "not scaled": "You leave the matrices at their own size. The polynomial throws a singular "
    "value much over 1 towards infinity, so first divide each matrix by its norm.",
    "one norm": "You divide the whole stack by one norm, so a faint matrix is drowned by its "
    "neighbours. Each needs its own: `dim=(1, 2), keepdim=True`.",
    "row norms": "You divide each row by its length. Divide each matrix by one number, its norm "
    "over both axes.",
    "entries squared": "You square the entries of `X @ X.mT`. Multiply it by itself with `@`.",
    "scaled each time": "You divide by the norm in every round, which undoes the growth. Do it "
    "once, before the loop.",
    "stale square": "You work out `X @ X.mT` only once. `X` changes, so do it in every round.",
    "sign": "You subtract the middle term. Its coefficient is negative already, so add it.",
    "always five": "You always make five rounds. Make `steps` of them.",
    "no root": "You divide by the sum of the squares. The Frobenius norm is that sum's square "
    "root.",
    "column norms": "You divide each column by its length. Divide each matrix by one number, its "
    "norm over both axes: `dim=(1, 2)`.",
    "spectral": "You divide by the largest singular value, as `ord=2` does. Use the Frobenius "
    "norm, the root of the sum of the squares.",
    "one round": "You get only one round. Store each result in `X`, so that the next round starts "
    "from it, and return after the loop.",
    "no a": "You leave out the constant `a`. The first term is `a * X`.",
    "no square": "Your last term has `A` where it needs `A @ A`.",
    "one more": "You make one round too many. `range(steps)` gives `steps` of them.",
    "one short": "You make one round too few. `range(steps)` gives `steps` of them.",
}


def cases() -> Iterator[Case]:
    def case(about: str, matrices: Tensor, steps: int, diagnosis: str = "") -> Case:
        args = {"matrices": matrices, "steps": steps}
        return Case(about, args, diagnosis=diagnosis, tolerance=1e-3)

    wide = torch.randn(2, 3, 7) * torch.tensor([0.5, 0.1])[:, None, None]
    yield case("two wide matrices and two rounds", wide, 2)
    yield case("five rounds", wide, 5)
    yield case("one tall matrix", torch.randn(1, 6, 4) / 4, 3)
    yield case("no rounds", wide, 0)
    yield case(
        "a matrix of zeros",
        torch.zeros(1, 3, 7),
        5,
        "A gradient of zeros has a norm of 0, and you divide by it. Add 1e-7 to the norm.",
    )


def flawed(slips: Slips, matrices: Tensor, steps: int) -> Tensor:
    def scaled(x: Tensor) -> Tensor:
        axes = (0, 1, 2) if "one norm" in slips else (2,) if "row norms" in slips else (1, 2)
        norm = torch.linalg.vector_norm(x, dim=1 if "column norms" in slips else axes, keepdim=True)
        if "spectral" in slips:
            norm = torch.linalg.matrix_norm(x.nan_to_num(0, 0, 0), ord=2, keepdim=True)
        return x / ((norm.square() if "no root" in slips else norm) + 1e-7)

    a, b, c = 3.4445, 4.7750 if "sign" in slips else -4.7750, 2.0315
    x = first = matrices if "not scaled" in slips else scaled(matrices)
    steps = min(steps, 1) if "one round" in slips else steps + ("one more" in slips)
    for _ in range(5 if "always five" in slips else steps - ("one short" in slips)):
        if "scaled each time" in slips:
            x = scaled(x)
        square = first @ first.mT if "stale square" in slips else x @ x.mT
        fourth = square * square if "entries squared" in slips else square @ square
        fourth = square if "no square" in slips else fourth
        x = (1 if "no a" in slips else a) * x + (b * square + c * fourth) @ x
    return x
