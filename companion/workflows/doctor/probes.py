"""What the doctor starts: `python -m companion.workflows.doctor.probes PARENT REPORT NAME ...`.

A probe yields each stage's result as soon as it has it, so that a crash loses only the rest.
The first, "imported", starts the clock.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from companion.errors import first_line
from companion.processes import die_with

Stages = Iterator[tuple[str, Any]]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M"


def survey() -> Stages:
    """The build of PyTorch, and the devices that it sees."""
    import torch

    yield (
        "imported",
        {"version": torch.__version__, "cuda": torch.version.cuda, "rocm": torch.version.hip},
    )
    from companion.device import pick_devices

    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    if not torch.cuda.is_available():
        gpus = []
    if not gpus and (torch.version.cuda or torch.version.hip):
        try:
            torch.cuda.init()  # is_available() keeps the reason to itself
        except Exception as error:
            yield "why_no_gpu", first_line(error)
    chosen = pick_devices()
    yield "kernels", torch.cuda.get_arch_list()
    yield "devices", [_describe(device, device in chosen) for device in gpus or chosen]


def _describe(device: Any, trains: bool) -> dict[str, Any]:
    import psutil
    import torch

    from companion.device import describe, gfx_target, pick_dtype

    memory, architecture = psutil.virtual_memory().total, None
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        memory, architecture = gpu.total_memory, gfx_target(device) or f"sm_{gpu.major}{gpu.minor}"
    return {
        "device": str(device),
        "name": describe(device),
        "architecture": architecture,
        "memory": memory,
        "trains": trains,
        "dtype": str(pick_dtype("auto", device)).removeprefix("torch.") if trains else None,
    }


def numbers(device: str) -> Stages:
    from companion.workflows.doctor.comparing import compare

    yield "imported", True
    yield from compare(device)


def all_reduce(meeting: str, rank: str, *devices: str) -> Stages:
    """Rank r brings r + 1, in a tensor large enough to take the path that gradients take."""
    import torch
    import torch.distributed as dist

    from companion.device import collective_library

    yield "imported", True
    me, ranks = int(rank), len(devices)
    device = torch.device(devices[me])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    library = collective_library(device)
    store = dist.FileStore(meeting, ranks)
    dist.init_process_group(library, store=store, rank=me, world_size=ranks)
    values = torch.full((2**20,), me + 1.0, device=device)
    dist.all_reduce(values)
    if wrong := int((values != ranks * (ranks + 1) / 2).sum()):
        raise ArithmeticError(f"{wrong:,} of {len(values):,} sums are wrong")
    store.set(f"done {me}", "yes")  # a rank that left early would break the others' connections
    store.wait([f"done {other}" for other in range(ranks)])
    yield "library", "rccl" if library == "nccl" and torch.version.hip else library


def deepspeed() -> Stages:
    """Importing it builds nothing: it compiles an operator when that is first used."""
    import deepspeed

    yield "imported", deepspeed.__version__


def hub() -> Stages:
    from companion.hub import SECONDS_TO_ANSWER, hub_client

    yield "imported", True
    hub_client().model_info(HUB_MODEL, timeout=SECONDS_TO_ANSWER)


def main(parent: str, report: str, name: str, *arguments: str) -> None:
    def tell(stage: str, result: Any) -> None:
        with Path(report).open("a", encoding="utf-8") as file:
            file.write(json.dumps([stage, result]) + "\n")

    die_with(int(parent))
    try:
        for stage, result in globals()[name](*arguments):
            tell(stage, result)
    except Exception as error:
        tell("error", f"{type(error).__name__}: {first_line(error)}")
        os._exit(1)
    tell("done", True)
    os._exit(0)  # a driver can hang in its clean-up too


if __name__ == "__main__":
    main(*sys.argv[1:])
