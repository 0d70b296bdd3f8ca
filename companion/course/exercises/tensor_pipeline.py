"""The exercises of "Tensor and pipeline parallelism, Megatron style"."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._ranks import HANG, Collective, summed, together

RANKS = {3: "three ranks", 2: "two ranks", 4: "four ranks", 1: "a lone rank"}


def _share(slips: Slips, weight: Tensor, rank: int, N: int, axis: int) -> Tensor:
    """A rank's part of one axis of the weight."""
    if "size for count" in slips:
        return weight.split(N, dim=axis)[rank]
    size = weight.shape[axis]
    width = size // 2 if "halves" in slips else size // N
    start = 0 if "first share" in slips else rank if "start" in slips else rank * width
    if "from 1" in slips:
        start = (rank - 1) % N * width
    part = slice(rank, None, N) if "strided" in slips else slice(start, start + width)
    return weight[:, part] if axis else weight[part]


SHARES = {
    "strided": "You deal the F features out in turn, like cards, which would tear each head apart. "
    "Give each rank one unbroken run of F / N.",
    "first share": "Every rank takes the first share. Use `rank` to pick this rank's own.",
    "start": "Your share starts at feature `rank`, so the shares overlap. It should start at "
    "`rank * (F // N)`.",
    "from 1": "Each rank takes the share of the rank before it. Ranks count from 0.",
    "halves": "You cut the weight in two, however many ranks there are. Cut it into N.",
    "size for count": "Each share has N features, and should have F / N. `chunk` takes the number "
    "of pieces, and `split` takes the size of one.",
}
ERRORS = {
    r"slice indices must be integers|must be int, not float": "`/` gives a float, which cannot "
    "say where to cut. Use `//`.",
    r"for //?: 'module' and 'int'|'int' object has no attribute '(linear|silu)'": "In code, `F` is "
    "`torch.nn.functional`. Read the size from the weight's shape, and give it another name.",
}


def _columns() -> Iterator[Case]:
    for N, about in RANKS.items():
        axes = Axes(B=7, T=5, D=24, F=36)
        yield Case(about, {"x": axes.randn("B T D"), "weight": axes.randn("F D"), "N": N}, axes)


def _observe_column(answer: Any, x: Tensor, weight: Tensor, N: int) -> list[Any] | None:
    results = [answer(x, weight, rank, N) for rank in range(N)]
    return None if results[0] is None else results


def _flawed_column(slips: Slips, x: Tensor, weight: Tensor, rank: int, N: int) -> Tensor:
    if "inputs" in slips:
        return x.chunk(N, dim=-1)[rank] @ weight.chunk(N, dim=1)[rank].T
    if "batch" in slips:
        return x.chunk(N)[rank] @ weight.T
    share = weight if "whole" in slips else _share(slips, weight, rank, N, axis=0)
    if "weight" in slips:
        return share
    return x @ (share if "no transpose" in slips else share.T)


column = Exercise(
    title="a column-parallel layer",
    reference=lambda x, weight, rank, N: x @ weight.chunk(N, dim=0)[rank].T,
    cases=_columns,
    observe=_observe_column,
    flawed=_flawed_column,
    mistakes={
        "inputs": "You cut the inputs, D, which gives a part of a sum. Cut the outputs, F. PyTorch "
        "stores a weight as (outputs, inputs), so they are its axis 0.",
        "no transpose": "Your share is (F / N, D), and `x @` needs D first. Transpose it.",
        "whole": "Every rank computes all F outputs. Multiply by this rank's share alone.",
        "batch": "You cut the batch, which is data parallelism: every rank still needs the whole "
        "weight. Keep `x` whole, and cut the weight.",
        "weight": "You return the share of the weight. Apply it to `x`.",
        **SHARES,
    },
    errors=ERRORS,
)


def _row(piece: Tensor, weight: Tensor, rank: int, N: int, all_reduce: Collective) -> Tensor:
    return all_reduce(piece @ weight.chunk(N, dim=1)[rank].T)


def _rows() -> Iterator[Case]:
    for N, about in RANKS.items():
        axes = Axes(B=7, T=5, D=24, F=36)
        yield Case(about, {"x": axes.randn("B T F"), "weight": axes.randn("D F"), "N": N}, axes)


def _run_row(answer: Any, x: Tensor, weight: Tensor, N: int) -> tuple[Any, list[list[Tensor]]]:
    def program(rank: int, all_reduce: Collective) -> Any:
        return answer(x.chunk(N, dim=-1)[rank].clone(), weight, rank, N, all_reduce)

    return together(program, N, summed)


def _talks_once(answer: Any, case: Case) -> str | None:
    calls = len(_run_row(answer, *case.args.values())[1])
    if calls <= 1:
        return None
    return (
        f"You call `all_reduce` {calls} times. Once is enough, and each call makes every rank wait."
    )


def _flawed_row(
    slips: Slips, piece: Tensor, weight: Tensor, rank: int, N: int, all_reduce: Collective
) -> Tensor:
    share = _share(slips, weight, rank, N, axis=0 if "outputs" in slips else 1)
    if "sums the pieces" in slips:
        return all_reduce(piece) @ share.T
    part = piece @ (share if "no transpose" in slips else share.T)
    total = part if "no all-reduce" in slips else all_reduce(part)
    if "own part twice" in slips:
        total = total + part
    return total / N if "mean" in slips else total


row = Exercise(
    title="a row-parallel layer",
    reference=_row,
    cases=_rows,
    observe=lambda answer, *args: _run_row(answer, *args)[0],
    flawed=_flawed_row,
    mistakes={
        "no all-reduce": "Each rank returns only its own part of the sum. Pass it through "
        "`all_reduce`, and return what comes back.",
        "mean": "You average the ranks' parts. They are terms of one sum, so only add them.",
        "outputs": "You cut the outputs, D. This rank has a share of the inputs, F, which are "
        "axis 1 of the weight.",
        "sums the pieces": "You all-reduce the pieces, which adds features that have nothing to "
        "do with each other. Multiply first, and all-reduce the product.",
        "no transpose": "Your share is (D, F / N), and `piece @` needs F / N first. Transpose it.",
        "own part twice": "You add this rank's part to the all-reduce, which already includes it.",
        **SHARES,
    },
    errors={
        **ERRORS,
        HANG: "Only some of your ranks call `all_reduce`, so real ones would hang. All must.",
    },
    properties=[_talks_once],
)


def _mlps() -> Iterator[Case]:
    for N, about in RANKS.items():
        axes = Axes(B=7, T=5, D=24, F=36)
        shapes = {"gate": "F D", "up": "F D", "down": "D F"}
        weights = {name: axes.randn(shape) / 5 for name, shape in shapes.items()}
        yield Case(about, {"x": axes.randn("B T D"), **weights, "N": N}, axes)


def _run_mlp(answer: Any, *arguments: Any) -> tuple[Any, list[list[Tensor]]]:
    *tensors, N = arguments
    return together(lambda rank, all_reduce: answer(*tensors, rank, N, all_reduce), N, summed)


def _mlp_talks_once(answer: Any, case: Case) -> str | None:
    calls = len(_run_mlp(answer, *case.args.values())[1])
    if calls > 1:
        return f"You call `all_reduce` {calls} times. Only the last layer's parts need adding up."
    if calls == 0 and case.args["N"] > 1:
        return "Every rank computes the whole MLP by itself. Use only this rank's shares."
    return None


def _mlp(
    slips: Slips,
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    rank: int,
    N: int,
    all_reduce: Collective,
) -> Tensor:
    if "swapped" in slips:
        gate, up = up, gate
    a, b = (x @ _share(slips, weight, rank, N, axis=0).T for weight in (gate, up))
    if "sums the pieces" in slips:
        a, b = all_reduce(a), all_reduce(b)
    opened = a if "no silu" in slips else a.sigmoid() if "sigmoid" in slips else F.silu(a)
    piece = F.silu(a * b) if "silu last" in slips else opened * b
    if "added" in slips:
        piece = opened + b
    part = piece @ _share(slips, down, rank, N, axis=1).T
    total = part if "no all-reduce" in slips else all_reduce(part)
    if "twice" in slips:
        total = all_reduce(total)
    return total / N if "mean" in slips else total


split_mlp = Exercise(
    title="a tensor-parallel MLP",
    reference=partial(_mlp, Slips()),
    cases=_mlps,
    observe=lambda answer, *args: _run_mlp(answer, *args)[0],
    flawed=_mlp,
    mistakes={
        "twice": "Your output is N times too large: it is all-reduced twice. `row` does it once.",
        "no all-reduce": "Each rank returns only its own part of the sum. `down` is a row layer, "
        "which ends in an all-reduce.",
        "sums the pieces": "You all-reduce the outputs of `gate` and `up`. Those are finished, and "
        "each rank has different features: use them as they are.",
        "swapped": "SiLU goes on the output of `gate`, and you put it on that of `up`.",
        "no silu": "There is no SiLU. Apply `F.silu` to the output of `gate`.",
        "silu last": "You apply SiLU to the product. Apply it to the output of `gate` alone.",
        "sigmoid": "You use a sigmoid where SwiGLU has `F.silu`.",
        "added": "You add the outputs of `gate` and `up`. Multiply them.",
        "mean": "You average the ranks' parts. They are terms of one sum, so only add them.",
        "first share": SHARES["first share"],
    },
    errors={**ERRORS, HANG: row.errors[HANG]},
    properties=[_mlp_talks_once],
)


def _orders() -> Iterator[Case]:
    for about, ahead, micro_batches in [
        ("a stage that runs two ahead", 2, 5),
        ("a stage that runs three ahead", 3, 6),
        ("the last stage", 1, 4),
        ("GPipe", 3, 3),
        ("fewer micro-batches than it may hold", 4, 2),
        ("a single micro-batch", 1, 1),
    ]:
        yield Case(about, {"micro_batches": micro_batches, "ahead": ahead})


def _job_order(slips: Slips, micro_batches: int, ahead: int) -> list[tuple[str, int]]:
    ahead += ("one more" in slips) - ("one fewer" in slips)
    ahead = micro_batches if "gpipe" in slips else 1 if "no warm-up" in slips else ahead
    held = list(range(ahead if "no limit" in slips else min(ahead, micro_batches)))
    jobs = [("forward", i) for i in held]
    for i in range(micro_batches):
        more = i + ahead < micro_batches or "past the end" in slips
        if "no drain" in slips and not more:
            break
        if "only when full" in slips and i + ahead > micro_batches:
            break
        jobs.append(("backward", held.pop(-1 if "newest" in slips else 0) if held else i))
        if more:
            held.append(i + ahead)
            jobs.append(("forward", i + ahead))
    if "forward's number" in slips:
        jobs = [(way, i + ahead * (way == "backward")) for way, i in jobs]
    if "letters" in slips:
        jobs = [(way[0].upper(), i) for way, i in jobs]
    return [(way, i + ("from 1" in slips)) for way, i in jobs]


job_order = Exercise(
    title="a stage's schedule",
    reference=partial(_job_order, Slips()),
    cases=_orders,
    flawed=_job_order,
    mistakes={
        "no limit": "With fewer micro-batches than `ahead`, you start some that do not exist. "
        "Begin with the smaller of the two.",
        "past the end": "You follow every backward pass with a forward one, even when no "
        "micro-batch is left.",
        "no drain": "You stop at the last forward pass. The micro-batches that the stage still "
        "holds need their backward passes too.",
        "only when full": "You run a backward pass only when the stage holds `ahead` "
        "micro-batches. Once none is left to start, those that it still holds need theirs too.",
        "one more": "The stage holds one micro-batch more than `ahead`. After the first `ahead` "
        "forward passes, a backward one comes next.",
        "one fewer": "You begin with one forward pass too few. Begin with `ahead` of them.",
        "newest": "You run the backward pass of the newest micro-batch. Take the oldest, whose "
        "gradient comes back first.",
        "gpipe": "You run every forward pass first, whatever `ahead` is. That is GPipe.",
        "no warm-up": "You alternate from the start, so the stage waits for each micro-batch to "
        "come back. Begin with `ahead` forward passes.",
        "from 1": "You count the micro-batches from 1. Count from 0.",
        "forward's number": "Your backward passes are numbered `ahead` too high, as if they shared "
        "the forward passes' counter. Each is for the oldest micro-batch held, starting with 0.",
        "letters": 'You write "F" and "B", as the table does. Write "forward" and "backward".',
    },
)


def _pipelines() -> Iterator[Case]:
    for stages, micro_batches in [(4, 8), (3, 5), (2, 1), (1, 6)]:
        about = f"stages={stages} and micro_batches={micro_batches}"
        yield Case(about, {"stages": stages, "micro_batches": micro_batches})


def _flawed_bubble(slips: Slips, stages: int, micro_batches: int) -> float:
    if "swapped" in slips:
        stages, micro_batches = micro_batches, stages
    idle = stages if "waits for itself" in slips else stages - 1
    if "twice" in slips:
        idle *= 2
    whole = micro_batches if "over the work" in slips else micro_batches + idle
    if "long step" in slips:
        whole += 1
    if "both halves" in slips:
        idle *= 2
    if "slots" in slips:
        return float(idle)
    share = 1 - idle / whole if "busy" in slips else idle / whole
    return 100 * share if "percent" in slips else share


bubble = Exercise(
    title="the bubble",
    reference=lambda stages, micro_batches: (stages - 1) / (micro_batches + stages - 1),
    cases=_pipelines,
    flawed=_flawed_bubble,
    mistakes={
        "over the work": "You divide the idle time by the working time. Divide by the whole "
        "step, which is both together.",
        "busy": "That is the share of the time that a stage works. The bubble is the rest.",
        "waits for itself": "You count one idle slot for every stage. A stage waits only for the "
        "others, so a pipeline of one has no bubble.",
        "long step": "Your step is one slot too long. The last stage starts after `stages - 1` "
        "slots, and then works for `micro_batches`.",
        "twice": "You count the wait twice, for filling and for draining, but the work only once. "
        "The backward pass has work too.",
        "both halves": "Your share is twice too large. If you count the idle slots of both halves "
        "of the step, divide by the length of both. The forward half alone gives the same share.",
        "swapped": "Your stages and micro-batches have changed places. More micro-batches should "
        "shrink the bubble.",
        "slots": "You return the number of idle slots. Divide by the length of the step.",
        "percent": "You return a percentage. Return a share between 0 and 1.",
    },
)
