"""SwiGLU: the bend, the gated layer, and its width."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.properties import independent
from companion.model.llama import SwiGLU

# The bend

# Each of these is a whole formula, written in place of SiLU.
BENDS: dict[str, tuple[Callable[[Tensor], Tensor], str]] = {
    "sigmoid": (
        torch.sigmoid,
        "You use the sigmoid alone, which never rises above 1. SiLU is its input times the "
        "sigmoid of that input.",
    ),
    "relu": (F.relu, "You use ReLU, which is 0 for every negative input. A Llama uses SiLU."),
    "gelu": (F.gelu, "You use GELU. Its curve is close to SiLU's, but a Llama uses SiLU."),
    "sign": (
        lambda x: x * torch.sigmoid(-x),
        "Your sigmoid faces the wrong way, and lets the negative numbers through. It is "
        "1 / (1 + exp(-x)), with a minus sign.",
    ),
    "precedence": (
        lambda x: x + torch.exp(-x),
        "You need brackets: `x / 1 + exp(-x)` divides by 1 and then adds. Divide by "
        "`(1 + exp(-x))`.",
    ),
    "inner precedence": (
        lambda x: x * (1 + torch.exp(-x)),
        "You multiply by `1 + exp(-x)`, and should divide by it. Check the brackets: "
        "`1 / 1 + exp(-x)` is not the sigmoid. Dividing by the sigmoid has the same effect.",
    ),
    "minus": (
        lambda x: x / (1 - torch.exp(-x)),
        "You divide by `1 - exp(-x)`. The sigmoid has a plus there.",
    ),
    "minus outside": (
        lambda x: x / (1 - torch.exp(x)),
        "Your minus is outside the `exp`: `-x.exp()` means `-(x.exp())`. Write `torch.exp(-x)`.",
    ),
    "added": (lambda x: x + torch.sigmoid(x), "You add the sigmoid to its input. Multiply them."),
    "tanh": (
        lambda x: x * torch.tanh(x),
        "You multiply by `tanh`, which runs from −1 to 1. Use the sigmoid, from 0 to 1.",
    ),
    "softmax": (
        lambda x: x * x.softmax(dim=-1),
        "You use a softmax, which makes the numbers compete. The sigmoid treats each alone.",
    ),
    "clipped": (
        lambda x: F.relu(x) * torch.sigmoid(x),
        "You cut negative inputs to 0. SiLU lets a little of them through: use no `relu`.",
    ),
    "squared": (
        lambda x: x * F.silu(x),
        "You multiply by the input twice. SiLU already holds that factor: it is x · sigmoid(x).",
    ),
    "no one": (
        lambda x: x / torch.exp(-x),
        "You divide by `exp(-x)` alone. The sigmoid's divisor is `1 + exp(-x)`.",
    ),
    "one inside": (
        lambda x: x / torch.exp(1 - x),
        "Your 1 is inside the `exp`. Add it afterwards: `1 + exp(-x)`.",
    ),
    "inside": (
        lambda x: torch.sigmoid(x * x),
        "You multiply inside the sigmoid. The factor belongs outside: x · sigmoid(x).",
    ),
}
BEND_MISTAKES = {slip: diagnosis for slip, (_, diagnosis) in BENDS.items()}


def sigmoid_linear_unit(x: Tensor) -> Tensor:
    return F.silu(x)


def _flawed_silu(slips: Slips, x: Tensor) -> Tensor:
    return next((bend for slip, (bend, _) in BENDS.items() if slip in slips), F.silu)(x)


def _silu_cases() -> Iterator[Case]:
    axes = Axes(B=2, T=5, F=12)
    yield Case("random numbers", {"x": 2 * axes.randn("B T F")}, axes)
    yield Case("a few round numbers", {"x": torch.tensor([-8.0, -1.0, 0.0, 1.0, 8.0])})
    yield Case(
        "large numbers",
        {"x": torch.tensor([20.0, 100.0, 200.0])},
        diagnosis="`exp(x)` overflows for large x, and ∞ / ∞ is NaN. Use `torch.sigmoid`, or the "
        "form with `exp(-x)`.",
    )


silu = Exercise(
    title="SiLU",
    reference=sigmoid_linear_unit,
    cases=_silu_cases,
    flawed=_flawed_silu,
    mistakes=BEND_MISTAKES,
    errors={
        r"\n.*math\.exp": "`math.exp` takes one number. For a tensor, use `torch.exp`.",
        r"Sigmoid.__init__|SiLU.__init__|'(Sigmoid|SiLU)'": "`nn.Sigmoid` and `nn.SiLU` are "
        "classes, which make layers. Call a function, such as `torch.sigmoid(x)`.",
        r"(batch2 tensor|cannot be multiplied).*\n.*(@|matmul).*(sigmoid|silu)|"
        r"(batch2 tensor|cannot be multiplied).*\n.*(sigmoid|silu).*@": "You use a matrix "
        "product. Here each number meets only its own partner: use `*`.",
    },
)

# The layer


def _layer_cases() -> Iterator[Case]:
    for about, axes in {
        "random vectors": Axes(B=2, T=5, D=12, F=20),
        "other widths": Axes(B=3, T=7, D=4, F=9),
        "a single token": Axes(B=2, T=1, D=6, F=16),
    }.items():
        yield Case(about, {"x": axes.randn("B T D")}, axes, init=(axes["D"], axes["F"]))


def _flawed_layer(slips: Slips, layer: SwiGLU, x: Tensor) -> Tensor:
    def bend(y: Tensor, when: bool = True) -> Tensor:
        return _flawed_silu(slips, y) if when else y

    source = bend(x, "bend first" in slips)
    gate = layer.up_proj(source) if "up twice" in slips else layer.gate_proj(source)
    up = layer.gate_proj(x) if "gate twice" in slips else layer.up_proj(x)
    if "swapped" in slips:
        gate, up = up, gate
    if "in a chain" in slips:
        return layer.up_proj(bend(gate))

    gate = bend(gate, not slips & {"no bend", "bend product", "bend first", "bend last"})
    up = x if "times x" in slips else bend(up, "bend both" in slips)
    if slips & {"no up", "no gate"}:
        hidden = gate if "no up" in slips else bend(up)
    elif "matmul" in slips:
        hidden = gate @ up
    else:
        hidden = gate + up if "sum" in slips else gate * up
    hidden = bend(hidden, "bend product" in slips)
    result = hidden if "no down" in slips else layer.down_proj(hidden)
    result = bend(result, bool(slips & {"bend last", "bend again"}))
    return result + x if "residual" in slips else result


layer = Exercise(
    title="SwiGLU",
    reference=SwiGLU,
    cases=_layer_cases,
    flawed=_flawed_layer,
    mistakes={
        "swapped": "You apply SiLU to `up_proj`, and it belongs on `gate_proj`. A new model would "
        "not mind, but trained weights know which is which.",
        "bend product": "You apply SiLU to the product. Apply it to the gate alone, then multiply.",
        "sum": "You add the two branches. A gate multiplies.",
        "no bend": "You multiply the branches with no SiLU. Apply it to the gate first.",
        "bend both": "You apply SiLU to both branches. Only the gate gets it.",
        "no up": "You never use `up_proj`, so this is a plain MLP. Multiply the gate by it.",
        "no gate": "You never use `gate_proj`, so this is a plain MLP. SiLU of the gate should "
        "multiply `up_proj(x)`.",
        "no down": "You never apply `down_proj`, so the result is still F wide.",
        "gate twice": "Both of your branches come from `gate_proj`. The second needs `up_proj`.",
        "up twice": "Both of your branches come from `up_proj`. The gate needs `gate_proj`.",
        "bend first": "You apply SiLU to `x`, before `gate_proj`. Apply it after.",
        "bend last": "You apply SiLU after `down_proj`. It belongs on the gate.",
        "bend again": "You apply SiLU again after `down_proj`. Return that result as it is.",
        "residual": "You add `x` to the result. The block around this layer does that, so here it "
        "would happen twice.",
        "matmul": "You join the branches with a matrix product. Each gate meets only its own "
        "partner: use `*`.",
        "times x": "You multiply the gate, which is F wide, by `x`, which is D wide. Multiply it "
        "by `up_proj(x)`.",
        "in a chain": "You feed one of `gate_proj` and `up_proj` into the other. They work side "
        "by side, and both read `x`.",
    }
    | BEND_MISTAKES,
    errors={
        r"unsupported operand.*'Linear'|must be Tensor, not Linear": "An `nn.Linear` is a layer, "
        "not a matrix. Call it, as in `self.up_proj(x)`.",
        **silu.errors,
    },
    properties=[independent(1, "tokens"), independent(0, "rows of the batch")],
)

# Its width


def hidden_width(dim: int, multiple: int) -> int:
    """`LlamaConfig`'s rule, for any multiple."""
    return (8 * dim // 3 + multiple - 1) // multiple * multiple


def _width_cases() -> Iterator[Case]:
    # With these multiples it makes no difference whether 8/3 of dim is first cut to an integer.
    for dim, multiple in ((128, 64), (4096, 256), (5120, 256), (100, 8)):
        yield Case("a width that needs rounding", {"dim": dim, "multiple": multiple})
    for dim, multiple in ((576, 64), (24_576, 8)):
        yield Case("a width that needs no rounding", {"dim": dim, "multiple": multiple})


RATIOS = {
    "four": Fraction(4),
    "two thirds": Fraction(2, 3),
    "two": Fraction(2),
    "three": Fraction(3),
    "four thirds": Fraction(4, 3),
    "upside down": Fraction(3, 8),
    "short decimal": Fraction(266, 100),
    "decimal": Fraction(267, 100),
}


def _flawed_width(slips: Slips, dim: int, multiple: int) -> float:
    multiple = 64 if "always 64" in slips else multiple
    dim = math.ceil(dim / multiple) * multiple if "dim first" in slips else dim
    exact = dim * next((RATIOS[slip] for slip in RATIOS if slip in slips), Fraction(8, 3))
    exact = Fraction(dim // 3 * 8) if "divided first" in slips else exact
    unrounded = {
        "not rounded": float(exact),
        "cut": int(exact),
        "dim first": int(exact),
        "remainder": int(exact) + int(exact) % multiple,
        "whole number": math.ceil(exact),
    }
    if found := [unrounded[slip] for slip in unrounded if slip in slips]:
        return found[0]

    steps = exact / multiple
    counts = {"down": int(steps), "nearest": round(steps), "one more": int(steps) + 1}
    count = next((counts[slip] for slip in counts if slip in slips), math.ceil(steps))
    return count if "count" in slips else count * multiple


def _is_an_int(answer: Any, case: Case) -> str | None:
    if isinstance(answer(*case.args.values()), int):
        return None
    return "Your value is right, but `nn.Linear` needs an `int`. Use `//`, `math.ceil` or `int`."


width = Exercise(
    title="the MLP's width",
    reference=hidden_width,
    cases=_width_cases,
    flawed=_flawed_width,
    mistakes={
        "down": "You round down to a multiple. Round up.",
        "nearest": "You round to the nearest multiple, which is sometimes below. Always round up.",
        "one more": "You add a whole step even when 8/3 of `dim` is already a multiple. Leave "
        "such a width as it is.",
        "count": "You return how many multiples are needed. Multiply that by `multiple`.",
        "not rounded": "You return 8/3 of `dim` as it is. Round it up to a multiple of `multiple`.",
        "cut": "You cut 8/3 of `dim` to a whole number and stop. Round it up to a multiple of "
        "`multiple`.",
        "whole number": "You round up to a whole number. Go on up to a multiple of `multiple`.",
        "always 64": "You round to 64 whatever you are given. Use the argument `multiple`.",
        "dim first": "You round `dim` and then take 8/3 of it, which is no longer a multiple. "
        "Round last.",
        "four": "You start from 4 × `dim`, the width for two matrices. Three get two thirds of it.",
        "two thirds": "You take two thirds of `dim`. It is two thirds of 4 × `dim`.",
        "two": "You start from 2 × `dim`, since `8 // 3` is 2. Multiply by 8 before you divide.",
        "three": "You start from 3 × `dim`. Keep 8/3 as a fraction, and round only the width.",
        "four thirds": "You start from 4/3 of `dim`. The budget is two matrices of 4 × `dim`, so "
        "it is 8/3.",
        "upside down": "You start from 3/8 of `dim`. The MLP widens: it is 8/3.",
        "remainder": "You add the remainder, which is how far you are past the last multiple. Add "
        "what is missing to the next one.",
        "divided first": "`dim // 3` drops a remainder, which you then need 8 times over. Multiply "
        "by 8 before you divide.",
        "short decimal": "You use 2.66, which is a little less than 8/3. Write `8 * dim / 3`.",
        "decimal": "You use 2.67, which is a little more than 8/3. Write `8 * dim / 3`.",
    },
    properties=[_is_an_int],
)
