"""The exercises of "Slurm and containers"."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._slurm_reading import first_fault


def _clusters() -> Iterator[Case]:
    def case(about: str, free: list[int], nodes: int, hours: int) -> Case:
        return Case(about, {"free": free, "nodes": nodes, "hours": hours})

    yield case("a gap that is too short", [0, 5, 5, 1, 0, 6, 7, 5, 6, 0, 8, 8, 8, 8], 4, 3)
    yield case("exactly enough nodes", [1, 3, 3, 0, 7, 7, 7], 3, 2)
    yield case("a gap of just the right length", [0, 8, 8, 8, 0, 9, 9, 9, 9], 4, 3)
    yield case("an hour that spoils a gap", [9, 9, 1, 9, 5, 6, 7, 8, 9, 9], 2, 4)
    yield case("room at once", [6, 6, 6, 6, 2], 5, 2)
    yield case("room only at the very end", [0, 1, 0, 1, 4, 4, 4], 2, 3)
    yield case("no room", [2, 0, 2, 1, 1, 4, 4], 3, 5)
    yield case("an empty plan", [], 1, 2)


def _first_gap(free: list[int], nodes: int, hours: int) -> int | None:
    starts = range(len(free) - hours + 1)
    return next((t for t in starts if min(free[t : t + hours]) >= nodes), None)


def _flawed_gap(slips: Slips, free: list[int], nodes: int, hours: int) -> int | None:
    if "swapped" in slips:
        nodes, hours = hours, nodes
    if "no reset" in slips:
        roomy = [hour for hour, count in enumerate(free) if count >= nodes]
        return roomy[hours - 1] - hours + 1 if len(roomy) >= hours else None
    length = hours + ("too long" in slips) - ("too short" in slips)
    last = len(free) - 1 if "off the end" in slips else len(free) - hours - ("early end" in slips)
    found = []
    for start in range("from 1" in slips, last + 1):
        window = free[start : start + (1 if "first hour" in slips else length)]
        room = max(window) if "any hour" in slips else min(window)
        if "average" in slips:
            room = sum(window) // len(window)
        if room >= nodes + ("strict" in slips):
            found.append(start + (hours - 1) * ("end" in slips))
    if not found:
        return -1 if "minus one" in slips else None
    return found[-1 if "latest" in slips else 0]


first_gap = Exercise(
    title="the first gap",
    reference=_first_gap,
    cases=_clusters,
    flawed=_flawed_gap,
    mistakes={
        "first hour": "You look only at the hour in which the job starts. It keeps its nodes, so "
        "they must be free in every hour until its limit.",
        "strict": "You ask for more free nodes than the job needs. Exactly enough will do: `>=`.",
        "early end": "You never try the last start that fits. It is `len(free) - hours`, so "
        "`range` needs one more than that.",
        "off the end": "Near the end your slice is shorter than `hours`, and it passes. Python "
        "cuts a slice short without a word, so stop at the last start that fits.",
        "any hour": "You accept a gap if some hour of it has room. All of them must: use `min` "
        "or `all`.",
        "average": "You average the free nodes. A spare node in one hour does not make up for a "
        "missing one in the next: take the least.",
        "no reset": "You count the hours with room even when they are not in a row. An hour with "
        "too few nodes must set your count back to 0.",
        "too long": "You demand one hour too many. A job that starts at `t` uses the hours in "
        "`free[t : t + hours]`.",
        "too short": "You check one hour too few. A slice already leaves its end out.",
        "latest": "You return the last gap. Return as soon as you find one.",
        "end": "You return the gap's last hour. Return its first.",
        "from 1": "You never try hour 0, which is now.",
        "minus one": "Where nothing fits you return -1, which is also an index. Return `None`.",
        "swapped": "You have `nodes` and `hours` the wrong way round. `hours` is the gap's length.",
    },
)


def _endings() -> Iterator[Case]:
    for state, warned, asked in product(
        ("stopped", "finished", "failed"), (True, False), (False, True)
    ):
        about = f"a {state} run, with {'a' if warned else 'no'} warning and "
        about += "a stop that you asked for" if asked else "no stop of yours"
        yield Case(about, {"state": state, "warned": warned, "you_stopped_it": asked})


def _flawed_requeue(slips: Slips, state: str, warned: bool, you_stopped_it: bool) -> bool:
    resumable = {"stopped"} | {name for name in ("finished", "failed") if name in slips}
    if "any state" in slips:
        resumable = {state}
    wanted = you_stopped_it if "backwards" in slips else not you_stopped_it or "you" in slips
    if "or" in slips:
        return state in resumable and (warned or wanted)
    return state in resumable and (warned or "no warning" in slips) and wanted


requeue = Exercise(
    title="back into the queue",
    reference=lambda state, warned, you_stopped_it: (
        state == "stopped" and warned and not you_stopped_it
    ),
    cases=_endings,
    flawed=_flawed_requeue,
    mistakes={
        "you": "You requeue a run that its owner stopped, if the warning came too. It would come "
        "back behind their back: their stop must win.",
        "failed": "You requeue a run that failed. It would resume, meet the same error, and be "
        "charged for it. Ask for the state `stopped`.",
        "finished": "You requeue a run that finished just after the warning. It would wait for "
        "its nodes again, with nothing left to do.",
        "any state": "You do not look at `state`. After the warning a run may still finish, or "
        "fail, and neither should go round again.",
        "no warning": "You requeue a run that stopped with no warning. Then something else ended "
        "it, such as an administrator's `scancel`, and it should stay stopped.",
        "or": "You requeue if there was a warning *or* the owner did not stop it. Both must hold.",
        "backwards": "You requeue only when the owner did stop it. A `not` is missing.",
    },
)


SCRIPT = """#!/bin/bash
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node={gpus}
#SBATCH --time={minutes}

srun torchrun --nnodes={nodes} --nproc-per-node={gpus} \\
    --rdzv-backend=c10d --rdzv-endpoint=$(hostname):29500 --rdzv-id=$SLURM_JOB_ID \\
    {program}
"""

# Each fault that `first_fault` finds: an edit that puts it into SCRIPT, and its diagnosis.
FAULTS = {
    "a late shebang": (
        ("#!", "\n#!"),
        "There is a newline or a space before `#!/bin/bash`, so `sbatch` refuses the script. Start "
        "it right after the opening quotes.",
    ),
    "no shebang": (
        ("#!/bin/bash\n", ""),
        "The first line must be `#!/bin/bash`, or `sbatch` refuses the script.",
    ),
    "unfilled braces": (
        ("{program}", "{{program}}"),
        "The script still holds a name in braces, such as `{nodes}`. Put an `f` before the quotes.",
    ),
    "an indented directive": (
        ("#SBATCH --time", "    #SBATCH --time"),
        "A `#SBATCH` line is indented, so it is only a comment. Python keeps the spaces inside "
        "triple quotes: start each line at the left edge.",
    ),
    "a misspelled directive": (
        ("#SBATCH --time", "# SBATCH --time"),
        "A directive must start with exactly `#SBATCH`, with no space after the `#`.",
    ),
    "a late directive": (
        ("#SBATCH --time", "set -e\n#SBATCH --time"),
        "A `#SBATCH` line comes after a command, where `sbatch` has stopped reading. Move it up.",
    ),
    "an open quote": (
        ("$SLURM_JOB_ID", '"$SLURM_JOB_ID'),
        "A line of the script ends inside a quote, or the script ends in a backslash.",
    ),
    "a variable in a directive": (
        ("--time={minutes}", "--time=$minutes"),
        "A directive holds a `$`, but `sbatch` fills in no variables. Have Python put the number "
        "in, as in `{nodes}`.",
    ),
    "the wrong nodes": (
        ("#SBATCH --nodes={nodes}\n", ""),
        "The job does not run on `nodes` nodes. Ask for them with `#SBATCH --nodes`, and let "
        "`srun` use them all.",
    ),
    "the wrong GPUs": (
        ("--gpus-per-node", "--gpus"),
        "You do not ask for `gpus` GPUs on each node. Use `#SBATCH --gpus-per-node`: plain "
        "`--gpus` counts those of the whole job.",
    ),
    "no time limit": (
        ("#SBATCH --time={minutes}\n", ""),
        "There is no `#SBATCH --time`, so the job gets the cluster's default limit.",
    ),
    "the wrong time limit": (
        ("--time={minutes}", "--time=0:{minutes}"),
        "Slurm does not read your `--time` as `minutes` minutes. A bare number is minutes, `A:B` "
        "is minutes and seconds, and `A:B:C` starts with hours.",
    ),
    "a broken line": (
        ("{gpus} \\", "{gpus}"),
        "Your command is cut in two, and the shell takes each line for a command of its own. Keep "
        "it on one line, or make a backslash the very last character of each line that goes on.",
    ),
    "no torchrun": (
        ("srun torchrun", "srun python"),
        "No command has the form `srun torchrun ...`. It is `torchrun` that starts a rank for each "
        "GPU, and tells each its number.",
    ),
    "no srun": (
        ("srun torchrun", "torchrun"),
        "The script runs only on the first node, so this starts one `torchrun`, which waits for "
        "the others in vain. Put `srun` before it.",
    ),
    "two launches": (
        ("{program}\n", "{program}\nsrun torchrun {program}\n"),
        "You launch more than once. A single `srun` starts its command on every node.",
    ),
    "no wait": (
        ("{program}", "{program} &"),
        "`&` puts `srun` in the background, so the script ends at once, and the job with it.",
    ),
    "the wrong tasks": (
        ("--ntasks-per-node=1", "--ntasks-per-node={gpus}"),
        "`srun` starts one `torchrun` for each task, and each of those starts all of a node's "
        "ranks. Ask for one task on each node: `--ntasks-per-node=1`.",
    ),
    "another program": (
        ("{program}", "other.py"),
        "`torchrun` is not given `program`. Put it at the end, as it is and without quotes.",
    ),
    "options after the program": (
        ("{program}", "{program} --max-restarts=0"),
        "Whatever follows `program` goes to the program. Put the options of `torchrun` before it.",
    ),
    "python after torchrun": (
        ("{program}", "python {program}"),
        "`torchrun` takes the place of `python`, and would look for a script of that name.",
    ),
    "the wrong nnodes": (
        ("--nnodes={nodes} ", ""),
        "`torchrun` does not know how many nodes to wait for. Give it `--nnodes`, with `nodes`.",
    ),
    "the wrong ranks": (
        ("--nproc-per-node={gpus}", "--nproc-per-node=1"),
        "Each node should start one rank for each of its own GPUs. Give `torchrun` "
        "`--nproc-per-node`, with `gpus`.",
    ),
    "standalone": (
        ("--rdzv-backend=c10d", "--standalone"),
        "With `--standalone` each node holds a rendezvous of its own, and they never meet.",
    ),
    "no c10d": (
        ("--rdzv-backend=c10d ", ""),
        "Without `--rdzv-backend=c10d` the nodes are given no numbers, and each takes itself for "
        "node 0.",
    ),
    "a rendezvous on localhost": (
        ("$(hostname)", "localhost"),
        "On each node that address means the node itself, so they never meet. Give them all the "
        "first node's name: `$(hostname)`.",
    ),
    "no first node": (
        ("$(hostname)", "$SLURM_JOB_NODELIST"),
        "`--rdzv-endpoint` must name the first node, which is known only once the job runs. Write "
        "`--rdzv-endpoint=$(hostname):29500`.",
    ),
    "a bad port": (
        (":29500", ":80"),
        "The port after the colon must be a number from 1024 to 65535, such as 29500.",
    ),
    "no job number": (
        (" --rdzv-id=$SLURM_JOB_ID", ""),
        "Give `--rdzv-id=$SLURM_JOB_ID`, with the `$`, so that the rendezvous is this job's alone.",
    ),
}


def _jobs() -> Iterator[Case]:
    for about, *values in [
        ("three nodes for an hour and a half", 3, 8, 90, "train.py --steps 100"),
        ("two nodes for more than a day", 2, 4, 1500, "-m companion train 83m --out runs/83m"),
        ("a single node", 1, 2, 20, "train.py"),
    ]:
        yield Case(about, dict(zip(("nodes", "gpus", "minutes", "program"), values, strict=True)))


def _job_script(slips: Slips, nodes: int, gpus: int, minutes: int, program: str) -> str:
    script = SCRIPT
    for slip in sorted(slips):
        script = script.replace(*FAULTS[slip][0])
    return script.format(nodes=nodes, gpus=gpus, minutes=minutes, program=program)


def _read_script(answer: Callable[..., Any], *job: Any) -> Any:
    script = answer(*job)
    if not isinstance(script, str):
        return script
    fault = first_fault(script, *job)
    return f"a script with {fault}" if fault else "a script that starts the job"


def _starts_the_job(answer: Callable[..., Any], case: Case) -> str | None:
    """Names a fault that only some of the cases show, such as a number that is written in."""
    fault = first_fault(answer(*case.args.values()), *case.args.values())
    return FAULTS[fault][1] if fault else None


job_script = Exercise(
    title="a job script",
    reference=partial(_job_script, Slips()),
    cases=_jobs,
    observe=_read_script,
    flawed=_job_script,
    mistakes={fault: diagnosis for fault, (_, diagnosis) in FAULTS.items()},
    errors={
        r"NameError: name '(SLURM\w+|hostname)'|KeyError: 'SLURM": "Python looks for that name "
        "now, but it has a value only when the job runs. Leave it to the shell: write "
        "`$SLURM_JOB_ID` and `$(hostname)`, with no braces.",
    },
    properties=[_starts_the_job],
)
