"""Run each notebook's steps in a process of its own, and turn what happens into marks.

Importing PyTorch takes longer than most lessons' checks. So one process imports it, and each
notebook gets a fresh fork of that one. Windows cannot fork, and starts a new Python every time.
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

import psutil

from companion.course.grading import Notebook, Result, best, exercises_by_lesson, result

MOST_MEMORY = 3 * 2**30  # bytes, for one notebook
MOST_STOPS = 3  # of one notebook, before the rest of it is given up
PRELOADED = ["companion.course.grading.worker", "companion.course.mine.showing"]
# PyTorch takes seconds to import these when a check first needs them, as an optimizer does.
SOMETIMES_NEEDED = ["torch._dynamo", "torch.fx.experimental.symbolic_shapes"]

_context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_starting_or_ending = threading.Lock()  # `multiprocessing` cannot do both at once


def mark(notebooks: list[Notebook], seconds: float) -> Iterator[Notebook]:
    """Fill in the notebooks' results, several students at a time. Yield each when it is done."""
    by_student = defaultdict(list)
    lessons = ["", *exercises_by_lesson()]
    for notebook in sorted(notebooks, key=lambda each: lessons.index(each.lesson)):
        by_student[notebook.student].append(notebook)
    ours = [name for name in sys.modules if name.startswith("companion.")]
    shared = SOMETIMES_NEEDED if len(notebooks) > 1 else []
    multiprocessing.set_forkserver_preload([*ours, *PRELOADED, *shared])
    # A new Python must not take a student's `random.py`, in the working folder, for its own.
    os.environ["PYTHONSAFEPATH"] = "1"

    cancelled = threading.Event()
    with ThreadPoolExecutor(_workers()) as pool:
        try:
            jobs = [
                pool.submit(_mark_student, own, seconds, cancelled) for own in by_student.values()
            ]
            for job in as_completed(jobs):
                yield from job.result()
        finally:
            cancelled.set()


def _workers() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(cores, psutil.virtual_memory().total // MOST_MEMORY))


def _mark_student(
    own: list[Notebook], seconds: float, cancelled: threading.Event
) -> list[Notebook]:
    """In the course's order, so that a lesson finds the parts that the earlier ones have kept."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        for notebook in own:
            if notebook.steps and not cancelled.is_set():
                try:
                    _mark_notebook(notebook, Path(work), seconds, cancelled)
                except (Stopped, OSError, RecursionError) as error:  # no fault of any one answer
                    notebook.results, notebook.problem = {}, f"It could not be run: {error}."
    return own


def _mark_notebook(
    notebook: Notebook, work: Path, seconds: float, cancelled: threading.Event
) -> None:
    """A step that ends its process, or has to be stopped, is left out of the next attempt."""
    heard: dict[int, list[Result]] = defaultdict(list)
    errors: dict[int, str] = {}
    stopped: dict[int, str] = {}
    while len(stopped) < MOST_STOPS:
        running = -1  # no step has begun
        try:
            with _started(notebook, set(stopped), work) as (process, pipe):
                for kind, value in _messages(process, pipe, seconds, cancelled):
                    if kind == "step":
                        running = value
                    elif kind == "error":
                        errors[running] = value
                    else:
                        heard[running].append(value)
            break
        except Stopped as reason:
            if running < 0 or cancelled.is_set():
                raise
            if running in stopped:  # it did not even run, so leaving it out cannot help
                break
            stopped[running] = str(reason)

    stories = {n: f"Cell {notebook.steps[n].cell} {how}." for n, how in (errors | stopped).items()}
    notebook.problem = " ".join(stories[number] for number in stopped)
    _fill_in(notebook, heard, stories)


def _fill_in(notebook: Notebook, heard: dict[int, list[Result]], stories: dict[int, str]) -> None:
    """`heard` is what each step's checks said, and `stories` what went wrong with a step."""
    found = defaultdict(list)
    for number, step in notebook.steps.items():
        # Another check that went wrong is no cause, since the course's version took its place.
        broken = sorted(
            n for n in step.needs & stories.keys() if not notebook.steps[n].statement.checks
        )
        # The answer's own cell is the likeliest cause, and then the check's.
        causes = [n for n in broken if n in step.reads_from]
        if number in stories:
            causes.append(number)
        for name in step.statement.checks:
            said = [each for each in heard[number] if each["exercise"] == name]
            never_ran = result(name, "failed", f"The check never ran. {notebook.problem}".strip())
            outcome = best(said) if said else never_ran
            if outcome["status"] != "passed" and causes:
                outcome = result(name, "failed", stories[causes[0]])
            elif outcome["status"] == "failed" and broken:
                outcome = result(name, "failed", f"{stories[broken[0]]}\n{outcome['diagnosis']}")
            found[name].append(outcome)
    notebook.results |= {name: best(found[name]) for name in notebook.results if name in found}


class Stopped(Exception):
    """Its message completes "Cell 7 ..."."""


@contextmanager
def _started(notebook: Notebook, skipped: set[int], work: Path) -> Iterator[tuple[Any, Any]]:
    """A process at work on the notebook, and the pipe from it. Nothing that it starts lives on."""
    pipe, its_end = _context.Pipe(duplex=False)
    with pipe, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folders = notebook.path.absolute().parent, Path(scratch), work
        arguments = notebook.steps, skipped, *folders, its_end, os.getpid()
        process = _context.Process(target=_run_steps, args=arguments)
        with _starting_or_ending, its_end:
            process.start()
        try:
            yield process, pipe
        finally:
            with _starting_or_ending:
                if sys.platform != "win32":
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
                process.close()


def _run_steps(*arguments: Any) -> None:
    from companion.course.grading.worker import run_steps  # so that only the forks need PyTorch

    run_steps(*arguments)


def _messages(process: Any, pipe: Any, seconds: float, cancelled: threading.Event) -> Iterator[Any]:
    """What the process says, until it has finished. Raises `Stopped` if it never does."""
    deadline = float("inf")  # the clock starts with the first step
    while not cancelled.is_set():
        if pipe.poll(0.1):
            try:
                kind, value = json.loads(pipe.recv_bytes())
            except (EOFError, OSError):
                raise Stopped(f"crashed Python{_how_it_ended(process)}") from None
            if kind == "done":
                return
            if kind == "step":
                deadline = monotonic() + seconds
            yield kind, value
        if monotonic() > deadline:
            raise Stopped(f"ran past the time limit of {seconds:g} s")
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(process.pid).memory_info().rss > MOST_MEMORY:
                raise Stopped(f"took more than {MOST_MEMORY / 2**30:.2g} GB of memory")
    raise Stopped("was cancelled")


def _how_it_ended(process: Any) -> str:
    with _starting_or_ending:
        process.join(5)
        status = process.exitcode
    if status is None:
        return ""
    return f" ({signal.strsignal(-status)})" if status < 0 else f" (exit status {status})"
