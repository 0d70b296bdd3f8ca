"""The training loop. Every rank runs it, whatever the objective and the backend.

Read the next step's rows while this step is computed.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from zlib import crc32

from companion.device import seed_device
from companion.recipe import Recipe
from companion.train.backends import Single
from companion.train.objectives import Objective
from companion.train.optimizers import due, learning_rate
from companion.train.recorder import Recorder

NOTABLE_WAIT = 0.2  # the share of the time spent fetching batches that is worth a mention


def train(
    recipe: Recipe,
    objective: Objective,
    backend: Single,
    recorder: Recorder,
    start: int,
    steps: int,
    asked_to_stop: Callable[[], bool],
) -> None:
    """Take steps `start + 1` to `steps`.

    A step's rows, dropout and learning rate all follow from its number. So the weights and the
    optimizer's state are all that a run needs in order to resume exactly.
    """
    rank, world_size = backend.rank, backend.world_size

    def validate(step: int) -> dict[str, float]:
        measured = {}
        with backend.validating():
            if batches := objective.val_batches(rank, world_size):
                measured["val_loss"] = backend.evaluate(batches)
                measured |= backend.measurements("val_")
                recorder.stop_unless_finite("validation loss", measured["val_loss"], step)
            if step == steps and (batches := objective.test_batches(rank, world_size)):
                measured["test_loss"] = backend.evaluate(batches)
                measured |= backend.measurements("test_")
            recorder.sample(step, backend, objective.sample)
        return measured

    if start == 0 and recipe.eval_every:
        recorder.log(0, validate(0))

    tokens, seconds, waited = 0.0, 0.0, 0.0  # since the last logged step
    to_go = range(start + 1, steps + 1)
    coming = prefetched(lambda step: objective.train_batches(step, rank, world_size), to_go)
    for step in to_go:
        seed_device(backend.device, crc32(f"{recipe.seed} {step} {rank}".encode()))
        began = time.perf_counter()
        lr = learning_rate(recipe, step, steps)

        batches = next(coming)
        wait = (time.perf_counter() - began) / world_size
        batches = [objective.roll_out(batch) for batch in batches]

        # Count the targets first: every micro-batch on every rank divides by the same number.
        targets = backend.count(sum(batch.count for batch in batches))
        losses = []
        for _ in range(objective.updates):
            share = backend.backward(batches, targets)
            norm = backend.update(lr)
            # A GPU now has the whole step in its queue, and only here does Python wait for it.
            # The ranks must agree on whether to stop, or those that went on would wait for ever.
            loss, inputs, waiting, stopping = backend.sum(
                share, sum(batch.tokens for batch in batches), wait, asked_to_stop()
            )
            grad_norm = None if norm is None else float(norm)
            recorder.stop_unless_finite("loss", loss, step)
            recorder.stop_unless_finite("gradient", grad_norm or 0.0, step)
            losses.append(loss)
        measured = {"loss": losses[0], "lr": lr, "grad_norm": grad_norm} | backend.measurements()
        tokens, waited = tokens + inputs, waited + waiting
        seconds += time.perf_counter() - began

        validation = validate(step) if due(recipe.eval_every, step, steps) else {}
        if validation or step == 1 or due(recipe.log_every, step, steps):
            speed: dict[str, float] = {"tokens_per_s": round(tokens / seconds)}
            if waited > NOTABLE_WAIT * seconds:
                speed["data_wait"] = waited / seconds
            recorder.log(step, measured | speed | validation)
            tokens, seconds, waited = 0.0, 0.0, 0.0

        if stopping or step == steps or due(recipe.save_every, step, steps):
            recorder.checkpoint(step, backend)
        if stopping and step < steps:
            return recorder.stopped()

    recorder.finished(backend)


Batches = TypeVar("Batches")


def prefetched(fetch: Callable[[int], Batches], steps: range) -> Iterator[Batches]:
    """`fetch(step)` for each step in turn. An error is raised at the step that it belongs to."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        coming = thread.submit(fetch, steps[0])
        for step in steps[1:]:
            ready, coming = coming, thread.submit(fetch, step)
            yield ready.result()
        yield coming.result()
