"""`launch()` starts `companion train` as a process that outlives the notebook, and returns a `Run`.

A `Run` watches, waits for or stops a trainer, from any process that can see its folder.
"""

import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

from companion.console import note
from companion.errors import CompanionError, TrainingFailed
from companion.files import cache_folder, read_records
from companion.launch.progress import (
    as_html,
    follow_in_notebook,
    follow_in_terminal,
    in_notebook,
    watching,
)
from companion.launch.slurm.queue import JobWatcher
from companion.processes import is_alive, start_detached
from companion.recipe import load_recipe
from companion.recipe.reading import as_overrides, identity
from companion.recipe.schema import EMBEDDED_CORPORA
from companion.run import LIVE_STATES, RunFolder

COURSE_MODEL = r"course/\w+/(tiny(?:-sft)?)/model"  # in the cache
COURSE_LLAMA = Path(__file__).parents[1] / "course" / "mine" / "my_llama.py"


class Run:
    """`launch()` returns one. After a kernel restart, `Run(path)` finds the same run again."""

    def __init__(self, path: str | Path) -> None:
        self._folder = RunFolder(path)
        self._slurm = JobWatcher(self._folder)
        self._made_folder = False
        self._refusal: str | None = None  # kept here, since a refused run leaves no folder
        if self._folder.exists():
            self._folder.read_status()
        elif not self._folder.job():
            raise CompanionError(f"There is no run in {path}: it has no status.json.")

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def state(self) -> str:
        """One of preparing, running, finished, stopped, failed, killed and, on Slurm, queued."""
        if self._refusal:
            return "failed"
        if job := self._folder.job():
            return self._slurm.state(job)
        if self._folder.read_status()["state"] in LIVE_STATES and self._over():
            # Read again: it may have ended properly in between.
            state = self._folder.read_status()["state"]
            return "killed" if state in LIVE_STATES else state
        return self._folder.read_status()["state"]

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl` so far."""
        return read_records(self._folder.metrics)

    def samples(self) -> list[dict[str, Any]]:
        """What the model wrote at each evaluation: `step`, `prompt` and `text`."""
        return read_records(self._folder.samples)

    def follow(self) -> None:
        """Show progress until the run ends. Interrupting this leaves the run going."""
        with self._watching():
            if in_notebook():
                follow_in_notebook(self._folder, lambda: self.state, self._over)
            elif self._folder.job():
                self._follow_each_start()
            else:
                follow_in_terminal(self._folder, self._over)
        for line in dict.fromkeys(self._folder.launch_output().splitlines()):
            if line.startswith("Warning: "):
                note(line)
        self.wait()

    def wait(self, timeout: float | None = None) -> Self:
        """Block until the run ends. If it failed, raise the failing rank's own error."""
        with self._watching():
            self._until_over(timeout)
        job, state = self._folder.job(), self.state
        if job and state in ("failed", "killed"):
            raise TrainingFailed(self._slurm.why_it_failed(job))
        if state == "failed":
            error = self._folder.read_status()["error"]
            self._folder.forget_refused(self._made_folder)
            self._refusal = None if self._folder.exists() else error
            raise TrainingFailed(error)
        if state == "killed":
            raise TrainingFailed(
                f"The trainer in {self.path} was killed. If nobody did that, the machine may be "
                "out of memory: lower micro_batch_size. Launch the same recipe again to resume."
            )
        return self

    def stop(self, timeout: float | None = None) -> None:
        """Save a checkpoint and stop. Launching the same recipe again resumes."""
        if not self._over():
            self._folder.stop_request.touch()
            self._until_over(timeout, stopping=True)
            if job := self._folder.job():
                self._folder.job_stop_request(job).unlink(missing_ok=True)

    def _watching(self) -> AbstractContextManager[None]:
        if self._refusal:
            raise TrainingFailed(self._refusal)
        return watching("run", f"Run({_portable(str(self.path))!r})")

    def _follow_each_start(self) -> None:
        """A Slurm job starts a new trainer after each requeue."""
        while not self._over():
            if self.state == "queued":
                note("The job is waiting in Slurm's queue.")
            while self.state in ("queued", "preparing"):
                time.sleep(0.25)
            if self._folder.exists():
                follow_in_terminal(self._folder, lambda: self.state != "running")
            while self.state not in ("queued", *LIVE_STATES) and not self._over():
                time.sleep(0.25)  # the trainer has ended, and the job is about to

    def _over(self) -> bool:
        if self._refusal:
            return True
        if job := self._folder.job():
            return not self._slurm.is_live(job)
        try:
            return not self._folder.has_trainer()
        except OSError:  # we may read the folder but not write to it, so the status must do
            return self._folder.read_status()["state"] not in LIVE_STATES

    def _until_over(self, timeout: float | None, stopping: bool = False) -> None:
        began = time.monotonic()
        while not self._over():
            job = self._folder.job()
            if stopping and job:
                self._slurm.ask_to_stop(job)
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"The run in {self.path} is still going after {timeout} s.")
            time.sleep(0.1)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.state}>"

    def _repr_html_(self) -> str:
        return as_html(self._folder, self.state)


def launch(
    recipe: str | Path,
    *overrides: str,
    out: str | Path | None = None,
    nproc: int | None = None,
    **settings: Any,
) -> Run:
    """Start or resume a run, print its shell command, and return without waiting for it.

    If this very recipe is already training in `out`, that run is returned.

    Change the recipe as on the command line, `"model.dim=256"`, or by keyword, `steps=100` and
    `model={"dim": 256}`. `out` is `runs/` and the recipe's name unless you give it. `nproc` is
    one process for each GPU unless you give it.
    """
    overrides = (*overrides, *as_overrides(settings))
    wanted = identity(load_recipe(recipe, overrides))
    out = out or Path("runs", Path(recipe).stem)
    run = RunFolder(out)
    run.check_format()

    arguments = ["train", str(recipe), *overrides, "--out", str(out)]
    arguments += [] if nproc is None else ["--nproc", str(nproc)]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    command = join(["companion", *map(_portable, arguments)])
    if run.exists() and run.read_status().get("recipe") == wanted and run.has_trainer():
        print(command, flush=True)
        return Run(out)

    is_new = not run.path.exists()
    run.logs.mkdir(parents=True, exist_ok=True)
    run.refuse_if_live()
    print(command, flush=True)
    before = run.started()
    trainer = start_detached([sys.executable, "-m", "companion", *arguments], run.launch_log)

    # Stay until the trainer has taken the folder, so that a refusal is raised in this cell.
    while is_alive(trainer) and run.started() == before:
        time.sleep(0.05)
    output = run.launch_output()
    if run.started() == before and ("Error: " in output or not run.model.exists()):
        if not run.has_trainer():
            run.forget_refused(with_folder=is_new)
        raise CompanionError(output.removeprefix("Error: ").rpartition("\nError: ")[2].strip())
    launched = Run(out)
    launched._made_folder = is_new
    return launched


def _portable(argument: str) -> str:
    """The argument as it would work on another machine: from the lesson's folder, and by name."""
    key, equals, value = argument.partition("=")
    if not equals or not re.fullmatch(r"[\w.]+", key):  # not a setting, but it may be a path
        key, equals, value = "", "", argument
    path, here = Path(value), Path.cwd()
    if path == COURSE_LLAMA:
        value = "course:my_llama"
    elif path.is_relative_to(cache_folder()):
        model = re.fullmatch(COURSE_MODEL, path.relative_to(cache_folder()).as_posix())
        value = f"course:{model[1]}" if model else value
    elif path.is_relative_to(here.parent) and len(here.parts) > 2:  # it lies nearby
        value = os.path.relpath(path, here)
        if value.partition(":")[0] in EMBEDDED_CORPORA:  # or it would mean our corpus of that name
            value = f"./{value}"
    return key + equals + value
