"""How a process of ours starts and ends, where Python's and PyTorch's own ways do harm.

What every process that we start has in common.

A rank saves and stops when it is asked to, and never outlives the process that started it.
"""

import atexit
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from companion.run import RunFolder

SPINS = 2000


def share_the_cores() -> None:
    """Call it before PyTorch is imported, which is when this setting is read.

    One of PyTorch's threads that is out of work spins for milliseconds before it sleeps. If
    another program is busy, the spinning thread holds the very core that its partner needs. A
    short spin still bridges the gap between two operations.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))


def import_torch() -> None:
    """It makes some hundred thousand objects that last as long as the process. Python would search
    them for garbage again and again, which takes about a second."""
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        import torch  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def clean_exit() -> Iterator[None]:
    """Put this around a whole program, so that its exit status is the one that it chose.

    Python's last act is to take itself apart, and from then on it ends any thread that asks for
    the GIL. That aborts the process if the thread is a C++ library's. gloo's and Arrow's threads
    do ask, to free the last tensor or buffer that they handled, and nothing can wait for them.
    So we let Python join its threads and run the exit handlers, and leave before that last act.
    """
    status = 1

    def leave() -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):  # its reader has gone, or it is closed
                stream.flush()
        os._exit(status)

    atexit.register(leave)  # handlers run newest first, so the program's own come before it
    try:
        yield
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        raise


# Starts a command, prints its process id, and exits.
GO_BETWEEN = """
import subprocess, sys
print(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid)
"""


def child_environment() -> dict[str, str]:
    """Logs are UTF-8 and unbuffered, and a `companion` in the working folder is not imported."""
    return {
        **os.environ,
        "PYTHONIOENCODING": "utf-8",
        "PYTHONUNBUFFERED": "1",
        "PYTHONSAFEPATH": "1",
    }


def apart() -> dict[str, Any]:
    """Arguments for Popen that keep a process out of reach of this terminal's signals."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    return {"start_new_session": True}


def start_detached(command: list[str], log: Path) -> int:
    """Start a process that is not our child: on Windows a kernel ends those when it restarts."""
    with log.open("wb") as output:
        pid = subprocess.check_output(
            [sys.executable, "-c", GO_BETWEEN, *command],
            stdin=subprocess.DEVNULL,
            stderr=output,
            env=child_environment(),
            **apart(),
        )
    return int(pid)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


# SIGUSR1 is the usual warning that a cluster's time limit is near. Windows does not have it.
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


def die_with(pid: int) -> None:
    """A parent that gets SIGKILL cannot end its ranks, so each rank watches for that itself."""

    def watch() -> None:
        try:
            parent = psutil.Process(pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def has_ended(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def stop_on_signals(run: RunFolder) -> None:
    """A scheduler may signal every process of a job, and not only the first."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: run.stop_request.touch())
