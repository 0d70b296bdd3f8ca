"""Time, memory, and the rate at which a device can multiply matrices.

The trainer's own loop, objective and backend, on random tokens and with nothing saved.

What `bench` starts for each device: `python -m companion.workflows.stopwatch FOLDER`.

It reads `order.json` there, and leaves what it measured, or its error, in `RANK.json`.
"""

import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from companion.data.batches import Row
from companion.device import collective_library, take_device
from companion.errors import CompanionError, first_line
from companion.files import read_json, write_json
from companion.processes import clean_exit, die_with
from companion.recipe import Recipe
from companion.tokenizer import load_tokenizer
from companion.train.backends.ddp import leave_group
from companion.train.loop import train
from companion.train.objectives.next_token import NextToken
from companion.train.rank import make_backend
from companion.train.starting_model import adapt, new_model
from companion.train.tuned import compiles

SIDES = (256, 512, 1024, 2048, 4096, 8192)
SECONDS_FOR_EACH_SIDE = 0.2


def now(device: torch.device) -> float:
    """A GPU is still working when Python moves on, so wait for it before reading the clock."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device) -> float:
    began = now(device)
    work()
    return now(device) - began


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second in a product of square matrices, of the size at which that is highest."""
    best = 0.0
    for side in SIDES:
        a, b, out = torch.randn(3, side, side, device=device, dtype=dtype)
        product = partial(torch.mm, a, b, out=out)
        times = [seconds(product, device) for _ in range(3)]
        while sum(times) < SECONDS_FOR_EACH_SIDE:
            times.append(seconds(product, device))
        best = max(best, 2 * side**3 / statistics.median(times))
        if 8 * min(times) > 2 * SECONDS_FOR_EACH_SIDE:  # the next size is eight times the work
            break
    return best


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has had in use: resident, or on a GPU allocated."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # it keeps no peak, but seldom gives memory back
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    with suppress(OSError):  # on Linux, `ru_maxrss` starts from the peak of the parent
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return 1024 * int(found[1])
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


ROWS = 2**16
# None of these changes what a step costs.
STEADY = {"lr": 1e-4, "min_lr": 0.0, "warmup": 0.0, "schedule": "constant", "eval_every": 0}


class Steps:
    """A run that goes on for as long as it is asked to. `ranks` is None for a plain process."""

    def __init__(self, recipe: Recipe, device: torch.device, ranks: int | None = None) -> None:
        take_device(device)
        self.recipe, self.taken = recipe.model_copy(update=STEADY), 0
        tokenizer: Any = load_tokenizer(recipe.tokenizer) if recipe.tokenizer else None
        model = new_model(self.recipe, tokenizer)
        self.config = model.config
        self.parameters = sum(weight.numel() for weight in model.parameters())
        adapt(model, self.recipe)
        rows = RandomRows(self.config.vocab_size, recipe.seq_len)
        objective = NextToken(model, tokenizer, rows, None, self.recipe)
        self.backend = make_backend(
            recipe.backend_for(ranks) if ranks else "single", objective, device
        )

    def take(self, count: int) -> None:
        """The loop reads each step's loss, so a GPU has finished by the time that this returns."""
        start, self.taken = self.taken, self.taken + count
        steps = range(start + 1, self.taken + 1)
        list(train(self.backend.objective, self.backend, steps, lambda _: self.recipe.lr, 0))


class RandomRows:
    def __init__(self, vocab_size: int, length: int) -> None:
        self.tokens = np.random.RandomState(0).randint(vocab_size, size=ROWS + length)
        self.length = length

    def __len__(self) -> int:
        return ROWS

    def row(self, index: int, epoch: int = 0) -> Row:
        tokens = self.tokens[index : index + self.length + 1]
        return tokens[:-1], tokens[1:]

    def first_prompt(self) -> list[int]:
        return []


ROUNDS = 3
MOST_STEPS = 1000  # in a round
REDUCED_BYTES = {"cpu": 2**25, "cuda": 2**28}  # so many that latency hardly counts


def measure(order: dict[str, Any], folder: Path, rank: int) -> dict[str, Any]:
    recipe, ranks = Recipe(**order["recipe"]), len(order["devices"])
    device = torch.device(order["devices"][rank])
    take_device(device)
    if grouped := recipe.backend_for(ranks) != "single":
        library = collective_library(device)
        meeting = dist.FileStore(str(folder / "meeting"), ranks)
        dist.init_process_group(library, store=meeting, rank=rank, world_size=ranks)
    steps = Steps(recipe, device, ranks if grouped else None)
    backend = steps.backend

    # The first steps compile, pick kernels and ask for memory. The ranks must agree on a count.
    steps.take(1 if device.type == "cpu" else 4)
    one_step = backend.sum(seconds(partial(steps.take, 1), device))[0] / ranks
    count = min(max(1, round(order["seconds"] / ROUNDS / one_step)), MOST_STEPS)
    rounds = [seconds(partial(steps.take, count), device) / count for _ in range(ROUNDS)]

    measured = {
        "step_seconds": rounds,
        "steps": count * ROUNDS,
        "peak_memory": peak_memory(device),  # before the matrices below add to it
        "parameters": steps.parameters,
        "backend": backend.name,
        "compiled": compiles(recipe, device),
        "threads": torch.get_num_threads(),
    }
    if ranks > 1:
        measured["all_reduce"] = all_reduce(device, ranks)
    else:
        measured["matmul_rate"] = matmul_rate(device, backend.dtype)
    if grouped:
        leave_group(backend)
    return measured


def all_reduce(device: torch.device, ranks: int) -> dict[str, Any]:
    """In a ring each rank sends 2(N − 1)/N times the tensor. That over the time is `bus`."""
    values = torch.zeros(REDUCED_BYTES[device.type] // 4, device=device)
    times = [seconds(partial(dist.all_reduce, values), device) for _ in range(12)]
    taken = statistics.median(times[2:])
    return {
        "library": str(dist.get_backend()),
        "bytes": values.nbytes,
        "seconds": taken,
        "bus_bytes_per_s": 2 * (ranks - 1) / ranks * values.nbytes / taken,
    }


def main(folder: Path, rank: int) -> None:
    order, report = read_json(folder / "order.json"), folder / f"{rank}.json"
    die_with(order["parent"])
    try:
        write_json(report, measure(order, folder, rank))
    except Exception as error:
        ours = isinstance(error, CompanionError)
        message = str(error) if ours else f"{type(error).__name__}: {first_line(error)}"
        write_json(report, {"error": message})
        raise


if __name__ == "__main__":
    with clean_exit():
        main(Path(sys.argv[1]), int(os.environ["RANK"]))
