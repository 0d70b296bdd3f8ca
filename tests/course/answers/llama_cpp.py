import torch

from tests.course.marks import right, wrong


@right("quantize")
def as_small_integers(blocks, bits):
    scales = blocks.abs().max(dim=-1).values.unsqueeze(-1) / ((1 << bits - 1) - 1)
    return torch.round(blocks / scales).nan_to_num().to(torch.int8), scales


@right("quantize")
def row_by_row(blocks, bits):
    scales = [max(map(abs, row)) / (2**bits // 2 - 1) for row in blocks.tolist()]
    rows = zip(blocks.tolist(), scales, strict=True)
    codes = [[round(weight / scale) if scale else 0 for weight in row] for row, scale in rows]
    return torch.tensor(codes), torch.tensor(scales)[:, None]


@wrong("quantize", "Take `abs` first")
def signed_maximum(blocks, bits):
    scales = blocks.amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (blocks / scales).nan_to_num().round(), scales


@wrong("quantize", "cut the fraction off", "one more than fits")
def casts(blocks, bits):
    scales = blocks.abs().amax(1, keepdim=True) / 2 ** (bits - 1)
    return (blocks / scales).nan_to_num().int(), scales


@wrong("quantize", "0 / 0 is NaN")
def trusting(blocks, bits):
    scales = blocks.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (blocks / scales).round(), scales


@wrong("quantize", "keepdim=True")
def flat_scales(blocks, bits):
    scales = blocks.abs().amax(1) / (2 ** (bits - 1) - 1)
    return (blocks / scales).round(), scales


@right("unpack")
def by_division(scale, packed):
    weights = [0.0] * 32
    for i, byte in enumerate(packed):
        high, low = divmod(byte, 16)
        weights[i], weights[i + 16] = (low - 8) * scale, (high - 8) * scale
    return weights


@right("unpack")
def from_hexadecimal(scale, packed):
    digits = packed.hex()
    return [int(digit, 16) * scale - 8 * scale for digit in digits[1::2] + digits[::2]]


@wrong("unpack", "16 apart")
def in_pairs(scale, packed):
    return [scale * (code - 8) for byte in packed for code in (byte % 16, byte // 16)]


@wrong("unpack", "16 apart", "start with the high halves")
def as_written(scale, packed):
    return [scale * (int(digit, 16) - 8) for digit in packed.hex()]


@wrong("unpack", "Subtract 8")
def unsigned(scale, packed):
    return [scale * (byte >> shift & 15) for shift in (0, 4) for byte in packed]


@right("quantize")
def zeros_get_a_scale_of_one(blocks, bits):
    scales = blocks.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    scales[scales == 0] = 1
    return (blocks / scales).round(), scales


def there_and_back(weight, bits, block, quantize):
    codes, scales = quantize(weight.view(-1, block), bits)
    return (scales.half().float() * codes).view_as(weight)


@right("round_weights")
def with_16_bit_scales(weights, *how):
    return {name: there_and_back(w, *how) if w.dim() > 1 else w for name, w in weights.items()}


@right("round_weights")
def block_by_block(weights, bits, block, quantize):
    copies = {name: weight.clone() for name, weight in weights.items()}
    for matrix in (weight for weight in copies.values() if weight.ndim == 2):
        for piece in matrix.view(-1).split(block):
            codes, scale = quantize(piece[None], bits)
            piece.copy_(codes[0] * scale[0])
    return copies


@wrong("round_weights", "the vectors too")
def everything(weights, *how):
    return {name: there_and_back(w, *how) for name, w in weights.items()}


@wrong("round_weights", "leave the vectors out")
def matrices_only(weights, *how):
    return {name: there_and_back(w, *how) for name, w in weights.items() if w.ndim == 2}


@wrong("round_weights", "each row for a block")
def by_rows(weights, bits, block, quantize):
    return {n: torch.mul(*quantize(w, bits)) if w.ndim == 2 else w for n, w in weights.items()}


@wrong("unpack", "after scaling")
def subtracts_after_scaling(scale, packed):
    high, low = zip(*(divmod(b, 16) for b in packed), strict=True)
    return [scale * c - 8 for c in low + high]


@wrong("quantize", "exponent needs brackets")
def exponent_without_brackets(blocks, bits):
    scales = blocks.abs().amax(1, keepdim=True) / (2**bits - 1 - 1)
    return (blocks / scales.clamp(min=1e-12)).round(), scales


@wrong("unpack", "subtracts before it applies")
def mask_without_brackets(scale, packed):
    return [scale * (b & 15 - 8) for b in packed] + [scale * ((b >> 4) - 8) for b in packed]
