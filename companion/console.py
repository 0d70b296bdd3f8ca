"""Notes and progress bars. They go to standard error, which leaves standard output to results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 10


def note(message: str) -> None:
    # Ctrl-C also ends the `tee` that reads this, and the run still has to save.
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    note(f"Warning: {message}")


@contextmanager
def progress(
    title: str, total: float | None, least_gain: float = 0
) -> Iterator[Callable[[float, str], None]]:
    """Yield `update(done, detail)`: a bar in a terminal, and an occasional line in a log.

    Between two lines, `done` grows by at least `least_gain`.
    """
    if not sys.stderr.isatty():
        last, last_done = time.monotonic(), 0.0

        def log(done: float, detail: str) -> None:
            nonlocal last, last_done
            if time.monotonic() - last >= SECONDS_BETWEEN_LINES and done >= last_done + least_gain:
                last, last_done = time.monotonic(), done
                note(f"{title}: {done / total:.0%}, {detail}" if total else f"{title}: {detail}")

        yield log
        return

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    console = Console(stderr=True, force_jupyter=False)
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, detail="")
        yield lambda done, detail: bar.update(task, completed=done, detail=detail)
