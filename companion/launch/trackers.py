"""`report_to`: copy a run's metrics to TensorBoard, Weights & Biases or SwanLab.

Each tracker gets a process of its own, which follows `metrics.jsonl` like any other watcher. So
whatever a tracker does, the training never waits for it.
"""

import importlib.util
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from companion.console import note, warn
from companion.errors import CompanionError, first_line, how_to_install
from companion.jsonl import read_records
from companion.launch.delivery import Delivery
from companion.launch.processes import apart, child_environment
from companion.recipe import Recipe
from companion.run import RunFolder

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
    """The owner's end of one `companion.launch.sending` process."""

    def __init__(self, run: RunFolder, name: str) -> None:
        self.name, self.log, self.killed = name, run.logs / f"{name}.log", False
        Delivery(run, name).begin(resuming=bool(read_records(run.metrics)))
        run.logs.mkdir(exist_ok=True)
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "companion.launch.sending", name, str(run.path)],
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
