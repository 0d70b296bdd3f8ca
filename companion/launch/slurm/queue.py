"""Hand a job script to Slurm, and follow the job on behalf of a `Run`.

One job may start several trainers in turn, and it waits in the queue before each.
"""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

from companion.console import note
from companion.errors import CompanionError
from companion.files import read_json
from companion.run import LIVE_STATES, RunFolder, SlurmJob, squeue

# Of Slurm's variables, these say where the cluster is. The rest describe the job that we are in.
KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
SECONDS_BETWEEN_QUESTIONS = 5  # everybody on the cluster shares one controller
ON_THE_NODES = ("RUNNING", "COMPLETING")
CANCELLED = 143  # the script's exit status after SIGTERM
LINES_OF_LOG = 15
# From torchrun's summary. A rank that has lost the others may abort, or be sent SIGTERM.
KILLED_RANK = re.compile(
    r"Root Cause.*\n.*\n.*\n +host +: (\S+)\n +rank +: (\d+).*\n.*\((SIGKILL|SIGSEGV|SIGBUS)\)"
)


def submit(script: str | Path) -> str:
    """Queue the `job.sh` that `write_script` left in a run's folder, and return the job's number.

    `Run(folder)` then follows and stops it.
    """
    script = Path(script).expanduser().absolute()
    if not script.is_file():
        raise CompanionError(f"There is no job script at {script}. `write_script` makes one.")
    run = RunFolder(script.parent)
    run.check_format()
    if not shutil.which("sbatch"):
        raise CompanionError(
            f"There is no sbatch here, so {script} was not submitted. Run the same command on "
            "the cluster's login node."
        )
    run.refuse_if_live()
    before = run.started()
    reply = subprocess.run(
        ["sbatch", "--parsable", script],
        env={k: v for k, v in os.environ.items() if k in KEPT or not k.startswith("SLURM_")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    numbers = re.findall(r"^(\d+)(?:;.*)?$", reply.stdout, re.MULTILINE)  # sites add banners
    if not numbers:
        raise CompanionError(
            f"Slurm did not take {script}:\n{reply.stderr.strip()}\n"
            "`sinfo` lists the partitions and their limits."
        )
    if reply.stderr.strip():
        note(reply.stderr.strip())
    job = run.job()
    if job is None or job.job != numbers[-1]:  # a job that has started has written this itself
        run.write_job(SlurmJob(numbers[-1], batch=True, before=before, exit=None))
    return numbers[-1]


def salloc_nodes() -> int:
    """The size of the interactive allocation that this process is in, or 0.

    A batch job does not count: it may well be a Jupyter server, with no room to train.
    """
    if number := os.environ.get("SLURM_JOB_ID"):
        match (squeue(number, "BatchFlag,State,NumNodes") or "").split():
            case ["0", "RUNNING", nodes]:
                return int(nodes)
    return 0


class JobWatcher:
    """Tells a job's state from Slurm and the run's folder together.

    The script rewrites the folder's record of the job, so each method is given a fresh one.
    """

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._asked: tuple[SlurmJob | None, float] = (None, 0.0)
        self._answer: str | None = None

    def is_live(self, job: SlurmJob) -> bool:
        if job.has_ended:
            return False
        word = self._slurm_state(job)
        if word is None:  # no Slurm here: trust the script's record
            return job.exit is None
        return job.is_live_in(word)

    def state(self, job: SlurmJob) -> str:
        live = self.is_live(job)  # first, so that the status is no older than this answer
        begun = self._has_begun(job)
        status = self.run.read_status()["state"] if self.run.exists() else "stopped"
        if live:
            word = self._slurm_state(job)
            if word not in ON_THE_NODES and (word or not begun or status == "stopped"):
                return "queued"
            if not begun:
                return "preparing"
            return "running" if status == "stopped" else status
        if job.exit == 0:
            return "finished" if status == "finished" else "stopped"
        if not begun:
            return "killed" if job.exit in (None, CANCELLED) else "failed"
        if status in LIVE_STATES:
            return "failed" if self.run.rank_errors() else "killed"
        return status

    def why_it_failed(self, job: SlurmJob) -> str:
        _, started, log = self.run.launch_output().rpartition(f"Job {job.job}, start ")
        # A rank that is killed leaves no report, and the others' reports would only mislead.
        # srun may then cancel the other nodes. A rank killed after a cancellation is no cause.
        before = log.partition(" CANCELLED AT ")[0] if job.exit == CANCELLED else log
        killed = KILLED_RANK.search(before)
        if started and killed:
            return (
                f"Rank {killed[2]}, on {killed[1]}, was ended by {killed[3]}. If nobody killed it, "
                "the node may be out of memory: raise --mem. Submitting the job again resumes."
            )
        if self._has_begun(job):
            status = self.run.read_status()
            if status["state"] == "failed":
                return status["error"]
            if reports := [read_json(report) for report in self.run.rank_errors()]:
                first = min(reports, key=lambda report: report["time"])
                return f"Rank {first['rank']}: {first['message']}"
        word = self._slurm_state(job)
        how = f"Slurm job {job.job} ended" + (f" as {word}" if word else "")
        if not started:
            return (
                f"{how} before its script ran. If nobody cancelled it, check that the nodes can "
                f"write to {self.run.path}."
            )
        lines = log.splitlines()[1:]
        errors = [line for line in lines if line.startswith("Error: ")]
        shown = "\n".join(errors[:1] or lines[-LINES_OF_LOG:])
        return (
            f"{how} before the run did. Submitting it again resumes. "
            f"From {self.run.launch_log}:\n{shown}"
        )

    def ask_to_stop(self, job: SlurmJob) -> None:
        """Leave the file that makes the script save and end. Cancel a job that is waiting."""
        self.run.job_stop_request(job).touch()
        if self._slurm_state(job) in (None, *ON_THE_NODES):
            return
        self._asked = (None, 0.0)  # it may have started since
        if self._slurm_state(job) not in (None, *ON_THE_NODES) and self.is_live(job):
            reply = subprocess.run(["scancel", job.job], capture_output=True, text=True)
            if reply.returncode:
                raise CompanionError(f"Could not cancel job {job.job}: {reply.stderr.strip()}")
            self.run.write_job(job._replace(exit=0))

    def _has_begun(self, job: SlurmJob) -> bool:
        """Whether status.json is this job's, and not left from an earlier trainer."""
        return self.run.started() != job.before

    def _slurm_state(self, job: SlurmJob) -> str | None:
        """Slurm's word for the job, such as PENDING. A recent answer is used again."""
        about, when = self._asked
        if about != job or time.monotonic() - when > SECONDS_BETWEEN_QUESTIONS:
            self._answer, self._asked = job.slurm_state(), (job, time.monotonic())
        return self._answer
