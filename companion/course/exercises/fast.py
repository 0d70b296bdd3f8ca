"""The exercises of "Make it fast", and Newton–Schulz, which is in "Muon"."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.crashes import Operations
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises import _fast_muon as muon


def _races() -> Iterator[Case]:
    yield Case("two rivals and three rounds", {"rivals": [1.0, 4.0], "rounds": 3})
    yield Case("three rivals and two rounds", {"rivals": [2.0, 7.0, 3.0], "rounds": 2})
    yield Case("one rival and one round", {"rivals": [5.0], "rounds": 1})


def _observe_race(answer: Any, rivals: list[float], rounds: int) -> Any:
    """On a machine that slows with every call, and takes 100 seconds more for a rival's first."""
    calls: list[float] = []
    clock, looks = 1000.0, 0

    def work(rival: float) -> None:
        nonlocal clock
        clock += rival + len(calls) / 8 + 100 * (rival not in calls)
        calls.append(rival)

    def now() -> float:
        nonlocal looks
        looks += 1
        return clock

    times = answer(work, rivals, rounds, now)
    if not looks:
        raise ValueError("The clock was never read.")
    return times.tolist() if isinstance(times, Tensor) else times


def _flawed_race(
    slips: Slips,
    work: Callable[[Any], Any],
    rivals: list[Any],
    rounds: int,
    now: Callable[[], float],
) -> list[list[float]]:
    spare = 0 if slips & {"no warm-up", "warms one", "warms each first"} else 1
    turns = range(rounds + (0 if "one short" in slips else spare))
    order = [(i, turn) for turn in turns for i in range(len(rivals))]
    for rival in rivals if "warms each first" in slips else rivals[: "warms one" in slips]:
        work(rival)
    times: list[list[float]] = [[] for _ in rivals]
    began = now()
    for i, turn in sorted(order) if slips & {"no turns", "warms each first"} else order:
        if "one start" not in slips and not ("start of the round" in slips and i):
            began = now()
        work(rivals[i])
        began = 0 if "no start" in slips else began
        if turn >= spare or "keeps the first" in slips:
            times[i].append(began - now() if "negative" in slips else now() - began)
    if "last round" in slips:
        times = [row[-1:] for row in times]
    if "one list" in slips:
        return [[t for row in zip(*times, strict=True) for t in row]] * len(rivals)
    return [list(row) for row in zip(*times, strict=True)] if "by round" in slips else times


_TURNS = (
    "You finish all of one rival's rounds before the next rival starts, so a machine that slows "
    "down favours the first. Put the loop over the rounds outside."
)

take_turns = Exercise(
    title="a fair benchmark",
    reference=lambda *args: _flawed_race(Slips(), *args),
    cases=_races,
    observe=_observe_race,
    flawed=_flawed_race,
    mistakes={
        "no warm-up": "You time each rival's first call, which is slow. Call each once beforehand.",
        "no turns": _TURNS,
        "warms each first": _TURNS,
        "keeps the first": "You return the warm-up round with the others. Leave it out.",
        "one short": "You count the warm-up as one of the rounds. Time `rounds` more after it.",
        "warms one": "You warm up only the first rival. Each has its own slow first call.",
        "by round": "You return a list for each round. Return a list for each rival.",
        "one start": "You read the starting time once, so your times keep growing. Read it just "
        "before each call.",
        "start of the round": "You read the starting time once in a round, so a rival's time "
        "includes those before it. Read it just before each call.",
        "one list": "All your rivals share one list, as `[[]] * n` makes them. Make a new list for "
        "each: `[[] for _ in rivals]`.",
        "no start": "You return what the clock reads after each call. Subtract what it read just "
        "before.",
        "last round": "You keep only the last round. Make the lists once, before the loops, and "
        "append to them.",
        "negative": "Your times are negative. Take the start from the end.",
    },
    errors={
        "clock was never read": "You never call `now()`. Use it as your clock: it waits for a GPU "
        "to finish, and Python's own clocks do not.",
        r"'float' object is not callable": "A rival is not a function. Run it with `work(rival)`.",
    },
)


def _timed_steps() -> Iterator[Case]:
    def case(about: str, *values: float) -> Case:
        names = ["N", "L", "D", "B", "T", "seconds", "rate"]
        return Case(about, dict(zip(names, values, strict=True)))

    yield case("a laptop", 900_000, 3, 128, 8, 200, 0.13, 1.5e11)
    yield case("a GPU", 215_000_000, 18, 1024, 32, 512, 0.37, 1.6e14)
    yield case("long rows", 83_000_000, 12, 768, 5, 8192, 1.7, 1.2e14)


def _flawed_mfu(
    slips: Slips, N: int, L: int, D: int, B: int, T: int, seconds: float, rate: float
) -> float:
    weights = (2 if "forward weights" in slips else 6) * N
    scores = (4 if "forward scores" in slips else 12) * (1 if "one block" in slips else L) * T * D
    scores //= T if "no length" in slips else 1
    each = weights + (0 if "no scores" in slips else scores)
    flops = each * (1 if "one row" in slips else B) * (1 if "one token" in slips else T)
    if "sum unbracketed" in slips:
        flops = weights + scores * B * T
    share = flops * seconds / rate if "times seconds" in slips else flops / seconds / rate
    if "times rate" in slips:
        share = flops / seconds * rate
    if "no rate" in slips:
        share *= rate
    if "no seconds" in slips:
        share *= seconds
    if "upside down" in slips:
        share = 1 / share
    return 100 * share if "percent" in slips else share


mfu = Exercise(
    title="MFU",
    reference=lambda *args: _flawed_mfu(Slips(), *args),
    cases=_timed_steps,
    flawed=_flawed_mfu,
    mistakes={
        "no scores": "You count only the weights. Attention's scores and averages are work too, "
        "and in long rows much of it: add `12 * L * T * D` for each token.",
        "forward weights": "You count 2 FLOPs for a weight, which is the forward pass. With the "
        "backward pass it is 6.",
        "forward scores": "You count attention's forward pass alone. The backward pass triples "
        "that term too.",
        "one block": "You count attention once, and it runs in each of the `L` blocks.",
        "one row": "You count one row. The step took `seconds` for all `B` of them.",
        "one token": "You count one token of each row. The formula is for a token, and a row has "
        "`T` of them.",
        "percent": "You return a percentage. Return a share, where 1 is the full rate.",
        "times seconds": "You multiply by the seconds, so a slower step would score higher. "
        "Divide by `seconds * rate`, in brackets.",
        "times rate": "You multiply by the rate, as `/ seconds * rate` does. Divide by `(seconds * "
        "rate)`, in brackets.",
        "sum unbracketed": "You multiply only attention's term by `B * T`. Both terms are for one "
        "token, so put brackets round their sum.",
        "no rate": "You return FLOPs a second. Divide by `rate` to get the share.",
        "no seconds": "You never divide by `seconds`. In that time the machine could have done "
        "`seconds * rate` FLOPs.",
        "no length": "You leave `T` out of attention's term. Each token looks at `T` others, so it "
        "costs `12 * L * T * D`.",
        "upside down": "You divide what the machine could do by what the step did. Turn it over.",
    },
)


def _heads() -> Iterator[Case]:
    def case(about: str, T: int, chunk: int, size: float = 1, diagnosis: str = "") -> Case:
        axes = Axes(T=T, D=3, V=13)
        args = {"hidden": size * axes.randn("T D"), "head": axes.randn("V D")}
        targets = torch.tensor([5, 0, 5, 12, 7, 1, 1, 9, 3, 12, 4, 8][:T])
        return Case(about, args | {"targets": targets, "chunk": chunk}, axes, diagnosis=diagnosis)

    yield case("12 tokens in chunks of 4", 12, 4)
    yield case("11 tokens in chunks of 4", 11, 4)
    yield case("a chunk that is longer than the text", 5, 8)
    yield case(
        "large logits",
        *(12, 4, 60),
        "With large logits `exp` overflows, or a chance rounds to 0 before you take its "
        "logarithm. Start from `log_softmax`.",
    )


def _loss_and_gradients(
    hidden: Tensor, head: Tensor, targets: Tensor, chunk: int
) -> tuple[Tensor, Tensor, Tensor]:
    loss, d_hidden, d_head = hidden.new_zeros(()), torch.empty_like(hidden), torch.zeros_like(head)
    for x, y, d_x in zip(*(t.split(chunk) for t in (hidden, targets, d_hidden)), strict=True):
        log_chances = (x @ head.T).log_softmax(dim=-1)
        loss += F.nll_loss(log_chances, y, reduction="sum")
        d_logits = log_chances.exp_()
        d_logits[torch.arange(len(y), device=y.device), y] -= 1
        d_x.copy_(d_logits @ head)
        d_head.addmm_(d_logits.T, x)
    return loss, d_hidden, d_head


def _flawed_loss(
    slips: Slips, hidden: Tensor, head: Tensor, targets: Tensor, chunk: int
) -> tuple[Tensor, Tensor, Tensor]:
    loss, d_hidden, d_head = torch.zeros(()), torch.zeros_like(hidden), torch.zeros_like(head)
    stop = len(hidden) // chunk * chunk if "short chunk" in slips else len(hidden)
    for start in range(0, stop, chunk):
        x = hidden[start : start + chunk]
        y = targets[0 if "first targets" in slips else start :][: len(x)]
        log_chances = (x @ head.T).log_softmax(0 if "token axis" in slips else 1)
        part = F.nll_loss(log_chances, y, reduction="mean" if "mean" in slips else "sum")
        if "whole columns of loss" in slips:
            part = -log_chances[:, y].sum()
        if "chances" in slips:
            part = F.nll_loss(log_chances.exp(), y, reduction="sum")
        part = -part if "loss sign" in slips else part
        loss = part if "last loss" in slips else loss + part
        d_logits = log_chances.clone() if "logarithms" in slips else log_chances.exp()
        if "logits" in slips:
            d_logits = x @ head.T
        if "whole columns" in slips:
            d_logits[:, y] -= 1
        elif "sets" in slips:
            d_logits[torch.arange(len(y)), y] = -1
        elif "adds one" in slips:
            d_logits += F.one_hot(y, len(head))
        elif "no target" not in slips:
            d_logits -= F.one_hot(y, len(head))
        if "sign" in slips:
            d_logits = -d_logits
        d_hidden[start : start + chunk] = d_logits @ head
        d_head = d_logits.T @ x + (0 if "last gradient" in slips else d_head)
        if "early return" in slips:
            break
    loss = loss / len(hidden) if "mean at the end" in slips else loss
    return (loss, d_head, d_hidden) if "order" in slips else (loss, d_hidden, d_head)


def _holds_little(answer: Callable[..., Any], case: Case) -> str | None:
    hidden, head, _, chunk = case.args.values()
    sizes, saved = [], []

    def save(tensor: Tensor) -> Tensor:
        saved.append(tensor.shape)
        return tensor

    with (
        Operations(lambda name, shapes, result: sizes.append(result.numel())),
        torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor),
    ):
        answer(*case.args.values())
    if chunk < len(hidden) and max(sizes) >= len(hidden) * len(head):
        return (
            "Your results are right, but you make a tensor as large as all the logits, so no "
            "memory is saved. Cut `hidden` into chunks first, and multiply one at a time."
        )
    if saved:
        return (
            "Your results are right, but autograd found them, with its extra passes over each "
            "chunk. Write the two products yourself, from `softmax - one_hot`."
        )
    return None


chunked_loss = Exercise(
    title="the chunked loss",
    reference=_loss_and_gradients,
    cases=_heads,
    flawed=_flawed_loss,
    mistakes={
        "last gradient": "The head's gradient holds only the last chunk's part. Every chunk uses "
        "the whole head, so add their parts up.",
        "no target": "You never take 1 from the true token's chance, so your gradient lowers "
        "every logit and raises none.",
        "mean": "You add up the chunks' mean losses. Add up their sums: the caller divides.",
        "sign": "Your gradients point downhill. A gradient points up: `softmax - one_hot`.",
        "whole columns": "`[:, targets]` takes 1 from those columns in every row. Each row has "
        "one target: index with `[torch.arange(len(targets)), targets]`.",
        "logarithms": "Your gradient starts from the log-chances. Take `exp` of them first.",
        "short chunk": "You drop the tokens after the last full chunk. Keep the short one too.",
        "last loss": "You return only the last chunk's loss. Add them up.",
        "loss sign": "Your loss is negative. It is minus the log-probability of each true token.",
        "whole columns of loss": "Your loss takes `[:, targets]`, which is every target's column "
        "in every row. Index with `[torch.arange(len(targets)), targets]`.",
        "chances": "Your loss adds up probabilities. Take it from the log-probabilities, before "
        "`exp`.",
        "logits": "Your gradient starts from the logits. It should start from their softmax.",
        "sets": "You set the true token's entry to -1. Subtract 1 from it, with `-=`.",
        "adds one": "You add 1 to the true token's chance. Subtract it.",
        "first targets": "Every chunk gets the first targets. Cut `targets` at the same places as "
        "`hidden`.",
        "early return": "Only the first chunk is counted. Put `return` after the loop, not inside "
        "it.",
        "mean at the end": "You return the mean loss. Return the sum: the caller divides.",
        "order": "You return the two gradients the wrong way round. The one for `hidden` comes "
        "first.",
        "token axis": "Your softmax runs over the tokens. It should run over the vocabulary.",
    },
    errors={
        r"indexing tensors could not be broadcast": "The last chunk can be shorter than `chunk`. "
        "Number its rows by its own length.",
    },
    properties=[_holds_little],
    gradients=False,
)


orthogonalize = Exercise(
    title="Newton–Schulz",
    reference=lambda matrices, steps: muon.flawed(Slips(), matrices, steps),
    cases=muon.cases,
    flawed=muon.flawed,
    mistakes=muon.MISTAKES,
    errors={
        r"[\w)]\.T\b": "On a stack, `.T` reverses all three axes. `.mT` swaps only the last two.",
    },
    gradients=False,
)
