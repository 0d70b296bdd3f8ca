import math

import torch
from torch.nn import functional as F

from tests.course.marks import right, wrong


def each_token(logits, targets):
    return F.cross_entropy(logits.permute(0, 2, 1), targets, reduction="none")


@right("by_position")
def by_gathering(logits, targets):
    return -logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0].mean(0)


@right("by_position")
def a_column_at_a_time(logits, targets):
    columns = range(targets.shape[1])
    return torch.stack([F.cross_entropy(logits[:, t], targets[:, t]) for t in columns])


@wrong("by_position", "average over everything")
def with_the_default_reduction(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@wrong("by_position", "a loss for each row")
def along_the_text(logits, targets):
    return each_token(logits, targets).mean(-1)


@wrong("by_position", "shifted already")
def shifted_again(logits, targets):
    return each_token(logits[:, :-1], targets[:, 1:]).mean(0)


@wrong("by_position", "vocabulary on axis 1")
def as_they_come(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none").mean(0)


@wrong("by_position", "mixes the positions")
def reshaped_the_other_way(logits, targets):
    B, T = targets.shape
    return each_token(logits, targets).reshape(T, B).mean(1)


@wrong("by_position", "takes one of its own", "Take their mean")
def from_probabilities_and_summed(logits, targets):
    return each_token(logits.softmax(-1), targets).sum(0)


@wrong("by_position", "rounds to 0", "`log_softmax`")
def by_the_log_of_a_softmax(logits, targets):
    return -logits.softmax(-1).log().gather(-1, targets[..., None])[..., 0].mean(0)


@wrong("by_position", "a token like any other")
def with_zero_for_padding(logits, targets):
    return F.cross_entropy(logits.mT, targets, reduction="none", ignore_index=0).mean(0)


@right("theta")
def from_the_last_speed(theta, head_dim, factor):
    exponent = -2 * (head_dim // 2 - 1) / head_dim
    return (theta**exponent / factor) ** (1 / exponent)


@right("theta")
def by_logarithms(theta, d, factor):
    return math.exp(math.log(theta) + math.log(factor) * d / (d - 2))


@wrong("theta", "a little too little")
def times_the_factor(theta, d, factor):
    return theta * factor


@wrong("theta", "its inverse")
def with_the_speeds_exponent(theta, d, factor):
    return theta * factor ** (1 - 2 / d)


@wrong("theta", "speeds the pairs up")
def divided(theta, d, factor):
    return theta / factor ** (d / (d - 2))


@wrong("theta", "binds tighter")
def without_brackets(theta, d, factor):
    return theta * factor**d / (d - 2)


@wrong("theta", "Only the factor is raised")
def all_of_it_raised(theta, d, factor):
    return pow(theta * factor, d / (d - 2))


def mix(speeds, factor, kept):
    return torch.lerp(speeds / factor, speeds, kept)


@right("blend")
def by_what_is_kept(speeds, context, factor, few, many):
    return mix(speeds, factor, ((context * speeds / math.tau - few) / (many - few)).clip(0, 1))


@right("blend")
def a_pair_at_a_time(speeds, context, factor, few, many):
    new = []
    for speed in speeds.tolist():
        turns = context / (2 * math.pi / speed)
        share = min(1, max(0, (many - turns) / (many - few)))
        new.append(speed - share * (speed - speed / factor))
    return torch.tensor(new)


@wrong("blend", "Divide by 2π")
def in_radians(speeds, context, factor, few, many):
    return mix(speeds, factor, ((context * speeds - few) / (many - few)).clip(0, 1))


@wrong("blend", "slow the fast pairs")
def the_wrong_way_round(speeds, context, factor, few, many):
    return mix(speeds, factor, ((many - context * speeds / math.tau) / (many - few)).clip(0, 1))


@wrong("blend", "Clamp it")
def without_a_clamp(speeds, context, factor, few, many):
    return mix(speeds, factor, (context * speeds / math.tau - few) / (many - few))


@wrong("blend", "Blend them")
def with_a_sharp_edge(speeds, context, factor, few, many):
    return torch.where(context * speeds / math.tau < few, speeds / factor, speeds)


@wrong("blend", "one for every pair")
def with_an_if(speeds, context, factor, few, many):
    return speeds if context * speeds / math.tau > many else speeds / factor


def ramp(speeds, context):
    turns = (context * speeds / math.tau).tolist()
    s = max([i for i, r in enumerate(turns) if r >= 32], default=0)
    e = min(i for i, r in enumerate(turns) if r <= 1)
    return torch.tensor([min(1, max(0, (i - s) / (e - s))) for i in range(len(turns))]).float()


def tables(speeds, length, size):
    angles = torch.outer(torch.arange(length).float(), speeds)
    return size * torch.cos(angles), size * torch.sin(angles)


@right("yarn")
def by_searching(speeds, context, factor, length):
    slowed = mix(speeds, factor, 1 - ramp(speeds, context))
    return tables(slowed, length, 1 + math.log(factor) / 10)


@right("yarn")
def by_complex_numbers(speeds, context, factor, length):
    slowed = speeds * (1 - ramp(speeds, context) * (1 - 1 / factor))
    turned = (1 + 0.1 * math.log(factor)) * (1j * torch.arange(length)[:, None] * slowed).exp()
    return [turned.real, turned.imag]


@wrong("yarn", "unscaled")
def speeds_alone(speeds, context, factor, length):
    return tables(mix(speeds, factor, 1 - ramp(speeds, context)), length, 1)


@wrong("yarn", "as Llama 3's does")
def by_the_last_exercise(speeds, context, factor, length):
    slowed = by_what_is_kept(speeds, context, factor, 1, 32)
    return tables(slowed, length, 1 + 0.1 * math.log(factor))


@wrong("yarn", "your `s` is −1")
def with_no_floor(speeds, context, factor, length):
    turns = context * speeds / math.tau
    s, e = (turns >= 32).sum() - 1, (turns > 1).sum()
    kept = ((e - torch.arange(len(speeds))) / (e - s)).clip(0, 1)
    return tables(mix(speeds, factor, kept), length, 1 + 0.1 * math.log(factor))


@wrong("yarn", "multiply the angles")
def scaled_too_early(speeds, context, factor, length):
    slowed = mix(speeds, factor, 1 - ramp(speeds, context))
    return tables(slowed * (1 + 0.1 * math.log(factor)), length, 1)


@wrong("blend", "with the brackets")
def without_lower_brackets(speeds, context, factor, few, many):
    g = (many - context * speeds / math.tau) / many - few
    return torch.lerp(speeds, speeds / factor, g.clamp(0, 1))


def between_the_bounds(speeds, factor, length, s, e):
    share = ((torch.arange(len(speeds)) - s) / (e - s)).clamp(0, 1)
    return tables(torch.lerp(speeds, speeds / factor, share), length, 1 + 0.1 * math.log(factor))


@wrong("yarn", "starts to rise at pair 0")
def from_the_first_fast_pair(speeds, context, factor, length):
    turns = context * speeds / math.tau
    s = next((i for i, r in enumerate(turns) if r >= 32), 0)
    return between_the_bounds(speeds, factor, length, s, (turns > 1).sum())


@wrong("yarn", "find none")
def with_no_default(speeds, context, factor, length):
    turns = context * speeds / math.tau
    s = max(i for i, r in enumerate(turns) if r >= 32)
    return between_the_bounds(speeds, factor, length, s, (turns > 1).sum())
