"""Longer context: the loss at each position, NTK's theta, Llama 3's speeds, and YaRN."""

import math
from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.model.rope_scaling import RopeScaling, scaled_speeds

# The loss at each position


def loss_by_position(
    logits: Float[Tensor, "B T V"], targets: Int[Tensor, "B T"]
) -> Float[Tensor, " T"]:
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view(targets.shape).mean(dim=0)


def _loss_cases() -> Iterator[Case]:
    for about, axes in [
        ("three rows", Axes(B=3, T=5, V=7)),
        ("four rows", Axes(B=4, T=3, V=5)),
        ("a single row", Axes(B=1, T=6, V=11)),
    ]:
        targets = torch.randint(axes["V"], (axes["B"], axes["T"]))
        targets[0, 1] = 0
        yield Case(about, {"logits": 2 * axes.randn("B T V"), "targets": targets}, axes)
    yield Case(
        "very large logits",
        {"logits": 200 * axes.randn("B T V"), "targets": targets},
        axes,
        diagnosis="You work out the probabilities, and then take their logarithm. With large "
        "logits a probability rounds to 0, or `exp` overflows. Use `log_softmax` or "
        "`F.cross_entropy`, which never form the probabilities.",
    )


LOSS_MISTAKES = {
    "one number": "You average over everything, as `cross_entropy` does unless you give it "
    '`reduction="none"`. Keep one loss for each position.',
    "by row": "You average over the positions, which leaves a loss for each row. Average over the "
    "rows, axis 0.",
    "every token": "You return a loss for every token of every row. Average over the rows.",
    "summed": "You add the rows up, so more rows would look like a worse model. Take their mean.",
    "shifted": "You shift the targets by one, but they are shifted already: `targets[b, t]` is "
    "what `logits[b, t]` should predict.",
    "softmax first": "You take a softmax before `cross_entropy`, which takes one of its own. Give "
    "it the logits.",
    "regrouped": "You reshape the flat losses to (T, B), but they lie one row after another, so "
    "that mixes the positions. Reshape to (B, T).",
    "no zero": "You leave out the targets that are 0. That is a token like any other.",
    "bits": "Your loss is in bits. Use the natural logarithm, as training does.",
}


def _flawed_loss(slips: Slips, logits: Tensor, targets: Tensor) -> Tensor:
    if "shifted" in slips:
        logits, targets = logits[:, :-1], targets[:, 1:]
    logits = logits.softmax(dim=-1) if "softmax first" in slips else logits
    losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    losses = losses * (targets != 0) if "no zero" in slips else losses
    losses = losses / math.log(2) if "bits" in slips else losses
    losses = losses.reshape(-1, len(losses)).T if "regrouped" in slips else losses
    if "every token" in slips:
        return losses
    axes = (0, 1) if "one number" in slips else (1,) if "by row" in slips else (0,)
    return losses.sum(axes) if "summed" in slips else losses.mean(axes)


by_position = Exercise(
    title="the loss at each position",
    reference=loss_by_position,
    cases=_loss_cases,
    flawed=_flawed_loss,
    mistakes=LOSS_MISTAKES,
    errors={
        r"Expected target size": "`cross_entropy` looks for the vocabulary on axis 1. Flatten the "
        "logits to (B·T, V) and the targets to (B·T,), or transpose the logits to (B, V, T).",
    },
    gradients=False,
)

# NTK's theta


def ntk_theta(theta: float, head_dim: int, factor: float) -> float:
    return float(theta * factor ** (head_dim / (head_dim - 2)))


def _theta_cases() -> Iterator[Case]:
    for theta, d, factor in [(10_000.0, 16, 4.0), (500.0, 6, 3.0), (100_000.0, 64, 2.5)]:
        args = {"theta": theta, "head_dim": d, "factor": factor}
        yield Case(f"a head of {d} numbers, slowed by {factor:g}", args)


THETA_MISTAKES = {
    "no power": "You multiply theta by the factor. That would be right if the last pair's speed "
    "were 1 / theta, but the last pair is i = d/2 − 1, so it is slowed by a little too little.",
    "upside down": "Your exponent is (d − 2) / d, which is how the last speed depends on theta. To "
    "undo that power, raise the factor to its inverse.",
    "smaller": "You make theta smaller, which speeds the pairs up. A larger theta slows them.",
    "one less": "You use d − 1. The last pair is i = d/2 − 1, so its 2i is d − 2.",
    "no two": "You divide d by d/2 − 1, which is i. The speed's exponent has 2i, which is d − 2.",
    "whole product": "You raise theta to the power too. Only the factor is raised.",
    "no brackets": "You raise the factor to the power d, and divide afterwards. `**` binds tighter "
    "than `/`, so put the whole exponent in brackets.",
    "multiplier": "You return what theta is multiplied by. Return the new theta.",
    "fixed theta": "You start from 10,000 whatever `theta` is. Use the argument.",
}


def _flawed_theta(slips: Slips, theta: float, d: int, factor: float) -> float:
    theta = 1.0 if "multiplier" in slips else 10_000.0 if "fixed theta" in slips else theta
    last = d - 1 if "one less" in slips else d - 2
    last = last // 2 if "no two" in slips else last
    if "no brackets" in slips:
        return theta * factor**d / last
    power = 1.0 if "no power" in slips else last / d if "upside down" in slips else d / last
    factor = 1 / factor if "smaller" in slips else factor
    return float((theta * factor) ** power if "whole product" in slips else theta * factor**power)


theta = Exercise(
    title="NTK's theta",
    reference=ntk_theta,
    cases=_theta_cases,
    flawed=_flawed_theta,
    mistakes=THETA_MISTAKES,
    errors={r"TypeError.*\n.*\^": "In Python `^` is not a power. Write `**`."},
)

# Llama 3's blend


def llama3_speeds(
    speeds: Float[Tensor, " d/2"], context: int, factor: float, few: float, many: float
) -> Float[Tensor, " d/2"]:
    scaling = RopeScaling("llama3", factor, context, low_freq_factor=few, high_freq_factor=many)
    return scaled_speeds(speeds, 0.0, scaling)  # only YaRN reads theta


def _blend_cases() -> Iterator[Case]:
    for about, pairs, theta, context, factor, few, many in [
        ("fast, middling and slow pairs", 8, 100.0, 64, 4.0, 1.0, 4.0),
        ("other bounds and another factor", 11, 50.0, 100, 2.5, 2.0, 7.0),
    ]:
        speeds = theta ** (-torch.arange(pairs) / pairs)
        args = {"speeds": speeds, "context": context, "factor": factor, "few": few, "many": many}
        yield Case(about, args)


BLEND_MISTAKES = {
    "radians": "You count radians, and the bounds are in whole turns. Divide by 2π.",
    "half turns": "You divide by π, which counts half turns. A whole turn is 2π.",
    "backwards": "You slow the fast pairs and keep the slow ones. It is the pairs with few turns "
    "that meet new angles.",
    "unclamped": "Your share runs below 0 and above 1. Clamp it, so that a fast pair keeps exactly "
    "its speed and a slow one is slowed by exactly the factor.",
    "faster": "You multiply the speeds by the factor. To fit a longer text, divide.",
    "long context": "You count the turns in the longer context. What matters is how many the pair "
    "made in training: use `context` as it is.",
    "no blend": "Your pairs between `few` and `many` keep their speed. Blend them.",
    "blended divisor": "You blend the divisor, from 1 to the factor. Blend the two "
    "speeds, which gives other values between the bounds.",
    "width": "You divide the share by `many`. It has to reach 1 at `few`: divide by `many - few`.",
    "no lower brackets": "Your shares are all 0, so no pair is slowed. Check that you divide by "
    "`(many - few)`, with the brackets, and that you return the mixed speeds.",
    "no upper brackets": "You divide only the turns by `many - few`. Put brackets round `many - "
    "turns`.",
    "times pi": "`/ 2 * math.pi` divides by 2 and then multiplies by π. Divide by `math.tau`.",
    "fixed bounds": "You use 1 and 4 whatever `few` and `many` are. Use the arguments.",
    "all slowed": "You divide every speed by the factor. Divide only the slow term of the mix.",
    "share": "You return each pair's share. Use it to mix the old speed with the slowed one.",
}


def _flawed_blend(
    slips: Slips, speeds: Tensor, context: int, factor: float, few: float, many: float
) -> Tensor:
    few, many = (1.0, 4.0) if "fixed bounds" in slips else (few, many)
    turn = 1.0 if "radians" in slips else math.pi if "half turns" in slips else math.tau
    turn = 2 / math.pi if "times pi" in slips else turn
    turns = speeds * context * (factor if "long context" in slips else 1) / turn
    share = (many - turns) / (many if "width" in slips else many - few)
    share = (many - turns) / many - few if "no lower brackets" in slips else share
    share = many - turns / (many - few) if "no upper brackets" in slips else share
    share = share if "unclamped" in slips else share.clamp(0, 1)
    share = (turns < few).float() if "no blend" in slips else share
    share = 1 - share if "backwards" in slips else share
    share = torch.ones_like(share) if "all slowed" in slips else share
    if "share" in slips:
        return share
    factor = 1 / factor if "faster" in slips else factor
    if "blended divisor" in slips:
        return speeds / (1 - share + share * factor)
    return (1 - share) * speeds + share * speeds / factor


blend = Exercise(
    title="Llama 3's speeds",
    reference=llama3_speeds,
    cases=_blend_cases,
    flawed=_flawed_blend,
    mistakes=BLEND_MISTAKES,
    errors={
        r"Boolean value of Tensor with more than one": "`if`, `min` and `max` take one number, and "
        "you have one for every pair. Use `.clamp(0, 1)` or `torch.where`.",
    },
    gradients=False,
)

# YaRN


def yarn_tables(
    speeds: Float[Tensor, " d/2"], context: int, factor: float, length: int
) -> tuple[Float[Tensor, "T d/2"], Float[Tensor, "T d/2"]]:
    theta = float(speeds[1] / speeds[0]) ** -len(speeds)
    slowed = scaled_speeds(speeds, theta, RopeScaling("yarn", factor, context))
    angles, magnitude = torch.arange(length)[:, None] * slowed, 1 + 0.1 * math.log(factor)
    return magnitude * angles.cos(), magnitude * angles.sin()


def _yarn_cases() -> Iterator[Case]:
    for about, pairs, theta, context, factor, length in [
        ("a context in which two pairs make 32 turns", 9, 1000.0, 512, 4.0, 12),
        ("a context in which no pair makes 32 turns", 8, 200.0, 100, 2.5, 13),
    ]:
        speeds = theta ** (-torch.arange(pairs) / pairs)
        args = {"speeds": speeds, "context": context, "factor": factor, "length": length}
        yield Case(about, args, {"T": length, "d/2": pairs})


YARN_MISTAKES = {
    "no magnitude": "You leave the tables unscaled. Multiply both by `1 + 0.1 * math.log(factor)`.",
    "late start": "Your `s` is the number of pairs with at least 32 turns. The last of those pairs "
    "has a number that is one less.",
    "negative start": "Where no pair makes 32 turns, your `s` is −1. It should be 0.",
    "first start": "Your share starts to rise at pair 0. `s` is the *last* pair with at least 32 "
    "turns, and the share rises with `i - s`.",
    "last end": "Your `e` is the last pair of all. It is the *first* with at most one turn.",
    "over e": "You divide the share by `e`. It has to reach 1 at `e`: divide by `(e - s)`.",
    "no one": "You scale the tables by 0.1 ln f, which shrinks them. Scale them by "
    "`1 + 0.1 * math.log(factor)`.",
    "early end": "Your `e` is the last pair with more than one turn. It is the pair after that.",
    "by turns": "Your share follows the number of turns, as Llama 3's does. YaRN's rises in equal "
    "steps with the pair's number, from `s` to `e`.",
    "scaled angles": "You multiply the angles by 1 + 0.1 ln f, which changes the speeds. Multiply "
    "their cosines and sines.",
    "base 10": "You take the logarithm to base 10. ln is `math.log`.",
    "cosines alone": "You scale only the cosines. Scale the sines too, by the same amount.",
    "swapped": "You return `(sin, cos)`. The cosines come first.",
    "from 1": "Your positions start at 1. They run from 0 to `length - 1`.",
    "old length": "Your tables have `context` rows. They need `length` rows.",
    "old speeds": "Your angles come from the old speeds. Use the mixed ones.",
} | {
    slip: BLEND_MISTAKES[slip]
    for slip in ("radians", "backwards", "unclamped", "faster", "long context", "blended divisor")
}


def _flawed_yarn_speeds(slips: Slips, speeds: Tensor, context: int, factor: float) -> Tensor:
    turns = speeds * context * (factor if "long context" in slips else 1)
    turns = turns if "radians" in slips else turns / math.tau
    start = int((turns >= 32).sum()) - ("late start" not in slips)
    start = start if "negative start" in slips else max(start, 0)
    end = int((turns > 1).sum()) - ("early end" in slips)
    start = 0 if "first start" in slips else start
    end = len(speeds) - 1 if "last end" in slips else end
    share = (torch.arange(len(speeds)) - start) / (end if "over e" in slips else end - start)
    share = (32 - turns) / 31 if "by turns" in slips else share
    share = share if "unclamped" in slips else share.clamp(0, 1)
    share = 1 - share if "backwards" in slips else share
    factor = 1 / factor if "faster" in slips else factor
    if "blended divisor" in slips:
        return speeds / (1 - share + share * factor)
    return (1 - share) * speeds + share * speeds / factor


def _flawed_yarn(
    slips: Slips, speeds: Tensor, context: int, factor: float, length: int
) -> tuple[Tensor, Tensor]:
    if "old speeds" not in slips:
        speeds = _flawed_yarn_speeds(slips, speeds, context, factor)
    positions = torch.arange(context if "old length" in slips else length) + ("from 1" in slips)
    angles = positions[:, None] * speeds
    magnitude = 1 if "no magnitude" in slips else 1 + 0.1 * math.log(factor)
    magnitude = 1 + 0.1 * math.log10(factor) if "base 10" in slips else magnitude
    magnitude = magnitude - 1 if "no one" in slips else magnitude
    if "scaled angles" in slips:
        angles, magnitude = magnitude * angles, 1
    cos = magnitude * angles.cos()
    sin = angles.sin() if "cosines alone" in slips else magnitude * angles.sin()
    return (sin, cos) if "swapped" in slips else (cos, sin)


yarn = Exercise(
    title="YaRN's tables",
    reference=yarn_tables,
    cases=_yarn_cases,
    flawed=_flawed_yarn,
    mistakes=YARN_MISTAKES,
    errors={
        r"empty sequence|iterable argument is empty|with size 0|numel\(\) == 0": "You search the "
        "pairs, and find none. Where no pair makes 32 turns, `s` is 0. If it is `e` that is "
        "missing, check that you divide by `math.tau` to count the turns.",
    },
    gradients=False,
)
