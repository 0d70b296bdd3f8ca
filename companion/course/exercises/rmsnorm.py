"""RMSNorm: the size of a vector, dividing by it safely, and the layer with its gain."""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.properties import independent
from companion.model.llama import RMSNorm

USUAL, OTHER = Axes(B=2, T=5, D=12), Axes(B=3, T=7, D=4)
EACH_TOKEN_ALONE = [independent(1, "tokens"), independent(0, "rows of the batch")]

# The size

SIZE_MISTAKES = {
    "sum": "You sum the squares, which measures the vector's length and grows with D. Take their "
    "mean.",
    "no root": "You leave out the square root, so you have the mean square and not the RMS.",
    "no keepdim": "Your mean drops the last axis, so it no longer lines up with `x`. Use "
    "`keepdim=True` to get (B, T, 1).",
    "token axis": "You average over the tokens, T. Each token has its own size: average over the "
    "last axis, D.",
    "whole tensor": "You take one mean over the whole tensor. Each token has its own size: give "
    "`dim=-1`.",
    "batch axis": "You average over the batch, B. Average over the last axis, D.",
    "variance": "You measure the spread around the mean, as `var` and `std` do. The RMS measures "
    "from zero: square the numbers as they are.",
    "sample variance": "You use `var` or `std`, which measure the spread around the mean. The RMS "
    "measures from zero: square the numbers as they are.",
    "mean first": "You take the mean before squaring, so positive and negative numbers cancel. "
    "Square first.",
    "absolute": "You average absolute values, which is also what taking the root before the mean "
    "does. The order is square, mean, root.",
    "no square": "You never square the numbers, so their mean can be negative and its root NaN.",
    "length over D": "You divide the length by D. The D belongs under the root, so that is √D.",
    "doubled": "You double the numbers: `x * 2` is no square. Write `x ** 2`.",
    "over B": "You divide the sum of squares by B, which is what `len(x)` gives. There are D of "
    "them: use `x.shape[-1]`.",
    "over T": "You divide the sum of squares by T. There are D of them: use `x.shape[-1]`.",
}


def _mean_square(slips: Slips, x: Tensor) -> Tensor:
    B, T, D = x.shape
    axis = 1 if "token axis" in slips else 0 if "batch axis" in slips else -1

    def mean(y: Tensor) -> Tensor:
        if "whole tensor" in slips:
            return y.sum() if "sum" in slips else y.mean()
        reduce = torch.sum if "sum" in slips else torch.mean
        return reduce(y, dim=axis, keepdim="no keepdim" not in slips)

    if "mean first" in slips:
        return mean(x) ** 2
    if "absolute" in slips:
        return mean(x.abs()) ** 2
    if slips & {"variance", "sample variance"}:
        x = x - x.mean(dim=axis, keepdim=True)
    factors = {
        "sample variance": D / (D - 1),
        "length over D": 1 / D,
        "over T": D / T,
        "over B": D / B,
    }
    factor = next((factors[slip] for slip in factors if slip in slips), 1)
    if "doubled" in slips:
        return factor * mean(2 * x)
    return factor * mean(x if "no square" in slips else x**2)


def root_mean_square(x: Float[Tensor, "B T D"]) -> Float[Tensor, "B T 1"]:
    return x.pow(2).mean(dim=-1, keepdim=True).sqrt()


def _size_cases() -> Iterator[Case]:
    for axes in (USUAL, OTHER):
        yield Case("random vectors", {"x": axes.randn("B T D")}, axes)
    yield Case(
        "very short vectors",
        {"x": 1e-5 * USUAL.randn("B T D")},
        USUAL,
        diagnosis="Very short vectors come out wrong. This function only measures, so add no "
        "small number to it, and set no lower limit.",
        tolerance=1e-5,
    )


def _flawed_size(slips: Slips, x: Tensor) -> Tensor:
    size = _mean_square(slips, x) ** (1 if "no root" in slips else 0.5)
    size = _mean_square(slips, x) / 2 if "halved" in slips else size
    size = 1 / size if "reciprocal" in slips else size
    return x / size if "divided" in slips else size


size = Exercise(
    title="the root mean square",
    reference=root_mean_square,
    cases=_size_cases,
    flawed=_flawed_size,
    mistakes=SIZE_MISTAKES
    | {
        "halved": "You halve the mean square: `m ** 1/2` means `(m ** 1) / 2`. Use `.sqrt()`.",
        "reciprocal": "You return 1 / RMS, which is what `rsqrt` gives. Use `sqrt`.",
        "divided": "You return `x` divided by its RMS. That comes next: here, return the RMS.",
    },
    errors={
        r"\n.*math\.sqrt\(.*(mean|sum)": "`math.sqrt` takes one number. For a tensor, use "
        "`torch.sqrt`.",
        r"bitwise_xor": "In Python, `^` is not a power. Use `** 2`.",
    },
    properties=EACH_TOKEN_ALONE,
)

# The division

NORMALIZE_MISTAKES = {
    "eps outside": "You add `eps` after the square root. It goes under the root, with the mean "
    "square.",
    "no eps": "`eps` has no effect on your divisor, so a vector of zeros would give 0 / 0. Add it "
    "to the mean square, under the root.",
    "fixed eps": "You use 1e-5 whatever you are given. Use the argument `eps`: models differ.",
    "other fixed eps": "You use 1e-6 whatever you are given. Use the argument `eps`.",
    "multiplied": "You multiply by the RMS, so long vectors grow longer. Divide by `sqrt`, or "
    "multiply by `rsqrt`.",
    "centred": "You subtract the mean from the result, as LayerNorm does. RMSNorm only divides.",
    "16 bits": "Your squares overflow float16, so you divide by infinity and get zeros. Convert "
    "with `.float()` before you square, and convert back only after you divide.",
    "stays wide": "You return float32 for a 16-bit input. Convert back to the input's dtype. If "
    "you wrote `x = x.float()`, `x.dtype` has changed: use another name.",
    **SIZE_MISTAKES,
    "two roots": "You take the root twice, since the RMS already holds one. `eps` is added to the "
    "mean square, and then comes the only root.",
    "eps in the sum": "You add `eps` to the sum of squares, so it is divided by D too. Add it to "
    "their mean.",
    "eps as floor": "You use `eps` as a lower limit. Add it to the mean square, under the root.",
    "eps on x": "You add `eps` to `x` before squaring. Add it to the mean square.",
    "eps last": "You add `eps` after dividing, where it protects nothing. It goes under the root.",
    "factor alone": "You return the factor, 1 / RMS. Multiply `x` by it.",
    "eps squared": "You add the square of `eps`. Add it as it is, to the mean square.",
    "always half": "You always return float16. Return the dtype that came in, `x.dtype`.",
}
SIXTEEN_BITS = (
    "This is right in float32 and wrong in 16 bits. Convert with `.float()` before you square, and "
    "go back to the input's dtype after you divide."
)


def normalized(x: Float[Tensor, "B T D"], eps: float) -> Float[Tensor, "B T D"]:
    """It must not call our layer: a reader's layer that used it would not count as theirs."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(dim=-1, keepdim=True) + eps)).to(x.dtype)


def _inputs() -> Iterator[tuple[str, Tensor, float, Axes]]:
    yield "random vectors", 3 * USUAL.randn("B T D"), 1e-5, USUAL
    yield "vectors so short that eps matters", 0.003 * OTHER.randn("B T D"), 1e-5, OTHER
    yield "an eps of 0.01", 0.1 * USUAL.randn("B T D"), 0.01, USUAL


def _narrow_inputs() -> Iterator[tuple[str, Tensor]]:
    yield "large numbers in float16", (2000 * USUAL.randn("B T D")).half()
    yield "numbers in bfloat16", USUAL.randn("B T D").bfloat16()


def _normalize_cases() -> Iterator[Case]:
    for about, x, eps, axes in _inputs():
        yield Case(about, {"x": x, "eps": eps}, axes)
    for about, x in _narrow_inputs():
        yield Case(about, {"x": x, "eps": 1e-5}, USUAL, diagnosis=SIXTEEN_BITS, tolerance=0.02)


def _flawed_normalize(slips: Slips, x: Tensor, eps: float) -> Tensor:
    wide = x if "16 bits" in slips else x.float()
    eps = 1e-5 if "fixed eps" in slips else 1e-6 if "other fixed eps" in slips else eps
    if "centred" in slips:
        wide = wide - wide.mean(dim=-1, keepdim=True)
    square = _mean_square(slips, wide + eps if "eps on x" in slips else wide)

    square = square.sqrt() if "two roots" in slips else square
    eps = eps / x.shape[-1] if "eps in the sum" in slips else eps
    eps = eps**2 if "eps squared" in slips else eps
    power = 1 if "no root" in slips else 0.5
    if "eps outside" in slips:
        divisor = square**power + eps
    elif "eps as floor" in slips:
        divisor = square.clamp(min=eps) ** power
    else:
        divisor = (square + (0 if slips & {"no eps", "eps on x", "eps last"} else eps)) ** power

    top = 1 if "factor alone" in slips else wide
    result = top * divisor if "multiplied" in slips else top / divisor
    result = result + eps if "eps last" in slips else result
    if "always half" in slips:
        return result.half()
    return result if "stays wide" in slips else result.to(x.dtype)


normalize = Exercise(
    title="normalizing",
    reference=normalized,
    cases=_normalize_cases,
    flawed=_flawed_normalize,
    mistakes=NORMALIZE_MISTAKES,
    errors=size.errors,
    properties=EACH_TOKEN_ALONE,
)

# The layer


def _layer_cases() -> Iterator[Case]:
    for about, x, eps, axes in _inputs():
        yield Case(about, {"x": x}, axes, init=(axes["D"], eps))
    for about, x in _narrow_inputs():
        init = USUAL["D"], 1e-5
        yield Case(about, {"x": x}, USUAL, init, diagnosis=SIXTEEN_BITS, tolerance=0.02)


def _in_the_dtype_of(answer: Any, x: Tensor) -> Any:
    """A 16-bit model has 16-bit gains, so the gain may come before or after converting back."""
    return answer.to(x.dtype)(x) if isinstance(answer, nn.Module) else answer(x)


def _flawed_layer(slips: Slips, layer: RMSNorm, x: Tensor) -> Tensor:
    gain = layer.weight.to(x.dtype)
    unit = _flawed_normalize(slips, x * gain if "gain first" in slips else x, layer.eps)
    unit = x if "not normalized" in slips else unit
    unit = x * unit if "times x" in slips else x / unit if "x over" in slips else unit
    if slips & {"no gain", "gain first"}:
        return unit
    if "gain added" in slips:
        return unit + gain
    if "gain by matmul" in slips:
        return unit @ gain.to(unit.dtype)
    gain = 1 + gain if "one plus" in slips else 1 / gain if "gain divides" in slips else gain
    return unit * gain + x if "residual" in slips else unit * gain


def _starts_at_one(layer: nn.Module) -> str | None:
    (gain,) = layer.parameters()
    if (gain == 1).all():
        return None
    if (gain == 0).all():
        return "Your gain starts at 0, which erases every vector. Start it with `torch.ones`."
    return "Your gain should start at 1, so that at first it changes nothing. Use `torch.ones`."


layer = Exercise(
    title="RMSNorm",
    reference=RMSNorm,
    cases=_layer_cases,
    flawed=_flawed_layer,
    mistakes={
        "no gain": "You never use `weight`. Multiply the normalized vector by it.",
        "gain first": "You apply the gain before normalizing, which then undoes its overall size. "
        "Normalize first.",
        "gain added": "You add `weight`. It is a gain: multiply by it.",
        "not normalized": "You apply the gain to `x` itself. Normalize `x` first, and keep the "
        "result.",
        "times x": "You multiply `x` by the normalized vector. That is already `x` over its RMS, "
        "and needs only the gain.",
        "x over": "You divide `x` by the normalized vector. That is already `x` over its RMS, and "
        "needs only the gain.",
        "one plus": "You multiply by `1 + weight`, as some other models do. A Llama multiplies by "
        "`weight`, which starts at 1.",
        "gain divides": "You divide by `weight`. Multiply by it.",
        "gain by matmul": "You use `@`, which sums over D. Each number has its own gain: use `*`.",
        "residual": "You add `x` to the result, which brings its size back. Return only the "
        "normalized vector times the gain.",
    }
    | NORMALIZE_MISTAKES,
    errors={
        r"has no attribute 'eps'|name 'eps' is not defined": "`forward` cannot see the arguments "
        "of `__init__`. Store `self.eps = eps` there, and read `self.eps`.",
        r"missing 1 required positional argument: 'eps'": "`normalize` needs `eps` as well. Store "
        "it in `__init__`, and pass `self.eps`.",
        **size.errors,
    },
    properties=EACH_TOKEN_ALONE,
    at_start=_starts_at_one,
    observe=_in_the_dtype_of,
)
