"""Run one rank for each device, under torchrun."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import torch

from companion.errors import TrainingFailed
from companion.files import read_json
from companion.processes import apart, child_environment
from companion.run import LIVE_STATES, RunFolder
from companion.train.rank import LOST

SECONDS_TO_END = 5  # for the ranks to go by themselves, once the run is over or one has failed
SECONDS_TO_TELL = 60
# torchrun's rendezvous needs libuv, and PyTorch for Windows is built without it.
TORCHRUN_WORKS = sys.platform != "win32"


def run_ranks(run: RunFolder, devices: list[torch.device]) -> None:
    """Return when they have all ended. Their output goes to `logs/torchrun.log`."""
    rank = ["-m", "companion.train", str(run.path), ",".join(map(str, devices)), str(os.getpid())]
    log = run.logs / "torchrun.log"
    with log.open("ab") as output:
        start = output.tell()
        processes = [
            psutil.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=local_environment(len(devices)) | variables,
                **apart(),  # so that Ctrl-C reaches us alone, and the ranks get time to save
            )
            for command, variables in rank_commands(rank, len(devices))
        ]
    _see_through(run, processes)

    # A rank that is killed leaves no report, and the others' reports would only mislead.
    text = log.read_bytes()[start:].decode(errors="replace")
    if killed := re.search(r"failed \(exitcode: -(\d+)\) local_rank: (\d+)", text):
        for report in run.rank_errors():
            report.unlink()
        raise TrainingFailed(
            f"Rank {killed[2]} was ended by {signal.Signals(int(killed[1])).name}. If nobody "
            "killed it, the machine may be out of memory: lower micro_batch_size. "
            "The same command resumes."
        )
    if any(process.returncode for process in processes):
        raise TrainingFailed(f"The ranks ended with an error. See {log}.")


def local_environment(ranks: int) -> dict[str, str]:
    """For ranks that share this machine's cores. What the user has set is kept."""
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks))}
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        defaults["GLOO_SOCKET_IFNAME"] = loopback
    return defaults | child_environment()


def rank_commands(script: list[str], ranks: int) -> list[tuple[list[str], dict[str, str]]]:
    """What to start, each with its variables. The ranks meet on loopback, at any free port."""
    if TORCHRUN_WORKS:
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        literal = [word.replace("$", "$$") for word in script]  # torchrun expands $local_rank
        return [([sys.executable, *torchrun, *meeting, *literal], {})]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared = place | {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "USE_LIBUV": "0"}
    return [
        ([sys.executable, *script], shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(ranks)
    ]


def _see_through(run: RunFolder, processes: list[psutil.Popen]) -> None:
    """Wait for the run to end, well or badly, and leave no process behind."""
    family: set[psutil.Process] = set(processes)
    try:
        while run.read_status()["state"] in LIVE_STATES and not run.rank_errors():
            if any(process.poll() is not None for process in processes):
                break
            with suppress(psutil.NoSuchProcess):
                for process in processes:
                    family.update(process.children(recursive=True))
            time.sleep(0.25)
        # If the ranks only miss one of their number, torchrun is about to say which, and why.
        messages = {read_json(report)["message"] for report in run.rank_errors()}
        psutil.wait_procs(processes, SECONDS_TO_TELL if messages == {LOST} else SECONDS_TO_END)
    finally:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        for process in processes:
            process.wait()
