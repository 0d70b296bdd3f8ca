"""Checks for the lesson "Where the memory goes"."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from companion.course.exercise import Case, Exercise, Slips

NO_SLIPS: Slips = frozenset()


def _bytes_cases() -> Iterator[Case]:
    for stage in range(4):
        sizes = {"parameters": 7_000, "ranks": 5, "stage": stage}
        yield Case(f"stage {stage} on five ranks", sizes)
    yield Case("one rank", {"parameters": 1_100, "ranks": 1, "stage": 3})


def _bytes(slips: Slips, parameters: int, ranks: int, stage: int) -> list[float]:
    sizes = [4, 4, 12] if "float32" in slips else [2, 2, 12]
    if "no copy" in slips:
        sizes[2] -= 4
    if "16-bit moments" in slips:
        sizes[2] -= 6
    if "copy with the weights" in slips:
        sizes[0], sizes[2] = sizes[0] + 4, sizes[2] - 4
    first_stage = [1, 2, 3] if "wrong order" in slips else [3, 2, 1]
    held = []
    for size, first in zip(sizes, first_stage, strict=True):
        sharded = stage > first if "a stage late" in slips else stage >= first
        if "one at a time" in slips:
            sharded = sharded and stage <= first
        whole = size if "per parameter" in slips else size * parameters
        held.append(whole / ranks if sharded else float(whole))
    return held


def _as_floats(answer: Callable[..., Any], *sizes: int) -> Any:
    """A count of bytes is as right as an int as it is as a float."""
    held = answer(*sizes)
    if isinstance(held, list | tuple) and all(isinstance(each, int | float) for each in held):
        return [float(each) for each in held]
    return held


bytes_per_rank = Exercise(
    title="the bytes on each rank",
    reference=partial(_bytes, NO_SLIPS),
    cases=_bytes_cases,
    observe=_as_floats,
    flawed=_bytes,
    mistakes={
        "no copy": "Your optimizer has 8 bytes for each parameter, which covers the two moments. "
        "It also keeps a float32 copy of the weights, so it has 12.",
        "copy with the weights": "You count the float32 copy among the weights. Only the update "
        "needs it, so it belongs to the optimizer's 12 bytes, and is sharded with them.",
        "16-bit moments": "Your optimizer's three tensors have 2 bytes a number. They add up "
        "small changes, so all three are float32, with 4.",
        "float32": "Your weights and gradients have 4 bytes each. In 16 bits they have 2.",
        "one at a time": "Each of your stages shards only one thing. The stages add up: stage 3 "
        "still shards the optimizer and the gradients.",
        "wrong order": "Your stage 1 shards the weights. It starts with the optimizer, which is "
        "the largest, and which no other rank ever needs.",
        "a stage late": "Everything is sharded one stage too late. Compare with `>=`: stage 1 "
        "already shards the optimizer.",
        "per parameter": "These are the bytes for one parameter. Multiply by `parameters`.",
    },
    gradients=False,
)


def _step_cases() -> Iterator[Case]:
    for about, ranks, size in (("three ranks", 3, 15), ("two ranks", 2, 14), ("one rank", 1, 4)):
        gradients = [torch.randn(size) for _ in range(ranks)]
        yield Case(about, {"weights": torch.randn(size), "gradients": gradients})


def _optimizer(rank: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Unlike AdamW it shows the gradient's size, and each rank's has a state of its own."""
    return lambda weights, gradient: 0.9 * weights - (0.3 + 0.2 * rank) * gradient


def _with_optimizers(answer: Callable[..., Any], weights: Tensor, gradients: list[Tensor]) -> Any:
    return answer(weights, gradients, [_optimizer(rank) for rank in range(len(gradients))])


def _step(slips: Slips, weights: Tensor, gradients: list[Tensor], optimizers: list[Any]) -> Tensor:
    ranks = len(gradients)
    total = torch.stack(gradients).sum(dim=0)
    mean = total if "sum" in slips else total / ranks
    if "other axis" in slips:
        mean = torch.stack(gradients).mean(dim=1)
    pieces = len(weights) // ranks if "size for count" in slips else ranks
    shards = []
    for rank in range(ranks):
        gradient = gradients[rank] if "own gradient" in slips else mean
        if "strided" in slips:
            shards.append(optimizers[rank](weights[rank::ranks], gradient[rank::ranks]))
            continue
        if "first gradient" in slips:
            gradient = gradients[0]
        optimizer = optimizers[0 if "one optimizer" in slips else rank]
        if "whole" in slips:
            shards.append(optimizer(weights, gradient))
            continue
        old, share = weights.chunk(pieces)[rank], gradient.chunk(pieces)[rank]
        pair = (old, share.mean() if "no axis" in slips else share)
        new = optimizer(*pair[::-1]) if "swapped" in slips else optimizer(*pair)
        shards.append(old if "dropped" in slips else new)
    return torch.stack(shards) if "stacked" in slips else torch.cat(shards)


zero1_step = Exercise(
    title="a ZeRO-1 step",
    reference=partial(_step, NO_SLIPS),
    cases=_step_cases,
    observe=_with_optimizers,
    flawed=_step,
    mistakes={
        "own gradient": "Each rank updates its shard with its own gradient, which comes from its "
        "own rows alone. Average over the ranks first, and then take the shard.",
        "sum": "You add the ranks' gradients up. Take their mean. AdamW would hide this, since it "
        "divides by the gradient's size, but clipping would not.",
        "first gradient": "Only rank 0's gradient is used, so the other ranks' rows teach nothing.",
        "one optimizer": "Every shard goes to rank 0's optimizer, whose moments belong to the "
        "first shard. Give shard `r` to `optimizers[r]`.",
        "whole": "Each optimizer gets the whole vector, so it would need moments for all of it. "
        "Cut the weights and the gradient with `chunk`, and give each rank one piece.",
        "strided": "Each of your shards takes every N-th number, so joining them puts the weights "
        "out of order. A shard is one unbroken run: use `chunk`.",
        "dropped": "The weights come back unchanged. An optimizer returns the new shard: keep it.",
        "swapped": "You pass the gradient first. An optimizer takes the weights, then that.",
        "stacked": "The shards are rows of a matrix. Join them end to end, with `torch.cat`.",
        "size for count": "Your shards have N numbers each, and should have P / N. `chunk` takes "
        "the number of pieces, and `split` takes the size of one.",
        "no axis": "A whole shard gets one number as its gradient, since `mean()` with no `dim` "
        "averages everything. Average over the ranks alone, with `dim=0`.",
        "other axis": "You average each rank's gradient over the parameters. In the stack, the "
        "ranks are axis 0: use `dim=0`.",
    },
    errors={
        r"chunk expects at least a 1-dimensional": "You cut a single number. `mean()` and `sum()` "
        "with no `dim` reduce everything: use `dim=0`, which is the ranks.",
    },
    gradients=False,
)
