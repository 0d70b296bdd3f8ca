"""`companion train` as one of the ranks that torchrun, deepspeed or accelerate started.

Rank 0 owns the run folder, as the command always does. The others wait until it is prepared.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from companion.console import note
from companion.device import check_distributed, working_devices
from companion.errors import CompanionError, TrainingFailed
from companion.launch.foreground import first_failure, own_run
from companion.launch.resume import check_folder
from companion.processes import die_with, is_alive, stop_on_signals
from companion.recipe import Recipe
from companion.run import RunFolder
from companion.train.rank import run_rank

SECONDS_TO_NOTICE = 10  # for rank 0 to report another rank's failure in the ordinary way


def is_rank(nproc: int | None) -> bool:
    """Did a launcher start this process? A lone process may still start ranks of its own."""
    if "LOCAL_RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return False
    world_size = int(os.environ["WORLD_SIZE"])
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if world_size == 1:
        return not missing and nproc is None
    if missing:
        raise CompanionError(
            f"WORLD_SIZE is {world_size}, but with no {' or '.join(missing)} the processes would "
            "train unconnected copies. Start them with torchrun, or unset WORLD_SIZE and use "
            "--nproc."
        )
    if nproc not in (None, world_size):
        raise CompanionError(f"The launcher started {world_size} processes, so leave --nproc out.")
    return True


def train_as_rank(recipe: Recipe, out: str | Path) -> str | None:
    """Rank 0 returns the run's last state, and the others None."""
    check_distributed("Training under a launcher")
    launcher = os.getppid()
    die_with(launcher)
    run = RunFolder(out)
    store, rank, world_size = next(dist.rendezvous("env://"))
    ready = f"companion/ready/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    _check_launcher(recipe)
    devices = [_own_device(recipe)] * world_size

    if rank:
        if _wait_for(store, ready) == b"yes":
            stop_on_signals(run)
            _train_beside_rank_0(run, devices, rank)
        return None

    def train() -> None:
        store.set(ready, "yes")
        threading.Thread(target=_end_if_another_fails, args=(run,), daemon=True).start()
        try:
            run_rank(run, devices, 0)
        except Exception:
            if not is_alive(launcher):  # another rank saw that first and left: the run was killed
                os._exit(1)
            raise

    try:
        check_folder(run)
        return own_run(run, recipe, devices, train)
    finally:
        store.compare_set(ready, "", "no")


def _check_launcher(recipe: Recipe) -> None:
    """Refuse an accelerate file that asks for an engine which the run would not use."""
    for engine in ("deepspeed", "fsdp"):
        asked = os.environ.get(f"ACCELERATE_USE_{engine.upper()}", "").lower() == "true"
        if asked and recipe.trainer == "companion" and recipe.backend_for(1) != engine:
            raise CompanionError(
                f"accelerate's file asks for {engine}, and only trainer=transformers reads that "
                f"file. Add trainer=transformers, or backend={engine}."
            )


def _own_device(recipe: Recipe) -> torch.device:
    """The launcher has counted on the GPUs, so one that fails is an error, even with `auto`."""
    wanted = "cuda" if recipe.devices == "auto" and torch.cuda.is_available() else recipe.devices
    found, local_rank = working_devices(wanted), int(os.environ["LOCAL_RANK"])
    if found[0].type == "cpu":
        return found[0]
    if local_rank >= len(found):
        raise CompanionError(
            f"The launcher started more processes on this machine than its {len(found)} GPUs. "
            "Start fewer, or add devices=cpu."
        )
    return found[local_rank]


def _wait_for(store: "dist.Store", key: str) -> bytes | None:
    """The key's value, once rank 0 sets it. There is no time limit: packing can take hours."""
    with suppress(dist.DistError):  # the store may end with rank 0, which has said why
        while not store.check([key]):
            time.sleep(0.1)
        return store.get(key)
    return None


def _train_beside_rank_0(run: RunFolder, devices: list[torch.device], rank: int) -> None:
    try:
        run_rank(run, devices, rank)
    except Exception as error:
        raise first_failure(run) or TrainingFailed(f"Rank {rank}: {error}") from error


def _end_if_another_fails(run: RunFolder) -> None:
    """Record a rank's failure and exit. NCCL would wait half an hour for the rank that has gone."""
    while not run.rank_errors():
        time.sleep(1)
    time.sleep(SECONDS_TO_NOTICE)
    error = first_failure(run)
    run.write_status(state="failed", error=str(error))
    note(f"Error: {error}")
    os._exit(1)
