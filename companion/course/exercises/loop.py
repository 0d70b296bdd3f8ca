"""The exercises of "The loop"."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises import _loop_updating as updating
from companion.course.exercises._loop_observed import Observed
from companion.course.properties import unchanged_by
from companion.data.batches import IGNORE, Batch, collate

Batches = Sequence[Batch]


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def _scored() -> Iterator[Case]:
    axes = Axes(B=2, T=5, V=7)
    logits = 2 * axes.randn("B T V")
    full = torch.tensor([[3, 0, 6, 1, 4], [2, 5, 0, 3, 1]])
    padded = torch.tensor([[3, 0, 6, 1, 4], [2, 5, IGNORE, IGNORE, IGNORE]])
    yield Case("two full rows", {"logits": logits, "targets": full}, axes)
    yield Case("a padded row", {"logits": logits, "targets": padded}, axes)
    yield Case(
        "large logits",
        {"logits": 200 * logits, "targets": padded},
        axes,
        diagnosis="Your loss is right until the logits are large. Then `exp` overflows, or, as in "
        "`softmax(...).log()`, a probability rounds to 0 before you take its logarithm. Use "
        "`log_softmax` or `logsumexp`.",
    )
    yield Case(
        "nothing but padding",
        {"logits": logits, "targets": torch.full_like(full, IGNORE)},
        axes,
        diagnosis="With no targets the sum should be a tensor that holds 0. A mean would be 0 / 0.",
    )


def _flawed_loss(slips: Slips, logits: Tensor, targets: Tensor) -> Tensor:
    if "shifted again" in slips:
        logits, targets = logits[:, :-1], targets[:, 1:]
    if "softmax twice" in slips:
        logits = logits.softmax(-1)
    scores = logits.log_softmax(1 if "token axis" in slips else -1)
    if "no logarithm" in slips:
        scores = scores.exp()
    if "raw logits" in slips:
        scores = logits
    picked = scores.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    if "padding counts" not in slips:
        picked = picked[targets > 0 if "token 0" in slips else targets != IGNORE]
    total = picked.mean() if "mean" in slips else picked.sum()
    if "broadcast" in slips:
        total = total * picked.numel()
    return total if "sign" in slips else -total


summed_loss = Exercise(
    title="the summed loss",
    reference=_summed_loss,
    cases=_scored,
    flawed=_flawed_loss,
    mistakes={
        "mean": "You return the mean. Return the sum: the dividing comes later.",
        "sign": "You left out the minus sign. A log-probability is negative, and a loss is not.",
        "padding counts": "Padding adds to your loss. You gave it a valid id to look up, so throw "
        "away what you found there.",
        "token axis": "Your softmax runs over the positions. It should run over the vocabulary.",
        "no logarithm": "You add up probabilities. Add up their logarithms.",
        "raw logits": "You pick the target's logit, which the model could raise without end. Turn "
        "the logits into log-probabilities first.",
        "softmax twice": "You apply softmax twice. `cross_entropy` and `log_softmax` take logits.",
        "shifted again": "You shift the targets by one. They are shifted already: `targets[b, t]` "
        "belongs to `logits[b, t]`.",
        "broadcast": "Your sum is multiplied by the number of targets, as when shapes `(N,)` and "
        "`(N, 1)` broadcast to `(N, N)`. `gather` keeps its last axis: drop it with `[..., 0]`.",
        "token 0": "You skip the targets whose id is 0, which is a real token. Skip only `IGNORE`.",
    },
    errors={
        r"index -100 is out of bounds|Class values must be non-negative": "`IGNORE` is not an id, "
        "so it cannot be looked up. Select the real targets first, or clamp it and mask after.",
        r"Index tensor must have the same number of dimensions": "`gather` wants an index with as "
        "many axes as the tensor. Give the targets a last axis of size 1, with `[..., None]`.",
        r"Expected target size": "`cross_entropy` wants the vocabulary on axis 1. Flatten the "
        "logits to `(B·T, V)` and the targets to `(B·T,)`.",
    },
    properties=[unchanged_by(lambda x: x + 3, "Adding 3 to every logit should change nothing.")],
)


def _batch(*lengths: int) -> Batch:
    """Rows with this many targets. Each starts with a token that is read and not trained."""
    rows = [torch.randint(7, (length + 2,)).numpy() for length in lengths]
    return collate([(row[:-1], np.append(IGNORE, row[2:])) for row in rows])


def _model(scale: float = 1) -> nn.Module:
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
    for weight in model.parameters():
        weight.data *= scale
    return model


def _norm(tensors: Iterable[Tensor | None]) -> float:
    return sum(float(x.detach().square().sum()) for x in tensors if x is not None) ** 0.5


def _split() -> Iterator[Case]:
    """For each micro-batch, the number of targets in each of its rows."""
    yield Case("micro-batches of 2, 21 and 7 targets", {"targets_by_row": [[2], [16, 5], [3, 4]]})
    yield Case("two micro-batches", {"targets_by_row": [[4, 1], [3]]})
    yield Case("one micro-batch", {"targets_by_row": [[6, 3]]})
    yield Case(
        "a micro-batch with no targets",
        {"targets_by_row": [[0], [5]]},
        diagnosis="A micro-batch with no targets should add nothing. Never divide by its count.",
    )


def _flawed_accumulate(slips: Slips, model: nn.Module, batches: Batches) -> float:
    total, seen = 0.0, 0
    for batch in batches:
        seen += batch.count
        count = sum(b.tokens if "inputs" in slips else b.count for b in batches)
        if slips & {"cells", "rows"}:
            count = sum(b.targets.numel() if "cells" in slips else len(b.targets) for b in batches)
        if "so far" in slips:
            count = seen
        if "own count" in slips:
            count = batch.count
        if "mean of means" in slips:
            count = batch.count * len(batches)
        if "by batches" in slips:
            count = len(batches)
        if "cleared" in slips:
            model.zero_grad()
        summed = _summed_loss(model(batch.inputs), batch.targets)
        loss = summed / count
        if "no backward" not in slips:
            (summed if "divided late" in slips else loss).backward()
        reported = summed if "returns the sum" in slips else loss
        total = reported.item() + (0 if "last loss" in slips else total)
    if "mean of shares" in slips:
        total /= len(batches)
    return total / seen if "divided twice" in slips else total


def _loss_and_gradients(answer: Callable[..., Any], targets_by_row: list[list[int]]) -> Any:
    model = _model()
    loss = answer(model, [_batch(*rows) for rows in targets_by_row])
    if loss is None:
        return None
    if isinstance(loss, list | tuple):
        return Observed(f"a {type(loss).__name__} in place of one number", None)
    loss, grads = _number(loss), [weight.grad for weight in model.parameters()]
    return Observed(
        f"a loss of {loss:.4f}, and a gradient of norm {_norm(grads):.4f}", [loss, *grads]
    )


def _number(loss: Any) -> float:
    return float(loss.detach() if isinstance(loss, Tensor) else loss)


def _one_at_a_time(answer: Callable[..., Any], case: Case) -> str | None:
    model, batches = _model(), [_batch(*rows) for rows in case.args["targets_by_row"]]
    passes = []

    def on_forward(module: nn.Module, inputs: Any, logits: Tensor) -> None:
        passes.append("forward")
        logits.register_hook(lambda grad: passes.append("backward"))

    model.register_forward_hook(on_forward)
    answer(model, batches)
    if "forward forward" in " ".join(passes):
        return (
            "Your gradient is right, but you hold several micro-batches' activations at once, so "
            "no memory is saved. Call `backward` on each before you run the next."
        )
    return None


accumulate = Exercise(
    title="gradient accumulation",
    reference=lambda *args: _flawed_accumulate(Slips(), *args),
    cases=_split,
    flawed=_flawed_accumulate,
    mistakes={
        "mean of means": "You average the micro-batches' means, so a token in a short one counts "
        "for more. Divide each sum by the number of targets in all of them.",
        "own count": "You divide each micro-batch by its own count. Divide by the count of all.",
        "divided late": "Your loss is right, but `backward` saw the plain sum. Divide before it.",
        "by batches": "You divide by the number of micro-batches. Divide by the number of targets.",
        "so far": "You divide by the targets seen so far. Count them all before the first pass.",
        "inputs": "You count the inputs, and not all of them have a target. Use `batch.count`.",
        "cleared": "You clear the gradients inside the loop, so only the last micro-batch is left.",
        "last loss": "You return only the last micro-batch's share of the loss. Add them up.",
        "divided twice": "You divide the loss that you return by the count twice. Each share is "
        "divided already, so return their sum.",
        "no backward": "No gradient reaches the weights. Call `backward` on each share.",
        "returns the sum": "You return the summed loss. Divide what you return by the count too.",
        "cells": "You count every cell of `targets`, even those that hold `IGNORE`. Use "
        "`batch.count`.",
        "rows": "You divide by the number of rows, as from `len(batch.targets)`. Divide by the "
        "number of targets: add up `batch.count`.",
        "mean of shares": "You return the mean of the micro-batches' shares of the loss. Each is "
        "divided by the whole count already, so return their sum.",
    },
    errors={
        r"'float' object has no attribute 'backward'": "`.item()` gives a plain number, which has "
        "no gradient. Call `backward` on the tensor.",
        r"backward through the graph a second time": "You call `backward` on a running total, "
        "which holds the earlier micro-batches too. Call it on this one's share alone.",
    },
    properties=[_one_at_a_time],
    observe=_loss_and_gradients,
    gradients=False,
)


def _updates() -> Iterator[Case]:
    def args(size: float, step: int) -> dict[str, Any]:
        weight, grad, m, v = torch.randn(4, 3, 5)
        past = size * (step > 1)
        state = {"weight": weight, "grad": size * grad, "m": past * m, "v": (past * v) ** 2}
        return state | {"step": step, "lr": 0.1, "decay": 0.3}

    yield Case("the fourth step", args(2, 4))
    yield Case("the first step", args(2, 1))
    for about, size in {"tiny gradients": 1e-5, "a gradient of zero": 0}.items():
        yield Case(about, args(size, 3), diagnosis="Add `EPS` to the square root of `v`.")


adamw = Exercise(
    title="AdamW",
    reference=lambda *args: updating.flawed_adamw(Slips(), *args),
    cases=_updates,
    flawed=updating.flawed_adamw,
    mistakes=updating.ADAMW,
    gradients=False,
    may_modify_input=True,
)


def _gradients() -> Iterator[Case]:
    long = [[[3.0, -1.0, 0.0], [2.0, 5.0, -4.0]], [0.5, -0.25], [[6.0], [-2.0]]]
    yield Case("a long gradient", {"grads": long, "limit": 2.0})
    yield Case("two tensors, each within the limit", {"grads": [[3.0], [0.0, -4.0]], "limit": 4.5})
    yield Case("a short gradient", {"grads": [[[0.1, -0.2]], [0.05]], "limit": 0.5})
    yield Case(
        "a gradient of zero",
        {"grads": [[0.0, 0.0], [0.0]], "limit": 1.0},
        diagnosis="You divide by a norm of zero. A gradient within the limit needs no scaling.",
    )


def _clipped(answer: Callable[..., Any], grads: list[Any], limit: float) -> Any:
    """The cases hold plain lists, which a card can print whole."""
    return answer([torch.tensor(grad) for grad in grads], limit)


clip = Exercise(
    title="clipping",
    reference=lambda grads, limit: updating.flawed_clip(Slips(), grads, limit),
    cases=_gradients,
    flawed=updating.flawed_clip,
    mistakes=updating.CLIP,
    observe=_clipped,
    gradients=False,
)


def _flawed_train(
    slips: Slips,
    model: nn.Module,
    batches_for: Callable[[int], Batches],
    rate_for: Callable[[int], float],
    steps: int,
) -> list[float]:
    weights, losses = list(model.parameters()), []
    m, v = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    if "one list" in slips:
        v = m
    for step in range("from 0" not in slips, steps + ("one short" not in slips)):
        losses.append(_flawed_accumulate(Slips(), model, batches_for(step)))
        grads: list[Any] = [weight.grad for weight in weights]
        if "each alone" in slips:
            grads = [updating.flawed_clip(Slips(), [grad], 1.0)[0] for grad in grads]
        elif "not clipped" not in slips:
            grads = updating.flawed_clip(Slips(), grads, 1.0)
        count = step - 1 if "adam from 0" in slips else step
        if "last step" in slips:
            count = steps
        for i, weight in enumerate(weights):
            decays = (weight.ndim == 2 or "all decay" in slips) and "no decay" not in slips
            state = weight.data, grads[i], m[i], v[i]
            new = updating.flawed_adamw(Slips(), *state, count, rate_for(step), 0.1 * decays)
            if "not written" not in slips:
                weight.data = new[0]
            if "averages lost" not in slips:
                m[i], v[i] = new[1:]
        if "never cleared" not in slips:
            model.zero_grad()
    return losses


def _run_of(losses: Sequence[Any], model: nn.Module) -> Observed:
    losses, weights = [*map(_number, losses)], [weight.detach() for weight in model.parameters()]
    listed = ", ".join(f"{loss:.3f}" for loss in losses[:5])
    words = f"the losses [{listed}], and weights of norm {_norm(weights):.4f}"
    return Observed(words, [losses, *weights])


def _trained(answer: Callable[..., Any], steps: int) -> Any:
    model, asked = _model(scale=4), []  # large weights, so that there is something to clip
    batches = [[_batch(2 + n), _batch(4, 1)] for n in range(steps + 2)]

    def batches_for(step: int) -> Batches:
        asked.append(step)
        return batches[step]

    losses = answer(model, batches_for, lambda step: 0.1 + 0.05 * step, steps)
    if 0 in asked:
        return Observed("a run that starts at step 0", "from 0")
    if not isinstance(losses, list | tuple) and not getattr(losses, "ndim", 0):
        return None if losses is None else Observed("one loss, in place of a list", "one loss")
    return _run_of(losses, model)


train = Exercise(
    title="the training loop",
    reference=lambda *args: _flawed_train(Slips(), *args),
    cases=lambda: [Case("four steps", {"steps": 4}), Case("one step", {"steps": 1})],
    flawed=_flawed_train,
    mistakes=updating.TRAIN,
    errors={
        r"leaf Variable that requires grad": "Autograd does not let you change a weight in place. "
        "Work on `weight.data`, or inside `with torch.no_grad():`.",
    },
    observe=_trained,
    gradients=False,
)


def _flawed_step(
    slips: Slips, model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches, lr: float
) -> float:
    def set_rate() -> None:
        for group in optimizer.param_groups[: 1 if "first group" in slips else None]:
            group["lr"] = lr

    loss = _flawed_accumulate(Slips(), model, batches)
    if "clamped" in slips:
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
    elif "not clipped" not in slips:
        nn.utils.clip_grad_norm_(model.parameters(), lr if "clipped to lr" in slips else 1.0)
    if not slips & {"rate not set", "rate late"}:
        set_rate()
    if "no update" not in slips:
        optimizer.step()
    if "rate late" in slips:
        set_rate()
    if "never cleared" not in slips:
        optimizer.zero_grad()
    return loss


def _weights_after(answer: Callable[..., Any], rates: list[float]) -> Any:
    """With plain descent, since AdamW would hide much of what happens to the gradient's size."""
    model = _model(scale=4)
    steps = ([_batch(2), _batch(4)], [_batch(3)], [_batch(1), _batch(2)])
    optimizer = torch.optim.SGD([{"params": [weight]} for weight in model.parameters()], lr=0.05)
    losses = [answer(model, optimizer, *step) for step in zip(steps, rates, strict=True)]
    return None if losses[0] is None else _run_of(losses, model)


step = Exercise(
    title="one step",
    reference=lambda *args: _flawed_step(Slips(), *args),
    cases=lambda: [Case("three steps", {"rates": [0.2, 0.4, 0.6]})],
    flawed=_flawed_step,
    mistakes=updating.STEP,
    observe=_weights_after,
    gradients=False,
    seconds=60,  # the first optimizer of a process imports much of PyTorch
)
