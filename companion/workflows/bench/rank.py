"""What `bench` starts for each device: `python -m companion.workflows.bench.rank FOLDER`.

It reads `order.json` there, and leaves what it measured, or its error, in `RANK.json`.
"""

import os
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from companion.device import collective_library, take_device
from companion.errors import CompanionError, first_line
from companion.files import read_json, write_json
from companion.recipe import Recipe
from companion.startup import clean_exit
from companion.train.lifeline import die_with
from companion.train.tuned.compiling import compiles
from companion.workflows.bench.meters import matmul_rate, peak_memory, seconds
from companion.workflows.bench.steps import Steps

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
    backend.close()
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
