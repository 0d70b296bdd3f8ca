"""Run probes in processes of their own, so that a crash or a hang is only a result."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from companion.processes import child_environment

SECONDS_TO_IMPORT = 300  # a GPU build of PyTorch is gigabytes, perhaps on a network drive
COMPLAINT = re.compile(r"error|\bfault|NCCL WARN", re.IGNORECASE)


@dataclass
class Outcome:
    results: dict[str, Any] = field(default_factory=dict)  # of the stages that it got through
    failure: str = ""  # why it got no further
    hung: bool = False


def probe(name: str, *arguments: str, seconds: float) -> Outcome:
    """`name` is a function in `probes.py`. Each of its stages may take `seconds`."""
    return probe_together(name, [list(arguments)], seconds, {})


def probe_together(
    name: str, argument_lists: list[list[str]], seconds: float, variables: dict[str, str]
) -> Outcome:
    """One process for each list. The outcome is that of one that failed, if any did."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        reports = [Path(folder, f"{i}.jsonl") for i in range(len(argument_lists))]
        processes = []
        try:
            for report, arguments in zip(reports, argument_lists, strict=True):
                processes.append(_start([str(report), name, *arguments], report, variables))
            hung = _watch(processes, reports, seconds)
            codes = [process.poll() for process in processes]
        finally:
            for process in processes:
                process.kill()
                with suppress(subprocess.TimeoutExpired):  # one stuck in a driver cannot be killed
                    process.wait(5)

        failed = [i for i, code in enumerate(codes) if code]
        index = (failed or [i for i, code in enumerate(codes) if code is None] or [0])[0]
        results = _read(reports[index])
        log = reports[index].with_suffix(".log").read_text(encoding="utf-8", errors="replace")
    if hung:
        waited = seconds if results else SECONDS_TO_IMPORT
        return Outcome(results, f"no answer in {waited:g} s{_complaint(log)}", hung=True)
    if "done" in results and not failed:
        return Outcome(results)
    return Outcome(results, results.get("error") or _ending(codes[index] or 0) + _complaint(log))


def _start(arguments: list[str], report: Path, variables: dict[str, str]) -> subprocess.Popen:
    command = [sys.executable, "-m", f"{__package__}.probes", str(os.getpid()), *arguments]
    with report.with_suffix(".log").open("wb") as log:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=variables | child_environment(),
        )


def _watch(processes: list[subprocess.Popen], reports: list[Path], seconds: float) -> bool:
    """Wait until all have ended or one has failed. Return True if they went silent instead."""
    heard, since = None, time.monotonic()
    while True:
        codes = [process.poll() for process in processes]
        if any(codes) or None not in codes:
            return False
        sizes = [report.stat().st_size if report.exists() else 0 for report in reports]
        if sizes != heard:
            heard, since = sizes, time.monotonic()
        if time.monotonic() - since > (seconds if all(sizes) else SECONDS_TO_IMPORT):
            return True
        time.sleep(0.05)


def _read(report: Path) -> dict[str, Any]:
    lines = report.read_bytes().split(b"\n")[:-1] if report.exists() else []
    return dict(map(json.loads, lines))


def _ending(code: int) -> str:
    with suppress(ValueError):
        return f"the process was ended by {signal.Signals(-code).name}"
    return f"the process ended with status {code}"


def _complaint(log: str) -> str:
    """A library that aborts raises nothing, but it usually prints why."""
    lines = [line.strip() for line in log.splitlines() if COMPLAINT.search(line)]
    return f' after "{lines[-1][:400]}"' if lines else ""
