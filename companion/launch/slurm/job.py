"""What to ask Slurm for, and what to set up on the nodes.

sbatch, bash and torchrun each read parts of a job script, and each has special characters of its
own. The functions at the end quote a value for them.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from companion.errors import CompanionError

CPUS_PER_GPU = 4
WARN_SECONDS = 300
EARLIEST = 60  # Slurm may send its warning this many seconds before it is due
# The options of sbatch that the script depends on, and that --sbatch may not set.
OURS = ("nodes", "ntasks", "ntasks-per-node", "output", "error", "signal", "array", "wrap")
CONTROL = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True, kw_only=True)
class Job:
    """The options of `companion slurm`. Its `--help` describes them."""

    nodes: int
    gpus_per_node: int | str = 0
    nproc_per_node: int | None = None
    cpus_per_node: int | None = None
    mem: str | None = None
    exclusive: bool = False
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    warn_seconds: int | None = None
    max_requeues: int = 50
    name: str | None = None
    sbatch: Sequence[str] = ()

    env: Mapping[str, str] = field(default_factory=dict)
    modules: Sequence[str] = ()
    setup: Sequence[str] = ()
    conda: str | None = None
    venv: str | Path | None = None
    podman: str | None = None
    apptainer: str | Path | None = None
    gpu_kind: Literal["rocm", "cuda"] | None = None
    mounts: Sequence[str | Path] = ()

    def __post_init__(self) -> None:
        for key in ("nodes", "nproc_per_node", "cpus_per_node", "warn_seconds", "max_requeues"):
            value, flag = getattr(self, key), key.replace("_", "-")
            least = 0 if key == "max_requeues" else 1
            if value is not None and (not isinstance(value, int) or value < least):
                raise CompanionError(f"--{flag} must be a whole number from {least}: {value!r}")
        for key in ("sbatch", "modules", "setup", "mounts"):
            if isinstance(getattr(self, key), str):
                raise CompanionError(f"`{key}` takes a list, as in [{getattr(self, key)!r}].")
        if not re.fullmatch(r"([\w.-]+:)?[0-9]+", str(self.gpus_per_node)):
            raise CompanionError(
                f"--gpus-per-node should look like 8 or mi250:8, not {self.gpus_per_node!r}."
            )
        if self.gpus and self.ranks_per_node > self.gpus:
            raise CompanionError(
                f"{self.ranks_per_node} processes on a node cannot share {self.gpus} GPUs. Leave "
                "--nproc-per-node out, and there is one for each."
            )
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise CompanionError(f"--env: {name!r} is not a name that a variable can have.")
        if sum(map(bool, (self.conda, self.venv, self.podman, self.apptainer))) > 1:
            raise CompanionError("Give only one of --conda, --venv, --podman and --apptainer.")
        if self.mounts and not self.image:
            raise CompanionError("--mount is for a container. Add --podman or --apptainer.")

    @property
    def gpus(self) -> int:
        return int(str(self.gpus_per_node).rpartition(":")[2])

    @property
    def ranks_per_node(self) -> int:
        return self.nproc_per_node or self.gpus or 1

    @property
    def image(self) -> str | Path | None:
        return self.podman or self.apptainer

    def directives(self, folder: Path, log: Path) -> list[str]:
        """The `#SBATCH` lines. Each node gets one task: torchrun, which starts the ranks."""
        cpus = self.cpus_per_node or (0 if self.exclusive else CPUS_PER_GPU * self.gpus)
        values = {
            "job-name": self.name or folder.name,
            "partition": self.partition,
            "account": self.account,
            "time": self.time,
            "nodes": self.nodes,
            "ntasks-per-node": 1,
            "gpus-per-node": self.gpus and self.gpus_per_node,
            "cpus-per-task": cpus,
            "mem": self.mem,
            "output": file_pattern(log.as_posix()),
            "open-mode": "append",
            "signal": f"B:USR1@{self._warning()}",
        }
        lines = [directive(name, value) for name, value in values.items() if value]
        lines += [directive("exclusive")] if self.exclusive else []
        return [*lines, directive("requeue"), *map(_extra, self.sbatch)]

    def _warning(self) -> int:
        """How many seconds before the time limit Slurm is to send its warning."""
        limit = _seconds(str(self.time)) if self.time else 0
        if self.warn_seconds is None:
            return min(WARN_SECONDS, limit // 4 or WARN_SECONDS)
        if self.warn_seconds > 65535 or (limit and self.warn_seconds + EARLIEST >= limit):
            raise CompanionError(
                f"--warn-seconds={self.warn_seconds} is too early: Slurm takes up to 65535, and "
                f"may warn {EARLIEST} s sooner still. Lower it, or raise --time."
            )
        return self.warn_seconds


def _seconds(time: str) -> int:
    """A time limit, as sbatch reads it. 0 is no limit."""
    if time.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", time):
        raise CompanionError(
            f"--time should be minutes, HOURS:MM:SS or DAYS-HOURS, as in 90, 4:00:00 or 2-12, "
            f"not {time!r}."
        )
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(n * unit for n, unit in zip(parts, units, strict=False))


def _extra(option: str) -> str:
    found = re.fullmatch(r"(?:--)?([a-z][a-z0-9-]+)(?:[= ](.*))?", option, re.DOTALL)
    if not found:
        raise CompanionError(
            f"--sbatch takes one long option of sbatch, as in --sbatch qos=high, not {option!r}."
        )
    if found[1] in OURS:
        raise CompanionError(f"The script depends on its own --{found[1]}, so leave that out.")
    return directive(found[1], found[2])


def for_bash(value: object) -> str:
    """Quote a value as one word, on one line: sbatch would obey a line that began with `#PBS`."""
    text = str(value)
    if not CONTROL.search(text):
        return shlex.quote(text)
    text = text.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text) + "'"


def for_torchrun(value: object) -> str:
    """Quote a rank's argument, in which torchrun fills in `$local_rank` and reads `$$` as `$`."""
    return for_bash(str(value).replace("$", "$$"))


def directive(name: str, value: object = None) -> str:
    """A `#SBATCH` line. Nothing expands there, and a backslash escapes even inside quotes."""
    if value is None:
        return f"#SBATCH --{name}"
    text = str(value)
    found = CONTROL.search(text) or re.search("hetjob|packjob", text, re.IGNORECASE)
    if found:
        raise CompanionError(
            f"Slurm cannot take {found[0]!r} in a #SBATCH line, and --{name} would be {text!r}. "
            "Choose a name without it."
        )
    if not re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        text = '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return f"#SBATCH --{name}={text}"


def file_pattern(path: str) -> str:
    """The `--output` that names this very file. `%` starts a pattern, unless there is a `\\`."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")
