"""LoRA: an adapter as a formula and as a module, merging it, and rounding weights to 4 bits."""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips

USUAL, OTHER = Axes(B=2, T=5, D=12, F=7, r=3), Axes(B=3, T=4, D=6, F=9, r=2)

# What the layer, the module and the merge have in common

SCALE_MISTAKES = {
    "no scale": "You leave out the factor. Multiply the adapter's part by `alpha / r`.",
    "alpha alone": "You multiply by `alpha`, and do not divide by the rank, which is `len(A)`.",
    "upside down": "You multiply by `r / alpha`. It is `alpha / r`.",
    "over D": "You divide `alpha` by D. The rank is the number of rows of `A`: `len(A)`.",
    "over F": "You divide `alpha` by F. The rank is the number of rows of `A`, or columns of `B`.",
    "root": "You divide `alpha` by √r, as a later variant does. Plain LoRA divides by r.",
    "floored": "You divide with `//`, which rounds `alpha / r` down. Use `/`.",
    "always 2": "You multiply by 2 whatever `alpha` is. The factor is `alpha / r`.",
    "all scaled": "You scale the frozen part too. Only the adapter's part gets `alpha / r`.",
    "change alone": "You return only the adapter's part. It is a change: add it to what `W` gives.",
    "frozen alone": "The adapter has no effect on your result. Add its part to what `W` gives.",
    "subtracted": "You subtract the adapter's part. Add it.",
}


def _combined(
    slips: Slips, frozen: Tensor, change: Tensor, W: Tensor, r: int, alpha: float
) -> Tensor:
    divisors = {"alpha alone": 1, "over D": W.shape[1], "over F": len(W), "root": r**0.5}
    scale = alpha / next((divisors[slip] for slip in divisors if slip in slips), r)
    scale = 1 if "no scale" in slips else 1 / scale if "upside down" in slips else scale
    scale = alpha // r if "floored" in slips else 2 if "always 2" in slips else scale
    frozen = scale * frozen if "all scaled" in slips else frozen
    if "frozen alone" in slips:
        return frozen
    change = (-scale if "subtracted" in slips else scale) * change
    return change if "change alone" in slips else frozen + change


def _matrices(axes: Axes, alpha: float) -> dict[str, Tensor | float]:
    return {"W": axes.randn("F D"), "A": axes.randn("r D"), "B": axes.randn("F r"), "alpha": alpha}


# The layer


def adapted(
    x: Float[Tensor, "B T D"],
    W: Float[Tensor, "F D"],
    A: Float[Tensor, "r D"],
    B: Float[Tensor, "F r"],
    alpha: float,
) -> Float[Tensor, "B T F"]:
    return F.linear(x, W) + alpha / len(A) * F.linear(F.linear(x, A), B)


def _layer_cases() -> Iterator[Case]:
    for axes, alpha in ((USUAL, 16), (OTHER, 5)):
        yield Case("random matrices", {"x": axes.randn("B T D"), **_matrices(axes, alpha)}, axes)
    yield Case("an x with no batch axis", {"x": USUAL.randn("T D"), **_matrices(USUAL, 4)}, USUAL)


def _flawed_layer(slips: Slips, x: Tensor, W: Tensor, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    frozen = W @ x if "as columns" in slips else x @ (W if "W as it is" in slips else W.T)
    narrow = (frozen if "in a row" in slips else x) @ (A if "A as it is" in slips else A.T)
    narrow = narrow.relu() if "relu" in slips else narrow
    change = narrow @ (B if "B as it is" in slips else B.T)
    return _combined(slips, frozen, change, W, len(A), alpha)


layer = Exercise(
    title="a layer with an adapter",
    reference=adapted,
    cases=_layer_cases,
    flawed=_flawed_layer,
    mistakes=SCALE_MISTAKES
    | {
        "W as it is": "`W` is (F, D), with a row for each output. Use `x @ W.T`.",
        "A as it is": "`A` is (r, D), with a row for each output. Use `x @ A.T`.",
        "B as it is": "`B` is (F, r), with a row for each output. Multiply by `B.T`.",
        "as columns": "You write `W @ x`, which needs `x` to be a column. Its vectors lie along "
        "its last axis, so use `x @ W.T`, and likewise for `A` and `B`.",
        "in a row": "You give the adapter the frozen layer's output. It stands beside that layer, "
        "and reads the same `x`.",
        "relu": "You put a ReLU between `A` and `B`. There is nothing between them, which is what "
        "lets them merge into `W`.",
    },
)

# The module


class LoRA(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        inputs, outputs = frozen.in_features, frozen.out_features
        self.frozen, self.alpha = frozen.requires_grad_(False), alpha
        self.A = nn.Parameter(torch.randn(rank, inputs) / (3 * inputs) ** 0.5)
        self.B = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Float[Tensor, "... D"]) -> Float[Tensor, "... F"]:
        return adapted(x, self.frozen.weight, self.A, self.B, self.alpha)


def _module_cases() -> Iterator[Case]:
    wide = Axes(B=2, T=5, D=24, F=7, r=3)  # enough numbers in A to judge their spread
    for about, axes, shape, alpha in [
        ("a layer that narrows", wide, "B T D", 16),
        ("a layer that widens", OTHER, "B T D", 5),
        ("an x with no batch axis", USUAL, "T D", 4),
    ]:
        frozen = nn.Linear(axes["D"], axes["F"], bias=False)
        yield Case(about, {"x": axes.randn(shape)}, axes, init=(frozen, axes["r"], alpha))


def _flawed_module(slips: Slips, module: LoRA, x: Tensor) -> Tensor:
    return _flawed_layer(slips, x, module.frozen.weight, module.A, module.B, module.alpha)


def lets_the_gradient_through(module: nn.Module, case: Case) -> str | None:
    """For a linear function, x times the gradient of the sum gives that sum back."""
    x = case.args["x"].requires_grad_()
    with torch.enable_grad():
        y = module(x)
        if not y.requires_grad or not torch.allclose(module(2 * x), 2 * y, atol=1e-3):
            return None
        (gradient,) = torch.autograd.grad(y.sum(), x, materialize_grads=True)
    if torch.allclose((gradient * x).sum(), y.sum(), atol=1e-2):
        return None
    return (
        "The gradient does not pass through your whole layer to `x`, so the adapters in earlier "
        "blocks would learn from a wrong one. Freeze with `requires_grad_(False)`, and use no "
        "`no_grad` or `detach` in `forward`."
    )


def _starts_well(module: nn.Module) -> str | None:
    frozen, A, B = (getattr(module, name, None) for name in ("frozen", "A", "B"))
    if not isinstance(frozen, nn.Linear):
        return "Keep the layer itself as `self.frozen`. The lesson reads it by that name."
    if not isinstance(A, nn.Parameter) or not isinstance(B, nn.Parameter):
        return (
            "Store the two matrices as `self.A` and `self.B`, each an `nn.Parameter` and not a "
            "layer. The lesson reads them by those names."
        )
    if frozen.weight.requires_grad:
        return (
            "The old layer is not frozen, so it would be trained too. Call "
            "`frozen.requires_grad_(False)`, with the underscore: assigning to `requires_grad` "
            "on a module does nothing."
        )
    if not A.any() and not B.any():
        return "`A` and `B` both start at zero, so neither gets a gradient. Draw `A` at random."
    if not A.any():
        return "You start `A` at zero and `B` at random. LoRA does it the other way round."
    if B.any():
        return (
            "`B` does not start at zero, so the adapter changes the model before it has learned "
            "anything. Use `torch.zeros`."
        )
    if not A.diff(dim=0).any():
        return "The rows of `A` start equal, so they would all learn the same. Draw them at random."
    if not A.square().mean() * A.shape[1] < 4:
        return (
            "`A` starts too large. `A x` adds up D products, so it grows with √D, and each step "
            "of `B` would jolt the model. Divide `torch.randn` by `(3 * D) ** 0.5`."
        )
    return None


module = Exercise(
    title="the LoRA module",
    reference=LoRA,
    cases=_module_cases,
    flawed=_flawed_module,
    mistakes=layer.mistakes,
    errors={
        r"'Linear' object has no attribute '(shape|size|T|t)'": "`frozen` is a layer, not a "
        "matrix. Its matrix is `frozen.weight`, with sizes `in_features` and `out_features`.",
        r"^TypeError.*'Linear'": "`frozen` is a layer, not a matrix. Call it, as in "
        "`self.frozen(x)`, or use its matrix, `self.frozen.weight`.",
        r"'Parameter' object is not callable": "`A` and `B` are matrices, not layers. Multiply by "
        "them: `x @ self.A.T`.",
    },
    properties=[lets_the_gradient_through],
    at_start=_starts_well,
)

# The merge


def merged(
    W: Float[Tensor, "F D"], A: Float[Tensor, "r D"], B: Float[Tensor, "F r"], alpha: float
) -> Float[Tensor, "F D"]:
    return W + alpha / len(A) * B @ A


def _merge_cases() -> Iterator[Case]:
    for axes, alpha in ((USUAL, 16), (OTHER, 5)):
        yield Case("random matrices", _matrices(axes, alpha), axes)


def _flawed_merge(slips: Slips, W: Tensor, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    change = A @ B if "A first" in slips else A.T @ B.T if "transposed" in slips else B @ A
    return _combined(slips, W, change, W, len(A), alpha)


merge = Exercise(
    title="merging",
    reference=merged,
    cases=_merge_cases,
    flawed=_flawed_merge,
    mistakes=SCALE_MISTAKES
    | {
        "A first": "You multiply `A @ B`. `A` acts first, so it stands on the right: `B @ A`.",
        "transposed": "Your change is (D, F), and `W` is (F, D). Use `B @ A`, with no transposes.",
    },
)

# Four bits, which "QLoRA and other adapters" checks


def rounded(
    blocks: Float[Tensor, "N size"], levels: Float[Tensor, " levels"]
) -> tuple[Int[Tensor, "N size"], Float[Tensor, "N 1"]]:
    scales = blocks.abs().amax(dim=1, keepdim=True)
    return torch.bucketize(blocks / scales, (levels[1:] + levels[:-1]) / 2), scales


def _rounding_cases() -> Iterator[Case]:
    odd, even = [-1, -0.55, -0.2, 0, 0.15, 0.45, 1], [-1, -0.4, 0, 0.25, 0.6, 1]
    for count, size, levels in ((5, 12, torch.tensor(odd)), (8, 3, torch.tensor(even))):
        blocks = torch.randn(count, size) * torch.logspace(-1, 1, count)[:, None]
        yield Case("blocks of different sizes", {"blocks": blocks, "levels": levels}, {"N": count})


def _flawed_rounding(slips: Slips, blocks: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    sizes = blocks if "signed" in slips else blocks.abs()
    scales = sizes.amax(dim=0 if "columns" in slips else 1, keepdim="no keepdim" not in slips)
    scales = blocks.amax(dim=1, keepdim=True).abs() if "abs last" in slips else scales
    scales = sizes.mean(dim=1, keepdim=True) if "mean" in slips else scales
    scales = sizes.max() if "one scale" in slips else scales
    unit = blocks if "unscaled" in slips else blocks / scales
    unit = blocks * scales if "multiplied" in slips else unit
    unit = unit.abs() if "sign lost" in slips else unit
    gaps = unit[..., None] - levels
    gaps = gaps if "signed gap" in slips else gaps.abs()
    codes = gaps.argmax(dim=-1) if "farthest" in slips else gaps.argmin(dim=-1)
    if "next up" in slips:
        codes = torch.bucketize(unit, levels)
    if "even" in slips:
        codes = ((unit + 1) / 2 * (len(levels) - 1)).round().long()
    return levels[codes] if "values" in slips else codes, scales


quantize = Exercise(
    title="rounding to the nearest level",
    reference=rounded,
    cases=_rounding_cases,
    flawed=_flawed_rounding,
    mistakes={
        "signed": "Your scale is the largest weight, so a larger negative one falls outside the "
        "levels. Take `abs()` first.",
        "abs last": "You take `abs()` after the maximum, so a larger negative weight falls "
        "outside the levels. Take `abs()` first.",
        "mean": "Your scale is the mean size, so the larger weights fall outside the levels. Take "
        "the largest.",
        "one scale": "You take one scale for all the blocks, so one large weight coarsens them "
        "all. Give `dim=1`.",
        "columns": "You take the scales down the columns. Each row is a block: use `dim=1`.",
        "no keepdim": "Your scales lose their last axis, and no longer line up with the blocks. "
        "Use `keepdim=True`.",
        "unscaled": "You compare the weights themselves with the levels. Divide each block by its "
        "scale first.",
        "signed gap": "You take the lowest difference, which is always that from the top level. "
        "The nearest has the lowest *absolute* difference.",
        "multiplied": "You multiply each block by its scale. To bring it between −1 and 1, divide.",
        "sign lost": "You round the weights' absolute values, so none comes back negative. Use "
        "`abs()` for the scale, and divide the weights as they are.",
        "farthest": "You pick the farthest level. Use `argmin`.",
        "next up": "You always round up, as `bucketize` and `searchsorted` do. Pick the nearest "
        "level, or search among the points halfway between them.",
        "even": "You round as if the levels were evenly spaced. They are not: use `levels`.",
        "values": "You return the levels themselves. A code is a level's index, which is what "
        "fits in 4 bits.",
    },
    gradients=False,
)
