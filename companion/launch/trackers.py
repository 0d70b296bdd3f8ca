"""`report_to`: copy a run's metrics to TensorBoard, Weights & Biases or SwanLab.

Each tracker gets a process of its own, which follows `metrics.jsonl` like any other watcher. So
whatever a tracker does, the training never waits for it.

What a tracker has been given so far, so that a resumed run neither repeats a step nor skips one.

Each start of a run adds one part to the tracker's folder, with the tracker's run id in its name.
A part counts once it is closed. One that a kill cut short is made again from `metrics.jsonl`.

The process that feeds one tracker: `python -m companion.launch.trackers TRACKER RUN`.

Its standard input is a pipe from the run's owner. A line on it says that the training is over.
If the pipe closes, the owner is gone, and this process goes too.
"""

import glob
import importlib.util
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from companion.console import note, warn
from companion.errors import CompanionError, first_line, how_to_install
from companion.files import Tail, read_json, read_records, write_json
from companion.processes import apart, child_environment
from companion.recipe import Recipe, load_recipe
from companion.run import RunFolder


class Delivery:
    def __init__(self, run: RunFolder, tracker: str) -> None:
        self.folder = run.path / tracker
        self._receipt = self.folder / "sent.json"

    def read(self) -> dict[str, Any]:
        """The tracker's run `id`, the `parts` that are closed, and the last `step` in them."""
        return read_json(self._receipt)

    def begin(self, resuming: bool) -> None:
        if self._receipt.exists():
            kept = self.read()["parts"] if resuming else []
            for part in self._parts():
                if part.name not in kept:
                    shutil.rmtree(part) if part.is_dir() else part.unlink()
            if resuming:
                return
        self.folder.mkdir(exist_ok=True)
        write_json(self._receipt, {"id": secrets.token_hex(6), "step": -1, "parts": []})

    def close(self, step: int) -> None:
        parts = [part.name for part in self._parts()]
        write_json(self._receipt, self.read() | {"step": step, "parts": parts})

    def _parts(self) -> list[Path]:
        return sorted(self.folder.glob(f"*[-.]{glob.escape(self.read()['id'])}"))


SECONDS_TO_FINISH = 60  # for all the trackers together, once the training is over
SECONDS_IN_SILENCE = 5
# SwanLab asks for an older protobuf than SentencePiece needs, and works with the newer one.
INSTALL_SWANLAB = "Run: pip install swanlab, and then: pip install --upgrade protobuf"


def check_trackers(recipe: Recipe) -> None:
    """Refuse a tracker that is not installed. Importing one would take seconds, so we only look."""
    for name in recipe.report_to or []:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # no origin: a folder of logs with that name
            cure = INSTALL_SWANLAB if name == "swanlab" else how_to_install("trackers")
            raise CompanionError(f"report_to={name} needs `{name}`, which is not installed. {cure}")


@contextmanager
def reporting(run: RunFolder, recipe: Recipe) -> Iterator[None]:
    """Send the metrics while the body trains, and the rest when it ends.

    Enter it once the folder is prepared, with `metrics.jsonl` cut back to the checkpoint.
    """
    senders = []
    try:
        for name in dict.fromkeys(recipe.report_to or []):
            try:
                senders.append(_Sender(run, name))
            except (OSError, CompanionError) as error:
                warn(f"{name} could not start ({first_line(error)}). The run goes on without it.")
        try:
            yield
        except Exception:
            _finish(senders, "failed")
            raise
        _finish(senders, "ended")
    finally:
        for sender in senders:
            sender.kill()


def _finish(senders: list["_Sender"], outcome: str) -> None:
    deadline = time.monotonic() + SECONDS_TO_FINISH
    for sender in senders:
        sender.tell(outcome)
    with suppress(KeyboardInterrupt):  # this gives up on the trackers, and not on the run
        for sender in senders:
            sender.wait(deadline)


class _Sender:
    """The owner's end of one `companion.launch.trackers` process."""

    def __init__(self, run: RunFolder, name: str) -> None:
        self.name, self.log, self.killed = name, run.logs / f"{name}.log", False
        Delivery(run, name).begin(resuming=bool(read_records(run.metrics)))
        run.logs.mkdir(exist_ok=True)
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "companion.launch.trackers", name, str(run.path)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=child_environment(),
                **apart(),  # no terminal: no Ctrl-C, and nowhere to ask for a password
            )
        self.watcher = threading.Thread(target=self._warn_if_it_fails, daemon=True)
        self.watcher.start()

    def tell(self, outcome: str) -> None:
        assert self.process.stdin
        with suppress(OSError):  # it has failed, and the warning has been given
            self.process.stdin.write(f"{outcome}\n".encode())

    def wait(self, deadline: float) -> None:
        self.watcher.join(min(SECONDS_IN_SILENCE, deadline - time.monotonic()))
        if self.watcher.is_alive() and time.monotonic() < deadline:
            note(f"Sending the last metrics to {self.name}.")
            self.watcher.join(deadline - time.monotonic())

    def kill(self) -> None:
        if self.process.poll() is None:
            self.killed = True
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            self.process.kill()
            warn(
                f"{self.name} had not finished, and was ended. It may lack some steps, which are "
                f"all in metrics.jsonl. See {self.log}."
            )
        self.process.wait()
        assert self.process.stdin
        self.process.stdin.close()

    def _warn_if_it_fails(self) -> None:
        if (code := self.process.wait()) and not self.killed:
            cause = f"exit status {code}"
            with suppress(OSError, IndexError):
                if code == 1:
                    cause = self.log.read_bytes().decode(errors="replace").splitlines()[-1]
            warn(f"{self.name} failed ({cause}). The run does not need it. See {self.log}.")


PROJECT = "build-a-llama"
SECONDS_BETWEEN_READS = 1
Send = Callable[[int, dict[str, float]], None]


@contextmanager
def tensorboard(run: RunFolder, run_id: str, failed: threading.Event) -> Iterator[Send]:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def send(step: int, values: dict[str, float]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        writer.add_event(event)

    folder = str(run.path / "tensorboard")
    writer = EventFileWriter(folder, flush_secs=2, filename_suffix=f".{run_id}")
    yield send
    writer.close()


@contextmanager
def wandb(run: RunFolder, run_id: str, failed: threading.Event) -> Iterator[Send]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    tracked = wandb.init(dir=run.path, id=run_id, resume="allow", **_about(run, "WANDB"))
    yield lambda step, values: tracked.log(values, step=step, commit=True)
    tracked.finish(exit_code=int(failed.is_set()))


@contextmanager
def swanlab(run: RunFolder, run_id: str, failed: threading.Event) -> Iterator[Send]:
    import swanlab

    folder = str(run.path / "swanlab")
    tracked = swanlab.init(log_dir=folder, id=run_id, resume="allow", **_about(run, "SWANLAB"))
    yield lambda step, values: tracked.log(values, step=step)
    tracked.finish(*(("crashed", "The training failed.") if failed.is_set() else ()))


def _about(run: RunFolder, prefix: str) -> dict[str, Any]:
    """The recipe, a name and a project. The tracker's own variables have the last word on those."""
    about: dict[str, Any] = {"config": load_recipe(run.recipe).settings()}
    for key, value, variables in [
        ("name", run.path.name, ("NAME", "EXP_NAME", "EXPERIMENT_NAME")),
        ("project", PROJECT, ("PROJECT", "PROJ_NAME", "PROJECT_NAME")),
    ]:
        if not any(f"{prefix}_{variable}" in os.environ for variable in variables):
            about[key] = value
    return about


def deliver(name: str, run: RunFolder, over: threading.Event, failed: threading.Event) -> None:
    delivery, metrics = Delivery(run, name), Tail(run.metrics)
    run_id, sent = delivery.read()["id"], delivery.read()["step"]
    tracker = {"tensorboard": tensorboard, "wandb": wandb, "swanlab": swanlab}[name]
    with tracker(run, run_id, failed) as send:
        last_read = False
        while not last_read:
            last_read = over.wait(SECONDS_BETWEEN_READS)
            for record in metrics.read():
                if (step := record.pop("step")) > sent:
                    send(step, record)
                    sent = step
    delivery.close(sent)


def listen(pipe: int, over: threading.Event, failed: threading.Event) -> None:
    with suppress(OSError):
        while outcome := os.read(pipe, 64):
            if outcome.startswith(b"failed"):
                failed.set()
            over.set()
    leave(1)


def leave(code: int, last_words: str = "") -> NoReturn:
    """Go at once, and take along any process that the tracker has started."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    with suppress(OSError):
        os.write(2, last_words.encode(errors="replace"))
    os._exit(code)


def main(name: str, folder: str) -> None:
    # A scheduler may signal every process of a job, and the run still has steps to log.
    signal.signal(signal.SIGTERM, lambda *_: None)
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a prompt for a login now fails at once
    over, failed = threading.Event(), threading.Event()
    threading.Thread(target=listen, args=(pipe, over, failed), daemon=True).start()
    try:
        deliver(name, RunFolder(folder), over, failed)
    except BaseException as error:  # the owner quotes the last line in its warning
        leave(1, f"{traceback.format_exc()}\n{type(error).__name__}: {first_line(error)}\n")
    leave(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
