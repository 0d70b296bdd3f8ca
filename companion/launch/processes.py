"""What every process that we start has in common."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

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
