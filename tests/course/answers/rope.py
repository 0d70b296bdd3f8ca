import math

import torch

from tests.course.marks import right, wrong


def table(positions, speeds):
    return torch.outer(positions.float(), speeds)


@right("angles")
def angles_by_logarithm(positions, head_dim, theta):
    return table(positions, torch.exp(-math.log(theta) * torch.arange(0, head_dim, 2) / head_dim))


@right("angles")
def angles_in_plain_python(positions, d, theta):
    rows = [[t / theta ** (2 * i / d) for i in range(d // 2)] for t in positions.tolist()]
    return torch.tensor(rows)


@wrong("angles", "should be 2i / d")
def angles_without_the_two(positions, d, theta):
    return table(positions, theta ** (-torch.arange(d // 2) / d))


@wrong("angles", "twice too large")
def angles_doubled_twice(positions, d, theta):
    return table(positions, theta ** (-2 * torch.arange(0, d, 2) / d))


@wrong("angles", "should shrink")
def angles_without_the_minus(positions, d, theta):
    return table(positions, theta ** (torch.arange(0, d, 2) / d))


@wrong("angles", "only d / 2 pairs")
def angles_for_every_number(positions, d, theta):
    return table(positions, theta ** (-2 * torch.arange(d) / d))


@wrong("angles", "need not start at 0")
def angles_from_zero(positions, d, theta):
    return angles_by_logarithm(torch.arange(len(positions)), d, theta)


@wrong("angles", "use the argument")
def angles_with_a_fixed_base(positions, d, theta):
    return angles_by_logarithm(positions, d, 10000)


@wrong("angles", "binds tighter")
def angles_without_brackets(positions, d, theta):
    return table(positions, theta ** -torch.arange(0.0, d, 2) / d)


@wrong("angles", "every position needs every speed")
def angles_one_by_one(positions, d, theta):
    return positions * theta ** (-torch.arange(0, d, 2) / d)


@wrong("angles", "a row for each pair", "pairs from 1")
def angles_with_two_mistakes(positions, d, theta):
    return table(positions, theta ** (-2 * torch.arange(1, d // 2 + 1) / d)).T


def halves(x):
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


@right("rotate")
def rotate_as_complex_numbers(x, cos, sin):
    z = torch.complex(*halves(x)) * torch.complex(cos, sin)
    return torch.cat([z.real, z.imag], -1)


@right("rotate")
def rotate_at_full_width(x, cos, sin):
    a, b = halves(x)
    return x * torch.cat([cos, cos], -1) + torch.cat([-b, a], -1) * torch.cat([sin, sin], -1)


@right("rotate")
def rotate_pair_by_pair(x, cos, sin):
    out, n = torch.empty_like(x), x.shape[-1] // 2
    for i in range(n):
        out[..., i] = x[..., i] * cos[..., i] - x[..., i + n] * sin[..., i]
        out[..., i + n] = x[..., i] * sin[..., i] + x[..., i + n] * cos[..., i]
    return out


@wrong("rotate", "pair neighbours")
def rotate_neighbours(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


@wrong("rotate", "clockwise")
def rotate_backwards(x, cos, sin):
    a, b = halves(x)
    return torch.cat([a * cos + b * sin, b * cos - a * sin], -1)


@wrong("rotate", "new value")
def rotate_with_a_reused_name(x, cos, sin):
    a, b = halves(x)
    a = a * cos - b * sin
    b = a * sin + b * cos
    return torch.cat([a, b], -1)


@wrong("rotate", "join the results alternately")
def rotate_and_stack(x, cos, sin):
    a, b = halves(x)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


@wrong("rotate", "along the batch")
def rotate_without_a_dim(x, cos, sin):
    a, b = halves(x)
    return torch.cat([a * cos - b * sin, a * sin + b * cos])


@wrong("rotate", "repeat_interleave")
def rotate_with_interleaved_angles(x, cos, sin):
    a, b = halves(x)
    return x * cos.repeat_interleave(2, -1) + torch.cat([-b, a], -1) * sin.repeat_interleave(2, -1)


@wrong("rotate", "d/2 wide")
def rotate_without_widening(x, cos, sin):
    a, b = halves(x)
    return x * cos + torch.cat([-b, a], -1) * sin


@wrong("rotate", "add no axes")
def rotate_with_extra_axes(x, cos, sin):
    return rotate_at_full_width(x, cos[None, None], sin[None, None])


@right("reorder")
def reorder_by_index(weight, d):
    starts = range(0, len(weight), d)
    return weight[[h + i + half for h in starts for i in range(d // 2) for half in (0, d // 2)]]


@right("reorder")
def reorder_by_assignment(weight, d):
    heads = weight.view(-1, d, weight.shape[1])
    out = torch.empty_like(heads)
    out[:, 0::2], out[:, 1::2] = heads.chunk(2, dim=1)
    return out.flatten(0, 1)


@wrong("reorder", "the other way")
def reorder_backwards(weight, d):
    return weight.view(-1, d // 2, 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


@wrong("reorder", "as one head")
def reorder_across_heads(weight, d):
    return torch.stack(weight.chunk(2), dim=1).flatten(0, 1)


@wrong("reorder", "reorder the columns")
def reorder_columns(weight, d):
    return reorder_by_index(weight.T, d).T


@wrong("reorder", "old order")
def reorder_by_reshaping(weight, d):
    return weight.view(-1, 2, d // 2, weight.shape[1]).reshape(weight.shape)


@wrong("reorder", "first head's rows")
def reorder_without_an_offset(weight, d):
    return weight[[i + half for i in range(d // 2) for half in (0, d // 2)] * (len(weight) // d)]


@wrong("reorder", "only for a square")
def reorder_counting_columns(weight, d):
    D = weight.shape[1]
    return weight.view(D // d, 2, d // 2, D).transpose(1, 2).reshape(D, D)


@wrong("angles", "A power is `**`")
def angles_with_one_star(positions, head_dim, theta):
    return positions[:, None] * theta * (-torch.arange(0, head_dim, 2) / head_dim)


@wrong("angles", "Only `theta` is raised")
def angles_with_the_position_in_the_power(positions, head_dim, theta):
    return (positions[:, None] * theta) ** (-torch.arange(0, head_dim, 2) / head_dim)


@wrong("angles", "leave out the last pair")
def angles_one_pair_short(positions, head_dim, theta):
    return positions[:, None] * theta ** (-2 * torch.arange(head_dim // 2 - 1) / head_dim)


@wrong("rotate", "cuts the batch")
def rotate_cut_without_an_axis(x, cos, sin):
    a, b = x.chunk(2)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


@wrong("reorder", "the head's number")
def reorder_offset_by_the_head(weight, head_dim):
    half, heads = head_dim // 2, len(weight) // head_dim
    return weight[[h + i + j for h in range(heads) for i in range(half) for j in (0, half)]]


@wrong("angles", "to −2 alone")
def angles_with_a_bare_exponent(positions, d, theta):
    return table(positions, theta**-2 * torch.arange(d // 2) / d)
