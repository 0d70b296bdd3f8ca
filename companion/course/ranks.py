"""Run a lesson's script on several ranks of this machine, and wait for what it prints."""

import re
import shlex
import tempfile
import time
from pathlib import Path

from companion.errors import CompanionError, TrainingFailed
from companion.launch.torchrun import started_ranks
from companion.processes import are_over


def torchrun(*arguments: str | Path, nproc: int = 2, timeout: float = 600) -> str:
    """Run a script, or `"-m", module`, with its arguments. Return the ranks' standard output.

    A failure raises with the failing rank's own error, and no rank outlives the call.
    """
    if nproc < 1:
        raise CompanionError(f"nproc must be at least 1, not {nproc}.")
    script = [str(argument) for argument in arguments]
    print("$", shlex.join(["torchrun", f"--nproc-per-node={nproc}", *script]), flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        printed, errors = Path(folder, "printed"), Path(folder, "errors")
        deadline = time.monotonic() + timeout
        with printed.open("wb") as out, started_ranks(script, nproc, errors, stdout=out) as ranks:
            while not are_over(ranks):
                if time.monotonic() > deadline:
                    raise TrainingFailed(
                        f"The ranks were still going after {timeout:g} s. Does every rank make the "
                        "same collective calls, in the same order? If it is only slow, raise "
                        "`timeout`."
                    )
                time.sleep(0.05)
        if any(rank.returncode for rank in ranks):
            raise _failure(errors.read_text(encoding="utf-8", errors="replace"))
        return printed.read_text(encoding="utf-8", errors="replace")


def _failure(errors: str) -> CompanionError:
    if refusal := re.search(r"^Error: (.+)", errors, re.MULTILINE):
        return CompanionError(refusal[1])
    # What follows this line is torchrun's own traceback, which says only that a rank failed.
    if last_line := re.search(r"failed \(exitcode.*", errors):
        errors = errors[: last_line.end()]
    return TrainingFailed(f"A rank failed.\n{errors.strip()}")
