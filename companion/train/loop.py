"""The training loop. Every rank runs it, whatever the objective and the backend.

It only trains. Logging, validation and checkpoints come after each step, in `recorder.py`.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from zlib import crc32

from torch import Tensor

from companion.device import seed_device
from companion.train.backends import Backend
from companion.train.objectives.next_token import NextToken


def update(backend: Backend, batches: list[Any], lr: float) -> tuple[Tensor, Tensor | None]:
    """One update of the weights, from this rank's micro-batches.

    Return this rank's share of the loss, and the gradient's norm. The norm is None if the gradient
    overflowed in float16, and the weights then stay as they were.
    """
    backend.set_learning_rate(lr)
    # Every micro-batch on every rank divides by the same count, so the losses add up to a mean.
    targets = backend.count(sum(batch.count for batch in batches))
    losses = []
    for batch in backend.accumulating(batches):
        with backend.autocast():
            loss = backend.forward(batch) / targets  # 1. forward
        backend.scale(loss).backward()  # 2. backward
        losses.append(loss.detach())

    grad_norm = backend.clip_grad_norm()  # 3. clip
    if grad_norm is not None:
        for optimizer in backend.optimizers:
            optimizer.step()  # 4. step
    backend.zero_grad()
    return sum(losses[1:], losses[0]), grad_norm


@dataclass(frozen=True)
class Step:
    """What one step did, over all the ranks."""

    number: int
    loss: float
    lr: float
    grad_norm: float | None
    tokens: float
    seconds: float
    waited: float = 0.0  # of those seconds, how many went on waiting for data


def train(
    objective: NextToken, backend: Backend, steps: range, rate: Callable[[int], float], seed: int
) -> Iterator[Step]:
    """Take these steps, and yield each when it is done. `rate` gives a step's learning rate.

    A step's rows, dropout and learning rate all follow from its number. So the weights and the
    optimizer's state are all that a run needs in order to resume exactly.
    """
    rank, world_size = backend.rank, backend.world_size
    coming = prefetched(lambda step: objective.train_batches(step, rank, world_size), steps)
    for step in steps:
        seed_device(backend.device, crc32(f"{seed} {step} {rank}".encode()))
        began = time.perf_counter()
        batches = next(coming)
        waited = time.perf_counter() - began
        batches = [objective.roll_out(batch) for batch in batches]

        lr = rate(step)
        loss, grad_norm = update(backend, batches, lr)
        for _ in range(objective.updates - 1):  # GRPO can learn from its replies more than once
            _, grad_norm = update(backend, batches, lr)

        # A GPU now has the whole step in its queue, and only here does Python wait for it.
        tokens = sum(batch.tokens for batch in batches)
        mean_loss, all_tokens, mean_wait = backend.sum(loss, tokens, waited / world_size)
        norm = None if grad_norm is None else float(grad_norm)
        yield Step(step, mean_loss, lr, norm, all_tokens, time.perf_counter() - began, mean_wait)


def prefetched(fetch: Callable[[int], list[Any]], steps: range) -> Iterator[list[Any]]:
    """`fetch(step)` for each step in turn. Another thread fetches one step ahead."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        coming = thread.submit(fetch, steps[0])
        for step in steps[1:]:
            ready, coming = coming, thread.submit(fetch, step)
            yield ready.result()
        yield coming.result()
