"""The exercises of "Export, quantize, serve with llama.cpp"."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips


def _blocks() -> Iterator[Case]:
    axes = Axes(blocks=3, size=8)
    yield Case("4 bits", {"blocks": axes.randn("blocks size"), "bits": 4})
    yield Case("8 bits", {"blocks": axes.randn("blocks size"), "bits": 8})
    yield Case(
        "a block whose largest weight is negative",
        {"blocks": torch.tensor([[0.2, -3.0, 1.0], [0.4, 0.1, -0.3]]), "bits": 3},
    )
    yield Case(
        "a block of zeros",
        {"blocks": torch.tensor([[0.0, 0.0, 0.0], [0.4, 0.1, -0.3]]), "bits": 4},
        diagnosis="A block of zeros has a scale of 0, and 0 / 0 is NaN. Its codes should be 0.",
    )


def _flawed_quantize(slips: Slips, blocks: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    top = 2 ** (bits - ("no sign bit" not in slips)) - ("one too many" not in slips)
    top = 2**bits - 2 if "brackets" in slips else top
    top = 7 if "fixed top" in slips else top
    top = 2 ^ (bits - 2) if "xor" in slips else top
    sizes = blocks if "no abs" in slips else blocks.abs()
    largest = sizes.amax(dim=1, keepdim=True)
    if "one scale" in slips:
        largest = sizes.amax().expand_as(largest)
    scales = largest / 2 ** (bits - 1) - 1 if "divisor brackets" in slips else largest / top
    codes = blocks / torch.where(scales == 0, 1.0, scales)
    if "not rounded" not in slips:
        codes = codes.trunc() if "cut off" in slips else codes.round()
    if "floor" in slips:
        codes = (blocks / torch.where(scales == 0, 1.0, scales)).floor()
    if "multiplied back" in slips:
        codes = codes * scales
    return codes, largest if "largest as scale" in slips else scales


def _in_floats(answer: Any, blocks: Tensor, bits: int) -> Any:
    """Codes may come as integers of any width, or as whole floats. Zeros may have any scale."""
    result = answer(blocks, bits)
    if not isinstance(result, tuple | list):
        return result
    parts = [part.float() if isinstance(part, Tensor) else part for part in result]
    if len(parts) == 2 and getattr(parts[1], "shape", None) == (len(blocks), 1):
        parts[1] = parts[1] * blocks.any(dim=1, keepdim=True)
    return tuple(parts)


quantize = Exercise(
    title="block quantization",
    reference=lambda *args: _flawed_quantize(Slips(), *args),
    cases=_blocks,
    flawed=_flawed_quantize,
    mistakes={
        "no abs": "You take the largest weight, and the one furthest from zero may be negative. "
        "Its code would not fit. Take `abs` first.",
        "one too many": "Your top code is `2 ** (bits - 1)`, which is one more than fits: 4 bits "
        "reach 7, and not 8.",
        "no sign bit": "Your codes would need one bit more than you have, since the sign takes "
        "one. The top code is `2 ** (bits - 1) - 1`.",
        "brackets": "Your top code is `2 ** bits - 2`. The exponent needs brackets: `2 ** (bits - "
        "1) - 1`.",
        "divisor brackets": "You subtract 1 from the scale. Put the whole divisor in brackets: `(2 "
        "** (bits - 1) - 1)`.",
        "fixed top": "Your top code is always 7, which suits only 4 bits. Work it out from `bits`.",
        "xor": "In Python, `^` is not a power. Write `2 ** (bits - 1)`.",
        "one scale": "All your blocks share one scale, so a large weight anywhere makes every "
        "block coarse. Take the maximum along each row.",
        "cut off": "You cut the fraction off, as `.int()` does, so every weight shrinks towards "
        "zero. Use `round`.",
        "floor": "You round every code down, as `//` does. Use `round`, for the nearest.",
        "not rounded": "Your codes are not whole numbers, so they need as many bits as the "
        "weights did. Round them.",
        "multiplied back": "You return the rounded weights. Return the whole numbers themselves, "
        "before they are multiplied by the scale.",
        "largest as scale": "Your scale is the largest weight itself. It should be the size of "
        "one step, so that `codes * scales` gives the weights back.",
    },
    errors={
        r"must match the size of tensor": "Your scales do not line up with the blocks. Take the "
        "maximum over `dim=1`, with `keepdim=True`.",
    },
    observe=_in_floats,
    gradients=False,
)


def _models() -> Iterator[Case]:
    for about, bits, block in [
        ("two matrices and a vector, in blocks of 3", 3, 3),
        ("blocks that span two rows", 2, 12),
    ]:
        weights = {"up": torch.randn(4, 6), "gain": torch.randn(12), "down": torch.randn(2, 6)}
        args = {"weights": weights, "bits": bits, "block": block, "quantize": quantize.reference}
        yield Case(about, args, tolerance=2e-3)  # the scales may be rounded to 16 bits


def _flawed_rounding(
    slips: Slips,
    weights: dict[str, Tensor],
    bits: int,
    block: int,
    quantize: Callable[[Tensor, int], tuple[Tensor, Tensor]],
) -> dict[str, Tensor]:
    result = {}
    for name, weight in weights.items():
        if weight.ndim == 1 and "vectors too" not in slips:
            if "vectors dropped" not in slips:
                result[name] = weight
            continue
        blocks = weight.reshape((block, -1) if "count" in slips else (-1, block))
        codes, scales = quantize(torch.atleast_2d(weight) if "rows" in slips else blocks, bits)
        floats = codes if "codes" in slips else codes * scales
        floats = codes / scales if "divided" in slips else floats
        result[name] = floats if "in blocks" in slips else floats.reshape(weight.shape)
    return weights if "unchanged" in slips else result


round_weights = Exercise(
    title="quantizing a model",
    reference=lambda *args: _flawed_rounding(Slips(), *args),
    cases=_models,
    flawed=_flawed_rounding,
    mistakes={
        "vectors too": "You round the vectors too. Round only a tensor whose `ndim` is 2.",
        "vectors dropped": "You leave the vectors out. The model needs them: pass them on as "
        "they are.",
        "rows": "You take each row for a block. Cut the matrix with `reshape(-1, block)` first.",
        "count": "You make `block` blocks. It is the length of one: `reshape(-1, block)`.",
        "codes": "You return the codes. Multiply them by their scales, to get weights again.",
        "divided": "You divide the codes by the scales. A code counts steps, so multiply.",
        "in blocks": "You leave the weights in blocks. Reshape them to the matrix's own shape.",
        "unchanged": "You return the weights unrounded. Put each result in a new dict, and return "
        "that.",
    },
    gradients=False,
)


def _packed() -> Iterator[Case]:
    for about, scale in [("a block", 0.3), ("a block with a negative scale", -0.07)]:
        codes = bytes(torch.randint(256, (16,)).tolist())
        yield Case(about, {"scale": scale, "packed": codes})
    edges = bytes([0x00, 0xFF, 0x88, 0x0F, 0xF0, 0x80, 0x08, 0x00] * 2)
    yield Case("a block with bytes of 0 and of 255", {"scale": 0.5, "packed": edges})


def _flawed_unpack(slips: Slips, scale: float, packed: bytes) -> list[float]:
    low = [byte & (7 if "three bits" in slips else 15) for byte in packed]
    high = [byte & 240 if "not shifted" in slips else byte >> 4 for byte in packed]
    if "mask first" in slips:
        low = [(byte & 7) + 8 for byte in packed]
    if "both low" in slips:
        high = low
    if "high first" in slips:
        low, high = high, low
    codes = low + high
    if "neighbours" in slips:
        codes = [code for pair in zip(low, high, strict=True) for code in pair]
    if "twos complement" in slips:
        return [scale * (code - 16 * (code > 7)) for code in codes]
    if "brackets" in slips:
        return [scale * code - 8 for code in codes]
    zero = 0 if "no offset" in slips else 7 if "offset 7" in slips else 8
    zero = -zero if "added" in slips else zero
    return [(1.0 if "no scale" in slips else scale) * (code - zero) for code in codes]


unpack = Exercise(
    title="reading a 4-bit block",
    reference=lambda *args: _flawed_unpack(Slips(), *args),
    cases=_packed,
    flawed=_flawed_unpack,
    mistakes={
        "neighbours": "You read each byte as two neighbouring weights. They lie 16 apart: all the "
        "low halves come first, and then all the high halves.",
        "high first": "You start with the high halves. The first 16 weights are in the low ones.",
        "no offset": "Your codes run from 0 to 15, so all the weights have one sign. Subtract 8.",
        "brackets": "You subtract 8 after scaling. Subtract it from the code: `scale * (code - "
        "8)`.",
        "added": "You add 8. The stored codes have 8 added already, so subtract it.",
        "offset 7": "You subtract 7. The code that stands for zero is 8.",
        "twos complement": "You read the top bit as a sign. These codes are stored with 8 added, "
        "so subtract 8 from every one.",
        "not shifted": "You mask the high half but leave it in place, so it is 16 times too "
        "large. Use `byte >> 4`.",
        "mask first": "Python subtracts before it applies `&`, so `byte & 15 - 8` is `byte & 7`. "
        "Write `(byte & 15) - 8`.",
        "both low": "You read the low halves twice. The last 16 weights are in `byte >> 4`.",
        "three bits": "Your mask keeps three bits of the low half. Four bits are `byte & 15`.",
        "no scale": "You return the codes. Multiply them by the scale.",
    },
    errors={
        r"negative shift count": "Python subtracts before it shifts. Write `(byte >> 4) - 8`, and "
        "`(byte & 15) - 8`.",
    },
)
