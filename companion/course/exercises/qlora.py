"""QLoRA and other adapters: from packed bytes back to weights, and an adapter layer.

The lesson's first exercise is `lora.quantize`.
"""

from collections.abc import Callable, Iterator

import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips

# From bytes to weights


def dequantized(
    pairs: UInt8[Tensor, "N half"], scales: Float[Tensor, "N 1"], levels: Float[Tensor, " 16"]
) -> Float[Tensor, "N size"]:
    by_byte = torch.cartesian_prod(levels, levels)  # the two levels that each byte stands for
    return F.embedding(pairs.int(), by_byte).flatten(1) * scales


def _byte_cases() -> Iterator[Case]:
    for about, count, half in [("five blocks", 5, 4), ("two blocks", 2, 3), ("one block", 1, 7)]:
        pairs = torch.randint(256, (count, half), dtype=torch.uint8)
        pairs[0, :2] = torch.tensor([0, 255])
        levels = torch.linspace(-1, 1, 16) ** 3
        args = {"pairs": pairs, "scales": 0.5 + 3 * torch.rand(count, 1), "levels": levels}
        yield Case(about, args, {"N": count})


def _flawed_bytes(slips: Slips, pairs: Tensor, scales: Tensor, levels: Tensor) -> Tensor:
    halves = [pairs % 16, pairs // 16] if "swapped" in slips else [pairs // 16, pairs % 16]
    codes = torch.stack(halves, dim=-1).flatten(1).long()
    codes = torch.cat(halves, dim=-1).long() if "end to end" in slips else codes
    codes = torch.stack(halves).reshape(codes.shape).long() if "first axis" in slips else codes
    values = codes if "codes" in slips else codes / 7.5 - 1 if "even" in slips else levels[codes]
    values = values.flatten() if "one row" in slips else values
    if "no scale" in slips:
        return values
    return values / scales if "divided" in slips else values * scales


dequantize = Exercise(
    title="from bytes to weights",
    reference=dequantized,
    cases=_byte_cases,
    flawed=_flawed_bytes,
    mistakes={
        "swapped": "The two codes of each byte have changed places. The first is `pairs // 16`, "
        "and the second `pairs % 16`.",
        "end to end": "You put all of a block's first codes before all of its second ones. They "
        "take turns: stack them with `dim=-1`, and then flatten.",
        "first axis": "You stack on the first axis, so the two codes of a byte end up far apart. "
        "Give `dim=-1`.",
        "no scale": "You return the levels, which lie between −1 and 1. Multiply by `scales`.",
        "divided": "You divide by the scales, as quantizing did. To undo that, multiply.",
        "codes": "You use the codes as if they were weights. Each is an index: look it up in "
        "`levels`.",
        "even": "You work the levels out as if they were evenly spaced. Look them up in `levels`.",
        "one row": "You flatten all the blocks into one row, which no longer lines up with the "
        "scales. Keep the first axis: `.flatten(1)`.",
    },
    errors={
        r"shape of the mask|too many indices for tensor of dimension 1[\s\S]*levels\[": "PyTorch "
        "reads a `uint8` index as a mask. Convert the codes with `.int()` before you index.",
        r"tensors used as indices must be": "Your codes are floats, which cannot be indices. "
        "Divide with `//`, and keep them in a tensor of integers.",
    },
    gradients=False,
)

# An adapter layer


class AdapterLayer(nn.Module):
    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.down = nn.Linear(dim, width, bias=False)
        self.up = nn.Linear(width, dim, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Float[Tensor, "B T D"]) -> Float[Tensor, "B T D"]:
        return x + self.up(F.gelu(self.down(x)))


def _adapter_cases() -> Iterator[Case]:
    for axes, width in ((Axes(B=2, T=5, D=12), 3), (Axes(B=3, T=6, D=7), 4)):
        args, init = {"x": axes.randn("B T D")}, (axes["D"], width)
        # The tolerance lets GELU's usual approximation pass.
        yield Case("random inputs", args, axes, init=init, tolerance=2e-3)


def _flawed_adapter(slips: Slips, module: AdapterLayer, x: Tensor) -> Tensor:
    bend: Callable[[Tensor], Tensor] = F.gelu
    bend = F.relu if "relu" in slips else F.silu if "silu" in slips else bend
    narrow = module.down(bend(x) if "first" in slips else x)
    change = module.up(narrow if slips & {"linear", "first", "last"} else bend(narrow))
    change = bend(change) if slips & {"last", "twice"} else change
    x = change if "overwritten" in slips else x
    if "round the sum" in slips:
        return bend(x + module.up(narrow))
    return change if "no residual" in slips else x + change


def _starts_unchanged(module: nn.Module) -> str | None:
    down, up = sorted(module.parameters(), key=len)  # the cases are narrow in the middle
    if not down.any() and not up.any():
        return "Both layers start at zero, so neither ever gets a gradient. Leave `down` random."
    if not down.any():
        return "You start `down` at zero. Leave it random, and start `up` at zero."
    if up.any():
        return (
            "`up` does not start at zero, so the layer changes the model before it has learned "
            "anything. Call `nn.init.zeros_(self.up.weight)`."
        )
    return None


adapter_layer = Exercise(
    title="an adapter layer",
    reference=AdapterLayer,
    cases=_adapter_cases,
    flawed=_flawed_adapter,
    mistakes={
        "no residual": "You leave out the residual connection, so a new layer would turn its "
        "input into zeros. Add `x`.",
        "linear": "You have nothing between `down` and `up`. Put `F.gelu` there.",
        "relu": "You use a ReLU. That would work too, but this layer has `F.gelu`.",
        "silu": "You use SiLU. That would work too, but this layer has `F.gelu`.",
        "last": "Your nonlinearity comes after `up`. It belongs between the two layers.",
        "twice": "You apply GELU after `up` too. It belongs only between the two layers.",
        "round the sum": "Your GELU takes in the residual too, so even a new layer changes its "
        "input. It belongs between the two layers.",
        "overwritten": "You add the adapter's output to itself, because `x` no longer holds the "
        "input. Give the output a name of its own.",
        "first": "Your nonlinearity comes before `down`. It belongs between the two layers.",
    },
    errors={
        r"'Linear' object has no attribute 'zero_'": "You try to zero the layer. Zero its "
        "matrix: `nn.init.zeros_(self.up.weight)`.",
        r"leaf Variable that requires grad[\s\S]*(zero_|fill_)": "Autograd refuses to let you "
        "change a parameter in place. `nn.init.zeros_(self.up.weight)` is allowed to.",
    },
    at_start=_starts_unchanged,
)
