"""Run a lesson in a fresh kernel and an empty folder, with its progress in the terminal."""

import html
import logging
import re
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode

from companion.console import note, progress
from companion.course.book import lesson
from companion.course.book.kernel import SECONDS_PER_CELL, own_kernel
from tools.outputs import Outputs, Result, package_digest
from tools.project import Project


def refresh(project: Project, name: str, outputs: Outputs) -> str | None:
    """Run a lesson unless its outputs are up to date. Return its error, if it has one."""
    folder = outputs.work_folder(name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        notebook = lesson.reader_copy(lesson.read(project.notebook(name)), project.repository())
        package = package_digest(project.root)
        if outputs.up_to_date(name, notebook, package):
            return None
        note(f"Running {name}.ipynb: {lesson.title(notebook)}")
        started = time.monotonic()
        outputs.file(name).unlink(missing_ok=True)  # it describes the folder that goes now
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        error = execute(notebook, folder)
        outputs.save(name, Result.of(notebook, package, error, folder))
    seconds = time.monotonic() - started
    note(f"{name}.ipynb failed. {error}" if error else f"Finished in {seconds:.0f} s.")
    return error


def execute(notebook: NotebookNode, folder: Path) -> str | None:
    """Fill in the notebook's outputs, as far as its first error."""
    client = _Client(notebook, kernel_name="python3", timeout=SECONDS_PER_CELL)
    client.log = logging.Logger(__name__, logging.CRITICAL)  # it logs what it also raises
    # The kernel's own log would break up the progress bar. A cell's output is not in it.
    with (
        (folder.parent / f"{folder.name}.log").open("wb") as log,
        own_kernel(),
        client.setup_kernel(cwd=str(folder), stdout=log, stderr=log),
        _leaving_nothing_behind(client),
        progress("Lesson", len(notebook.cells), least_gain=0.25) as update,
    ):
        return _run_cells(client, update)


class _Client(NotebookClient):
    """Passes on each display that a cell redraws: that is how training reports."""

    on_redraw: Callable[[dict[str, str]], None]

    def process_message(self, msg: dict[str, Any], cell: NotebookNode, cell_index: int) -> Any:
        if msg["msg_type"] == "update_display_data":
            self.on_redraw(msg["content"]["data"])
        return super().process_message(msg, cell, cell_index)


def _run_cells(client: _Client, update: Callable[[float, str], None]) -> str | None:
    done, section = 0, ""

    def on_redraw(display: dict[str, str]) -> None:
        share, text = progress_in(display)
        update(done + share, text or section)

    client.on_redraw = on_redraw
    for done, cell in enumerate(client.nb.cells):
        section = next((heading[2] for heading in reversed(lesson.headings(cell))), section)
        update(done, section)
        try:
            client.execute_cell(cell, done)
        except CellExecutionError as error:
            return f"Cell {done + 1} raised {error.ename}: {error.evalue}"
        except CellTimeoutError:
            return f"Cell {done + 1} was still running after {client.timeout} seconds."
        except DeadKernelError:
            return f"Python died in cell {done + 1}. The usual cause is too little memory."
    update(len(client.nb.cells), "")
    return None


def progress_in(display: dict[str, str]) -> tuple[float, str]:
    """How far along a display's progress bar is, if it has one, and one line that describes it."""
    markup, text = display.get("text/html", ""), display.get("text/plain", "")
    if not text or text.startswith("<"):  # only an object's repr
        words = re.sub(r"<(style|svg)\b.*?</\1>|<[^>]*>", " ", markup, flags=re.DOTALL)
        text = html.unescape(words)
    text = " ".join(text.split())[:60]
    if bar := re.search(r'<progress value="(\d+)" max="([1-9]\d*)"', markup):
        return int(bar[1]) / int(bar[2]), f"{text} ({bar[1]} of {bar[2]})"
    return 0, text


@contextmanager
def _leaving_nothing_behind(client: NotebookClient) -> Iterator[None]:
    """End what the lesson started: `launch()` detaches its trainer from the kernel.

    Ctrl-C ends the kernel too, and is raised only once nbclient has noticed. Raised at once, it
    would abandon nbclient's tasks, and each would print a traceback.
    """
    assert client.km is not None
    kernel = psutil.Process(vars(client.km.provisioner)["pid"])
    interrupted = False

    def kill(with_kernel: bool) -> None:
        with suppress(psutil.NoSuchProcess):
            children = kernel.children(recursive=True)
            for process in [kernel, *children] if with_kernel else children:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        kill(with_kernel=True)

    handlers = {kind: signal.signal(kind, interrupt) for kind in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        kill(with_kernel=False)
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
    if interrupted:
        raise KeyboardInterrupt
