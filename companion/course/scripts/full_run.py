"""Run `companion` commands one after another, with nobody watching.

A chain is a folder. chain.json holds its commands and what has happened to them, and logs/ holds
what each printed. `Chain(folder).start(stages)` runs this file as a process of its own.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from companion.errors import CompanionError, TrainingFailed
from companion.files import read_json, write_json
from companion.launch.progress import watching
from companion.processes import STOP_SIGNALS, apart, is_alive, start_detached
from companion.run import RunFolder

STOPPED = 130  # the exit status of a command that was asked to stop

# The `companion` command, made to end if the chain is killed: an orphan would keep the GPUs.
COMPANION = """
import sys
from companion.cli import program
from companion.processes import die_with
die_with(int(sys.argv.pop(1)))
program()
"""


class Chain:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.file, self.logs = self.folder / "chain.json", self.folder / "logs"
        self.lock, self.stop_request = self.folder / ".chain.lock", self.folder / ".chain.stop"

    def start(self, stages: dict[str, list[str]]) -> None:
        """Start or resume. If the chain is running, or has finished, leave it be."""
        stages = {name: list(map(str, command)) for name, command in stages.items()}
        self.logs.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.lock, timeout=0.5):
                before, finished = self._read(), self.finished()
                for name in finished:
                    if stages.get(name) != before["stages"][name]:
                        raise CompanionError(
                            f"The stage `{name}` in {self.folder} has already finished, with "
                            "another command. Put that back, or choose a new folder."
                        )
                if not (waiting := [name for name in stages if name not in finished]):
                    return
                write_json(self.file, before | {"stages": stages})
                self._record(waiting[0], "waiting")
                self.stop_request.unlink(missing_ok=True)
        except Timeout:
            if stages != self._read()["stages"]:
                raise CompanionError(
                    f"A chain with other commands is running in {self.folder}. Stop it first."
                ) from None
            return
        command = [sys.executable, "-m", "companion.course.scripts.full_run", str(self.folder)]
        pid = start_detached(command, self.logs / ".chain.log")
        while is_alive(pid) and not self._is_running():
            time.sleep(0.05)

    def work(self) -> None:
        """What the detached process does."""
        with suppress(Timeout), FileLock(self.lock, timeout=1):
            for name, command in self._read()["stages"].items():
                if name in self.finished():
                    continue
                if self.stop_request.exists():
                    return self._record(name, "stopped")
                self._record(name, "running")
                status = self._run(name, command)
                if status == STOPPED:
                    return self._record(name, "stopped")
                if status != 0:
                    return self._record(name, "failed", status=status)
                self._record(name, "finished")

    def _run(self, name: str, command: list[str]) -> int:
        out = Path(command[command.index("--out") + 1]) if "--out" in command else None
        run = RunFolder(out) if out and command[0] == "train" else None
        past = [event["state"] for event in self.events() if event["stage"] == name]
        if past.count("running") > 1 and "failed" not in past and not run and out and out.exists():
            return 0  # it was cut off just after it wrote its folder, which appears only when whole

        words = [sys.executable, "-c", COMPANION, str(os.getpid()), *command]
        results, notes = self.logs / f"{name}.out", self.logs / f"{name}.log"
        with results.open("wb") as stdout, notes.open("wb") as stderr:
            process = subprocess.Popen(words, stdout=stdout, stderr=stderr, **apart())
        while process.poll() is None:
            if self.stop_request.exists() and not run:
                process.kill()
                process.wait()
                return STOPPED
            if self.stop_request.exists() and run and run.exists():
                run.stop_request.touch()  # a trainer saves first
            time.sleep(0.05)
        signalled = process.returncode < 0 and self.stop_request.exists()
        return STOPPED if signalled else process.returncode

    def stop(self) -> None:
        """End the stage that is running, and start no other."""
        if self._is_running():
            self.stop_request.touch()
        while self._is_running():
            time.sleep(0.05)

    def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        """Block until the chain ends, or `until()` holds. If a stage failed, raise its error."""
        with watching("chain", "chain"):
            while self._is_running():
                if until():
                    return
                time.sleep(0.05)
        if self.state == "killed":
            raise TrainingFailed(
                f"The chain was killed during `{self.events()[-1]['stage']}`. Start it again to "
                f"resume. Its logs are in {self.logs}."
            )
        if self.state == "failed":
            last = self.events()[-1]
            log = self.logs / f"{last['stage']}.log"
            lines = "\n" + log.read_text(encoding="utf-8", errors="replace").strip()
            cause = lines.rpartition("\nError: " if "\nError: " in lines else "\n")[2]
            if last["status"] < 0:
                cause = f"Signal {-last['status']} ended it. The machine may be out of memory."
            raise TrainingFailed(f"The stage `{last['stage']}` failed. {cause}\nSee {log}.")

    @property
    def state(self) -> str:
        """One of new, running, finished, stopped, failed and killed."""
        if self._is_running():
            return "running"
        if not (events := self.events()):
            return "new"
        if events[-1]["state"] in ("stopped", "failed"):
            return events[-1]["state"]
        return "finished" if set(self.finished()) == set(self._read()["stages"]) else "killed"

    def events(self) -> list[dict[str, Any]]:
        """Each has a `stage`, its new `state`, the `time`, and the `pid` that wrote it."""
        return self._read()["events"]

    def finished(self) -> list[str]:
        return [event["stage"] for event in self.events() if event["state"] == "finished"]

    def output(self, name: str) -> str:
        """What a stage printed as its result."""
        return (self.logs / f"{name}.out").read_text(encoding="utf-8").strip()

    def _is_running(self) -> bool:
        """A file can say "running" for ever. The system frees a lock however its holder ends."""
        if not self.file.exists():
            return False
        try:
            with FileLock(self.lock, timeout=0.1):  # time enough for another watcher to let go
                return False
        except Timeout:
            return True

    def _read(self) -> dict[str, Any]:
        return read_json(self.file) if self.file.exists() else {"stages": {}, "events": []}

    def _record(self, stage: str, state: str, **more: int) -> None:
        event = {"stage": stage, "state": state, "time": time.time(), "pid": os.getpid(), **more}
        write_json(self.file, self._read() | {"events": [*self.events(), event]})


if __name__ == "__main__":
    chain = Chain(sys.argv[1])
    for number in STOP_SIGNALS:  # a shutdown or a logout sends SIGTERM before it kills
        signal.signal(number, lambda *_: chain.stop_request.touch())
    chain.work()
