"""Run one rank for each device of this machine, under torchrun."""

import os
import re
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from companion.errors import TrainingFailed
from companion.files import read_json
from companion.processes import Child, apart, are_over, child_environment, loopback
from companion.run import LIVE_STATES, RunFolder
from companion.train.rank import LOST

SECONDS_TO_END = 5  # for the ranks to go by themselves, once the run is over or one has failed
SECONDS_TO_TELL = 60  # for torchrun to say which rank was killed
# torchrun's rendezvous needs libuv, and PyTorch for Windows is built without it.
TORCHRUN_WORKS = sys.platform != "win32"


def run_ranks(run: RunFolder, devices: list[torch.device]) -> None:
    """Train, and return when every rank has ended. Their output goes to `logs/torchrun.log`."""
    rank = ["-m", "companion.train", str(run.path), ",".join(map(str, devices)), str(os.getpid())]
    log = run.logs / "torchrun.log"
    # They run apart, so that Ctrl-C reaches us alone and the ranks get time to save.
    with started_ranks(rank, len(devices), log, **apart()) as processes:
        while run.read_status()["state"] in LIVE_STATES and not run.rank_errors():
            if are_over(processes):
                break
            for process in processes:
                process.find_descendants()
            time.sleep(0.25)

        messages = {read_json(report)["message"] for report in run.rank_errors()}
        deadline = time.monotonic() + (SECONDS_TO_TELL if messages == {LOST} else SECONDS_TO_END)
        while any(each.poll() is None for each in processes) and time.monotonic() < deadline:
            time.sleep(0.05)

    # A rank that is killed leaves no report, and the others' reports would only mislead.
    reporting = [read_json(report)["rank"] for report in run.rank_errors()]
    if killed := killed_rank(processes[0].output(), reporting if messages == {LOST} else None):
        for report in run.rank_errors():
            report.unlink()
        raise TrainingFailed(
            f"Rank {killed[0]} was ended by {killed[1].name}. If nobody "
            "killed it, the machine may be out of memory: lower micro_batch_size. "
            "The same command resumes."
        )
    if any(process.returncode for process in processes):
        raise TrainingFailed(f"The ranks ended with an error. See {log}.")


def killed_rank(output: str, survivors: list[int] | None) -> tuple[int, signal.Signals] | None:
    """The rank that a signal ended, and that signal, from what torchrun has printed.

    torchrun blames the first failure that it sees, which may be one of the `survivors`: the ranks
    that lived to report a lost connection. Its closing summary lists the others too.
    """
    if first := re.search(r"failed \(exitcode: -(\d+)\) local_rank: (\d+)", output):
        return int(first[2]), signal.Signals(int(first[1]))
    for rank, number in re.findall(r"local_rank: (\d+)\)\s+exitcode\s*: -(\d+)", output):
        if survivors and int(rank) not in survivors and int(number) != signal.SIGTERM:
            return int(rank), signal.Signals(int(number))
    return None


@contextmanager
def started_ranks(
    script: list[str], ranks: int, log: Path, **options: Any
) -> Iterator[list[Child]]:
    """Start `ranks` copies of a script, which meet on loopback. None outlives the `with` block.

    It yields torchrun's process or, where torchrun does not work, the ranks themselves.
    """
    shared = local_environment(ranks)
    if TORCHRUN_WORKS:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += [word.replace("$", "$$") for word in script]  # torchrun expands $local_rank
        environments = [shared]
    else:
        command = [sys.executable, *script]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "USE_LIBUV": "0"}
        environments = [shared | {"RANK": str(r), "LOCAL_RANK": str(r)} for r in range(ranks)]
    with ExitStack() as stack:
        yield [stack.enter_context(Child(command, log, each, **options)) for each in environments]


def local_environment(ranks: int) -> dict[str, str]:
    """The variables of ranks that share this machine's cores. What the user has set is kept."""
    threads = max(1, torch.get_num_threads() // ranks)
    return {"OMP_NUM_THREADS": str(threads)} | loopback() | child_environment()
