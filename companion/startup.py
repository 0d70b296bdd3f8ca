"""How a process of ours starts and ends, where Python's and PyTorch's own ways do harm."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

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
