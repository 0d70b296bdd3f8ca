"""A rank saves and stops when it is asked to, and never outlives the process that started it."""

import os
import signal
import threading
import time

import psutil

from companion.run import RunFolder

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
