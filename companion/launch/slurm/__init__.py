"""Run a recipe on a Slurm cluster: write a job script, submit it, and follow it with `Run`."""

from companion.launch.slurm.job import Job
from companion.launch.slurm.queue import submit
from companion.launch.slurm.script import write_script

__all__ = ["Job", "submit", "write_script"]
