"""Matrices in 8 bits, for decoding. Each new token reads every weight, so fewer bytes is faster.

A matrix is cut into tiles of `TILE` outputs. In a tile, each input has one row of bytes: a code for
each of its weights, then a scale and an offset in float32. The weight is code × scale + offset.

A tile's outputs are then the sum of its rows, each times its input. That is what an "embedding
bag" computes, and PyTorch has a fast CPU kernel for bags of just such rows. The inputs stay in
float32, which matters: a few of them are thousands of times larger than the rest.

Those inputs meet a few outsize weights, which would coarsen the codes of their whole tile. So each
output's weights are first divided by the largest of them, its *size*, and its sum multiplied back.
"""

from functools import cache, lru_cache

import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn

from companion.errors import CompanionError

TILE = 96  # as many sums as the kernel can keep in an AVX2 processor's registers
FEW_ROWS = 16  # with more, it is quicker to unpack the matrix once for all of them

Table = UInt8[Tensor, "tiles inputs TILE+8"]


class Int8Linear(nn.Module):
    weight: Table
    sizes: Float[Tensor, " outputs"]

    def __init__(self, weight: Float[Tensor, "outputs inputs"]) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        sizes = torch.linalg.vector_norm(weight, torch.inf, dim=1).float().clamp(min=1e-30)
        self.register_buffer("weight", quantize(weight, sizes))
        self.register_buffer("sizes", sizes)

    def forward(self, x: Float[Tensor, "... inputs"]) -> Float[Tensor, "... outputs"]:
        if self.training or (x.requires_grad and torch.is_grad_enabled()):
            raise CompanionError(
                "A model in int8 cannot be trained. Load it with another dtype or, to train on "
                "small weights, set lora.quantize=nf4."
            )
        y = multiply(self.weight, x.reshape(-1, self.in_features))[:, : self.out_features]
        return y.mul_(self.sizes).reshape(*x.shape[:-1], self.out_features)


def quantize(
    weight: Float[Tensor, "outputs inputs"], sizes: Float[Tensor, " outputs"] | None = None
) -> Table:
    """Each row of the table spreads its 256 codes from its least weight to its greatest."""
    outputs, inputs = weight.shape
    table = weight.new_empty(-(-outputs // TILE), inputs, TILE + 8, dtype=torch.uint8)
    step = _tiles_at_once(table)
    for start, tiles in zip(range(0, outputs, step * TILE), table.split(step), strict=True):
        rows = slice(start, start + step * TILE)
        part = weight[rows].float() if sizes is None else weight[rows] / sizes[rows, None]
        spare = -len(part) % TILE
        if spare:  # fill the last tile with copies of a row, which leave its range as it is
            part = torch.cat([part, part[-1:].expand(spare, -1)])
        part = part.reshape(-1, TILE, inputs)
        least = part.amin(dim=1, keepdim=True)
        scale = (part.amax(dim=1, keepdim=True) - least) / 255
        codes = (part - least).div_(scale.clamp(min=1e-30)).round_()
        tiles[..., :TILE] = codes.mT
        tiles.view(torch.float32)[..., -2:] = torch.cat([scale, least], dim=1).mT
    return table


def unpack(table: Table) -> Float[Tensor, "inputs outputs"]:
    """The matrix, transposed, with the spare outputs of its last tile."""
    numbers = table.view(torch.float32).transpose(0, 1)
    codes = table[..., :TILE].transpose(0, 1)
    weights = codes.to(torch.float32, memory_format=torch.contiguous_format)
    return weights.mul_(numbers[..., -2:-1]).add_(numbers[..., -1:]).flatten(1)


def multiply(table: Table, x: Float[Tensor, "B inputs"]) -> Float[Tensor, "B tiles*TILE"]:
    """`x` times the matrix, with the spare outputs of its last tile."""
    few = 0 < len(x) <= FEW_ROWS and x.is_cpu and x.dtype == torch.float32
    return by_bags(table, x) if few and has_kernel() else by_unpacking(table, x)


def by_bags(table: Table, x: Float[Tensor, "B inputs"]) -> Float[Tensor, "B tiles*TILE"]:
    tiles, (B, inputs) = len(table), x.shape
    sums = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default(
        table.flatten(0, 1),
        *_bags(tiles, inputs, B),
        per_sample_weights=x.expand(tiles, B, inputs).contiguous().view(-1),
        include_last_offset=True,
    )
    return sums.view(tiles, B, TILE).transpose(0, 1).flatten(1)


def by_unpacking(table: Table, x: Float[Tensor, "B inputs"]) -> Float[Tensor, "B tiles*TILE"]:
    y = x.new_empty(len(x), len(table) * TILE)
    step = _tiles_at_once(table)
    for tiles, part in zip(table.split(step), y.split(step * TILE, dim=1), strict=True):
        part.copy_(x @ unpack(tiles).to(x.dtype))
    return y


@cache
def has_kernel() -> bool:
    """PyTorch makes no promise about this kernel, so try it before trusting it."""
    numbers = torch.arange(6 * TILE, dtype=torch.float32, device="cpu").sin().view(-1, 3)
    table, x = quantize(numbers), numbers[:2]
    expected = (x[:, :, None] * unpack(table)).sum(dim=1)
    try:
        return torch.allclose(by_bags(table, x), expected, atol=1e-5)
    except (AttributeError, RuntimeError, TypeError):
        return False


@lru_cache(maxsize=16)
def _bags(tiles: int, inputs: int, B: int) -> tuple[Tensor, Tensor]:
    """Which rows of the table are in each bag, and where each bag starts.

    A tile's B bags are neighbours, so that the tile comes from memory once.
    """
    rows = torch.arange(tiles * inputs, dtype=torch.int32, device="cpu").view(tiles, 1, inputs)
    starts = torch.arange(tiles * B + 1, dtype=torch.int32, device="cpu") * inputs
    return rows.expand(tiles, B, inputs).flatten(), starts


def _tiles_at_once(table: Table) -> int:
    """On a CPU, as many as stay in its cache in float32. A GPU prefers fewer, larger calls."""
    return max(1, (2**20 if table.is_cpu else 2**25) // (table.shape[1] * TILE))
