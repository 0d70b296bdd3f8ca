"""The stages of "Project: data parallelism". Every rank is played in this one thread."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises import _project_parallel_training as training
from companion.course.exercises._project_parallel_training import ERRORS, Toy, flat, on_ranks
from companion.course.exercises._ranks import Collective


def _batches() -> Iterator[Case]:
    for rows, ranks in [(7, 3), (8, 2), (9, 4), (2, 3), (3, 1), (0, 2)]:
        args = {"rows": list(range(rows)), "world_size": ranks}
        yield Case(f"{rows} rows and a world size of {ranks}", args)


def _observe_shard(answer: Any, rows: list[int], world_size: int) -> Any:
    """Any even split will do, so look only at which rows are used and at the shares' sizes."""
    shares = [answer(rows, rank, world_size) for rank in range(world_size)]
    if not all(isinstance(share, list | tuple) for share in shares):
        raise TypeError("A share is not a list.")
    used = sorted(row for share in shares for row in share)
    return {"rows used": used, "sizes": sorted(map(len, shares))}


def _flawed_shard(slips: Slips, rows: list[Any], rank: int, world_size: int) -> list[Any]:
    each, most = len(rows) // world_size, math.ceil(len(rows) / world_size)
    if "all rows" in slips:
        return rows
    if "drops" in slips:
        return rows[rank * each : (rank + 1) * each]
    if "last takes the rest" in slips:
        return rows[rank * each : (rank + 1) * each if rank < world_size - 1 else None]
    if "rounds up" in slips:
        return rows[rank * most : (rank + 1) * most]
    if "one colon" in slips:
        return rows[rank:world_size]
    if "from one" in slips:
        return rows[rank + 1 :: world_size]
    if "overlaps" in slips:
        return rows[rank * each : (rank + 1) * each + (rank < len(rows) % world_size)]
    if "no stride" in slips:
        return rows[rank : rank + each]
    return rows[0 if "no rank" in slips else rank :: world_size]


_EVEN = "A step lasts as long as its busiest rank, so the shares may differ by one row at most."

shard = Exercise(
    title="stage 1, sharing out the rows",
    reference=lambda rows, rank, world_size: rows[rank::world_size],
    cases=_batches,
    observe=_observe_shard,
    flawed=_flawed_shard,
    mistakes={
        "drops": "When the rows do not divide evenly, you drop those that are left over. Every "
        "row must go to a rank.",
        "last takes the rest": f"One rank takes all the rows that are left over. {_EVEN}",
        "rounds up": f"You round each share up, which leaves the last rank short. {_EVEN}",
        "all rows": "Every rank gets the whole batch, so none saves any work.",
        "one colon": "`rows[rank:world_size]` stops at `world_size`. To step by it, use two "
        "colons.",
        "from one": "No rank gets the first row. Ranks count from 0, as rows do.",
        "overlaps": "You give the first ranks an extra row, but the next share starts where it did "
        "before. Move each start along by the extra rows before it.",
        "no stride": "Your share starts at row `rank`, so the shares overlap. A block starts after "
        "all the rows of the ranks before it.",
        "no rank": "Every rank gets the same rows. Which rows it takes must depend on `rank`.",
    },
    errors={"A share is not a list": "Return this rank's rows as a list, even if it has none."},
)


def _starts() -> Iterator[Case]:
    for ranks in (3, 2, 1):
        about = f"a world size of {ranks}, with other weights on each rank"
        yield Case(about, {"weights": torch.randn(ranks, Toy.SIZE)})


def _observe_broadcast(answer: Any, weights: Tensor) -> Tensor:
    def program(rank: int, all_reduce: Collective) -> Tensor:
        model = Toy(weights[rank])
        answer(model, rank, all_reduce)
        return flat(model.parameters())

    return torch.stack(on_ranks(program, len(weights))[0])


broadcast = Exercise(
    title="stage 2, the same weights on every rank",
    reference=lambda model, rank, all_reduce: training.broadcast(Slips(), model, rank, all_reduce),
    cases=_starts,
    observe=_observe_broadcast,
    flawed=training.broadcast,
    mistakes={
        "weights kept": "Every rank keeps its own weights. `all_reduce` returns a new tensor, and "
        "`weight = ...` only renames it. Copy it into the weight, with `weight.copy_(...)`.",
        "sum": "Every rank gets the sum of all the ranks' weights. To get rank 0's alone, the "
        "others must bring zeros.",
        "mean": "Every rank gets the mean of all the ranks' weights, which is smaller than a "
        "random start should be. To get rank 0's alone, the others must bring zeros.",
        "added": "You add rank 0's weights to each rank's own. Replace them, with "
        "`weight.copy_(...)`.",
        "ones": "The other ranks bring ones, which are added to every weight. They must bring "
        "zeros.",
        "divided": "You divide by the number of ranks. The others bring zeros, so the sum is rank "
        "0's weights already.",
        "left at zero": "The other ranks' weights end as zeros. `all_reduce` leaves its argument "
        "as it was, so copy what it returns into each weight.",
        "others": "Rank 0 brings zeros and the others bring their weights. Turn that round.",
    },
    errors=ERRORS,
    gradients=False,
)


def _lists() -> Iterator[Case]:
    def case(about: str, ranks: int, shapes: list[tuple[int, ...]], limit: int) -> Case:
        held = torch.randn(ranks, sum(map(math.prod, shapes)))
        return Case(about, {"held": held, "shapes": shapes, "limit": limit})

    yield case("five tensors on three ranks", 3, [(2, 3), (4,), (3, 1), (5,), (2, 2)], 10)
    yield case("a tensor that is over the limit", 2, [(3,), (2,), (4, 5), (1,)], 8)
    yield case("a lone rank", 1, [(2, 2), (3,), (2,)], 100)


def _run_buckets(answer: Any, held: Tensor, shapes: list[Any], limit: int) -> Any:
    def program(rank: int, all_reduce: Collective) -> list[Any]:
        pieces = held[rank].split([math.prod(shape) for shape in shapes])
        tensors = [x.view(shape).clone() for x, shape in zip(pieces, shapes, strict=True)]
        return [answer(tensors, limit, all_reduce)]

    results, turns = on_ranks(program, len(held))
    return [result for (result,) in results], turns


def _observe_buckets(answer: Any, held: Tensor, shapes: list[Any], limit: int) -> Any:
    results, _ = _run_buckets(answer, held, shapes, limit)
    if not all(isinstance(result, list | tuple) for result in results):
        raise TypeError("The result is not a list.")
    if any(len(result) != len(shapes) for result in results):
        raise ValueError("The result has another length.")
    if any([tuple(x.shape) for x in result] != shapes for result in results):
        raise ValueError("The sums have other shapes.")
    return torch.stack([flat(result) for result in results])


def _fills_its_buckets(answer: Any, case: Case) -> str | None:
    _, shapes, limit = case.args.values()
    sizes = [math.prod(shape) for shape in shapes]
    sent = [turn[0].numel() for turn in _run_buckets(answer, *case.args.values())[1]]
    if over := [size for size in sent if size > limit and size not in sizes]:
        return (
            f"One call carries {over[0]} numbers, and the limit is {limit}. Measure each tensor "
            "with `numel()`, since `len` counts only its first axis, and send a bucket before the "
            "tensor that would overfill it."
        )
    whole, filled = 0, limit  # how many buckets it takes if no tensor is cut
    for size in sizes:
        whole, filled = (whole + 1, size) if filled + size > limit else (whole, filled + size)
    if len(sent) > (enough := max(whole, math.ceil(sum(sizes) / limit))):
        if sent == [len(piece) for piece in torch.empty(sum(sizes)).chunk(limit)]:
            return (
                f"You make {len(sent)} calls where {enough} would do, as from `chunk(limit)`. "
                "`chunk` takes the number of pieces, and `split` takes the size of one."
            )
        return (
            f"You make {len(sent)} calls where {enough} would do, and each has a fixed delay. Join "
            "neighbouring tensors for as long as they fit within the limit, which they may "
            "reach exactly. If you keep a running size, start it again with each new bucket."
        )
    return None


def _flawed_buckets(
    slips: Slips, tensors: list[Tensor], limit: int, all_reduce: Collective
) -> list[Tensor]:
    total = flat(tensors)
    if "own" not in slips:
        total = torch.cat([all_reduce(bucket) for bucket in total.split(limit)])
    if "mean" in slips:
        total = total / all_reduce(torch.ones(()))
    if "twice" in slips:
        total = total + flat(tensors)
    pieces = total.split([x.numel() for x in tensors])
    return [piece.view_as(x) for piece, x in zip(pieces, tensors, strict=True)]


sum_in_buckets = Exercise(
    title="stage 3, buckets",
    reference=lambda tensors, limit, all_reduce: _flawed_buckets(
        Slips(), tensors, limit, all_reduce
    ),
    cases=_lists,
    observe=_observe_buckets,
    flawed=_flawed_buckets,
    mistakes={
        "own": "Each rank gets its own tensors back. `all_reduce` leaves its argument as it was, "
        "so use what it returns.",
        "mean": "You divide by the number of ranks. Return the plain sums.",
        "twice": "You add the sum to this rank's own tensor, which is in the sum already.",
    },
    errors={
        "result is not a list": "Return a list, with a sum for each tensor.",
        "result has another length": "You do not return one sum for each tensor. Cut each bucket "
        "into its tensors again, and after the loop send the last one, which is not full.",
        "sums have other shapes": "Your sums do not have the tensors' shapes, in the tensors' "
        "order. After cutting a bucket up, give each piece its shape back with `view_as`.",
        r"non-empty list of Tensors": "You send an empty bucket. That can happen when a tensor is "
        "over the limit by itself, or after the last one.",
        r"same number of dimensions|Sizes of tensors must match": "Tensors of different shapes "
        "cannot be joined as they are. `flatten` each first.",
        **ERRORS,
    },
    properties=[_fills_its_buckets],
    gradients=False,
)


backward = Exercise(
    title="stage 4, the gradient of the whole batch",
    reference=lambda model, rows, all_reduce: training.backward(Slips(), model, rows, all_reduce),
    cases=training.shares,
    observe=training.observe_backward,
    flawed=training.backward,
    mistakes=training.BACKWARD_MISTAKES,
    errors=ERRORS,
    properties=[training.which_half_is_wrong],
    gradients=False,
)


def data_parallel_training(
    model: nn.Module,
    optimizer: Any,
    batches: list[list[tuple[Tensor, Tensor]]],
    rank: int,
    world_size: int,
    all_reduce: Callable[[Tensor], Tensor],
) -> list[float]:
    """Train one rank. It needs only torch, so `as_script` can copy it."""
    weights, losses = list(model.parameters()), []
    with torch.no_grad():
        for weight in weights:
            weight.copy_(all_reduce(weight if rank == 0 else torch.zeros_like(weight)))
    for batch in batches:
        totals = torch.zeros(2)  # of the loss, and of the targets
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        for inputs, targets in batch[rank::world_size]:
            loss = F.cross_entropy(model(inputs)[0], targets[0], reduction="sum")
            loss.backward()
            totals += torch.stack([loss.detach(), (targets != -100).sum()])
        loss, count = all_reduce(totals)
        grads = [weight.grad for weight in weights if weight.grad is not None]
        summed = all_reduce(torch.cat([grad.flatten() for grad in grads]))
        for grad, piece in zip(grads, summed.split([g.numel() for g in grads]), strict=True):
            grad.copy_(piece.view_as(grad) / count)
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        losses.append(float(loss / count))
    return losses


train = Exercise(
    title="stage 5, the training loop",
    reference=data_parallel_training,
    cases=training.runs,
    observe=training.observe_train,
    flawed=training.train,
    mistakes=training.TRAIN_MISTAKES,
    errors=ERRORS,
    properties=[training.shares_the_work],
    gradients=False,
)
