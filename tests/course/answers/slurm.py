from tests.course.marks import right, wrong


@right("first_gap")
def by_windows(free, nodes, hours):
    for start in range(len(free) - hours + 1):
        if all(count >= nodes for count in free[start : start + hours]):
            return start
    return None


@right("first_gap")
def by_counting(free, nodes, hours):
    streak = 0
    for hour, count in enumerate(free):
        streak = streak + 1 if count >= nodes else 0
        if streak == hours:
            return hour - hours + 1


@wrong("first_gap", "only at the hour in which")
def free_right_now(free, nodes, hours):
    for start in range(len(free) - hours + 1):
        if free[start] >= nodes:
            return start


@wrong("first_gap", "shorter than `hours`")
def every_start(free, nodes, hours):
    for start in range(len(free)):
        if min(free[start : start + hours]) >= nodes:
            return start


@wrong("first_gap", "last start that fits")
def one_start_short(free, nodes, hours):
    for start in range(len(free) - hours):
        if min(free[start : start + hours]) >= nodes:
            return start


@wrong("first_gap", "Exactly enough")
def more_than_enough(free, nodes, hours):
    fits = [t for t in range(len(free) - hours + 1) if min(free[t : t + hours]) > nodes]
    return fits[0] if fits else None


@wrong("first_gap", "last hour")
def where_the_streak_ends(free, nodes, hours):
    streak = 0
    for hour, count in enumerate(free):
        streak = streak + 1 if count >= nodes else 0
        if streak == hours:
            return hour


@right("requeue")
def in_one_line(state, warned, you_stopped_it):
    return warned and not you_stopped_it and state == "stopped"


@right("requeue")
def by_ruling_out(state, warned, you_stopped_it):
    if you_stopped_it or state in ("finished", "failed"):
        return False
    return warned


@wrong("requeue", "run that failed")
def unless_finished(state, warned, you_stopped_it):
    return state != "finished" and warned and not you_stopped_it


@wrong("requeue", "their stop must win")
def whenever_warned(state, warned, you_stopped_it):
    return state == "stopped" and warned


@wrong("requeue", "do not look at `state`")
def by_signals_alone(state, warned, you_stopped_it):
    return warned and not you_stopped_it


@wrong("requeue", "with no warning")
def whenever_stopped(state, warned, you_stopped_it):
    return state == "stopped" and not you_stopped_it


def _script(nodes, gpus, minutes, program):
    return f"""#!/bin/bash
#SBATCH --nodes={nodes}
#SBATCH --gpus-per-node={gpus}
#SBATCH --ntasks-per-node=1
#SBATCH --time={minutes}
srun torchrun --nnodes={nodes} --nproc-per-node={gpus} --rdzv-backend=c10d \
    --rdzv-endpoint=$(hostname):29500 --rdzv-id=$SLURM_JOB_ID {program}
"""


@right("job_script")
def as_a_clusters_guide_has_it(nodes, gpus, minutes, program):
    return "\n".join(
        [
            "#!/usr/bin/env bash",
            "# Train my Llama",
            f"#SBATCH -N {nodes} -J llama",
            f"#SBATCH --gres=gpu:{gpus}  # on each node",
            f"#SBATCH -t {minutes // 60:02}:{minutes % 60:02}:00",
            "module load python",
            'export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)',
            "port=$((20000 + RANDOM % 1000))",
            "srun --ntasks-per-node 1 python -m torch.distributed.run --nnodes $SLURM_NNODES \\",
            f"  --nproc_per_node {gpus} --rdzv_id ${{SLURM_JOB_ID}} --rdzv_backend c10d \\",
            f'  --rdzv_endpoint "$MASTER_ADDR:$port" {program} &',
            "wait",
        ]
    )


@right("job_script")
def with_an_array_of_hosts(nodes, gpus, minutes, program):
    hosts = "hosts=( $( scontrol show hostnames $SLURM_JOB_NODELIST ) )\nsrun"
    script = _script(nodes, gpus, minutes, program).replace("srun", hosts)
    return script.replace("$(hostname)", "${hosts[0]}")


@right("job_script")
def as_the_lesson_says(nodes, gpus, minutes, program):
    return _script(nodes, gpus, minutes, program)


@wrong("job_script", "right after the opening quotes")
def from_the_second_line(*job):
    return "\n" + _script(*job)


@wrong("job_script", "is indented")
def indented_like_the_function(*job):
    return _script(*job).replace("\n", "\n    ")


@wrong("job_script", "Put `srun` before it")
def without_srun(*job):
    return _script(*job).replace("srun ", "")


@wrong("job_script", "one task on each node")
def a_task_for_each_gpu(nodes, gpus, minutes, program):
    script = _script(nodes, gpus, minutes, program)
    return script.replace("--ntasks-per-node=1", f"--ntasks={nodes * gpus}")


@wrong("job_script", "minutes and seconds")
def hours_and_minutes(nodes, gpus, minutes, program):
    return _script(nodes, gpus, f"{minutes // 60}:{minutes % 60}", program)


@wrong("job_script", "the node itself")
def as_on_one_machine(*job):
    return _script(*job).replace("$(hostname)", "127.0.0.1")


@wrong("job_script", "its own GPUs")
def every_rank_on_every_node(nodes, gpus, minutes, program):
    script = _script(nodes, gpus, minutes, program)
    return script.replace(f"--nproc-per-node={gpus}", f"--nproc-per-node={nodes * gpus}")


@wrong("job_script", "`gpus` GPUs on each node")
def always_eight(nodes, gpus, minutes, program):
    return _script(nodes, 8, minutes, program)


@wrong("job_script", "cut in two")
def with_no_backslash(*job):
    return _script(*job).replace(" --rdzv-endpoint", "\n--rdzv-endpoint")


@wrong("job_script", "Leave it to the shell")
def from_pythons_environment(*job):
    return _script(*job).replace("$SLURM_JOB_ID", {}["SLURM_JOB_ID"])


@wrong("first_gap", "not in a row")
def never_reset(free, nodes, hours):
    streak = 0
    for t, f in enumerate(free):
        if f >= nodes:
            streak += 1
        if streak == hours:
            return t - hours + 1
