"""The job script, read by real bash. `test_slurm_cluster.py` gives it to real Slurm."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.elastic.utils import macros
from torch.distributed.run import get_args_parser

from companion import CompanionError, Run
from companion.errors import TrainingFailed
from companion.files import write_json
from companion.launch.slurm import Job, write_script
from companion.launch.slurm.job import for_bash, for_torchrun
from companion.launch.slurm.script import paths_in
from companion.recipe.reading import PATH_KEYS
from companion.run import RunFolder, SlurmJob
from tests.helpers import SMALL, train

needs_bash = pytest.mark.skipif(
    sys.platform == "win32" or not shutil.which("bash"), reason="needs bash"
)
AWKWARD = "a b 'c' \"d\" $(touch x) `touch x` $$ ${local_rank} %j #e \\f; *"
# Stands in for a program: it keeps its arguments and the variable WORD.
RECORDER = '#!/bin/bash\nprintf "%s\\0" "$WORD" "$@" >"$0.seen"\n'
STAND_INS = {
    "scontrol": '#!/bin/bash\n[[ $2 == node ]] && echo NodeHostName=h1 || printf "a\\nb\\nc\\n"',
    "squeue": "#!/bin/bash\n",
    "conda": "#!/bin/bash\necho 'conda() { activated \"$@\"; }'",
    **dict.fromkeys(("srun", "module", "activated"), RECORDER),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)


@pytest.fixture
def run_script(tmp_path):
    """Run a script as inside salloc, and return `seen(program)`, what each stand-in was given."""
    tools = tmp_path / "tools"
    tools.mkdir()
    for name, text in STAND_INS.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)

    def run(script):
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "[a-c]", "CONDA_EXE": ""}
        path = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("BASH_FUNC_")}
        subprocess.run(["bash", script], env=inherited | slurm | path, check=True)
        return lambda name: (tools / f"{name}.seen").read_bytes().decode().split("\0")[:-1]

    return run


def directives(script):
    lines = script.read_text(encoding="utf-8").splitlines()
    return [line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")]


@needs_bash
@given(st.lists(st.text(st.sampled_from(" \n\r\t\x1b'\"\\$`!#%*{}()ax0é第")), max_size=20))
def test_any_words_come_through_bash_and_torchrun_unchanged(words):
    def through_bash(quote):
        line = " ".join(["printf '%s\\0' first", *map(quote, words)])
        assert "\n" not in line
        return subprocess.check_output(["bash", "-c", line]).decode().split("\0")[1:-1]

    assert through_bash(for_bash) == words
    assert macros.substitute(through_bash(for_torchrun), "0") == words


@needs_bash
def test_every_value_stays_text(tmp_path, run_script):
    data, out = tmp_path / f"{AWKWARD}\n#PBS -q x.txt", tmp_path / AWKWARD
    data.write_text("Some text.")
    word = f"{AWKWARD}\r\n#SBATCH --nodes=9"
    job = Job(
        nodes=2, gpus_per_node="mi250:8", modules=[AWKWARD], conda=AWKWARD, env={"WORD": word}
    )
    script = write_script("tiny", f"data.train={data}", out=out, job=job)
    assert not any(line.startswith("#PBS") for line in script.read_text().splitlines())
    seen = run_script(script)

    assert seen("module")[1:] == ["load", AWKWARD]
    assert seen("activated")[1:] == ["activate", AWKWARD]
    srun = seen("srun")
    assert srun[0] == word
    assert "--nodelist=a,b" in srun
    torchrun = get_args_parser().parse_args(srun[srun.index("torch.distributed.run") + 1 :])
    assert (torchrun.nnodes, torchrun.nproc_per_node, torchrun.rdzv_backend) == ("2", "8", "c10d")
    assert (torchrun.rdzv_endpoint.partition(":")[0], torchrun.rdzv_id) == ("h1", "7")
    arguments = macros.substitute(torchrun.training_script_args, "0")
    assert arguments == ["train", "tiny", f"data.train={data}", "devices=cuda", "--out", str(out)]
    assert not list(tmp_path.rglob("x"))
    assert RunFolder(out).job() == SlurmJob("7", batch=False, before="", exit=0)


@needs_bash
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"podman": "llama:rocm"}, ["--device=/dev/kfd", "--device=/dev/dri", "--network=host"]),
        ({"podman": "llama", "gpu_kind": "cuda"}, ["--device=nvidia.com/gpu=all", "--env=WORD"]),
        ({"apptainer": "my rocm.sif"}, ["--rocm"]),
        ({"apptainer": "docker://x/cuda:1"}, ["--nv", "docker://x/cuda:1"]),
    ],
)
def test_a_container_gets_the_gpus_and_every_path(tmp_path, run_script, options, expected):
    for folder in ("my data", "scratch"):
        (tmp_path / folder).mkdir()
    (tmp_path / "my data" / "a.txt").write_text("Some text.")
    (tmp_path / "here" / "runs").symlink_to(tmp_path / "scratch")
    job = Job(nodes=1, gpus_per_node=2, env={"WORD": "w"}, **options)
    script = write_script("tiny", f"data.train={tmp_path}/my data/*.txt", out="runs/a", job=job)
    srun = run_script(script)("srun")
    container = srun[: srun.index("python")]
    assert set(expected) <= set(container)
    mounts = {w.partition("=")[2].split(":")[0] for w in container if w[:6] in ("--volu", "--bind")}
    wanted = [tmp_path / "here", tmp_path / "my data", tmp_path / "scratch" / "a"]
    assert {*map(str, wanted), os.environ["COMPANION_CACHE"]} <= mounts
    assert str(tmp_path) not in mounts


@pytest.mark.parametrize("key", PATH_KEYS)
def test_a_container_sees_the_folder_of_every_path_in_a_recipe(tmp_path, key):
    (tmp_path / "corpus.idx").touch()
    for name in ("corpus.idx", "corpus"):  # the second is how Megatron names a pair of files
        settings = dict.fromkeys(PATH_KEYS) | {key: str(tmp_path / name)}
        recipe = SimpleNamespace(settings=settings.copy, grpo=SimpleNamespace(reward=None))
        assert list(paths_in(recipe)) == [tmp_path]


def test_the_command_writes_what_it_is_asked_for(cli):
    options = ["--nodes=3", "--gpus-per-node=4", "--partition=big gpu", "--account=p1"]
    options += ["--time=10", "--exclusive", "--sbatch", "qos=high", "--sbatch=--constraint=a&b"]
    done = cli("slurm", "tiny", "steps=5", *options, "--out", "my run", "--json")
    script = RunFolder("my run").path / "job.sh"
    assert (done.code, json.loads(done.out)) == (0, {"script": str(script), "job": None})
    assert set(directives(script)) >= {
        *("--nodes=3", "--gpus-per-node=4", '--partition="big gpu"', "--account=p1", "--time=10"),
        *("--exclusive", "--qos=high", '--constraint="a&b"', "--signal=B:USR1@150", "--requeue"),
    }
    assert b"\r" not in script.read_bytes()


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shellcheck_finds_nothing():
    job = Job(nodes=2, gpus_per_node=8, modules=["rocm"], podman="llama:rocm")
    script = write_script("tiny", out="run", job=job)
    subprocess.run(["shellcheck", "--severity=warning", script], check=True)


@pytest.mark.parametrize(
    ("time", "warning"),
    [("8", 120), ("8:20", 125), ("0:10:00", 150), ("0-0:12", 180), ("1-0", 300), ("0", 300)],
)
def test_the_warning_fits_the_time_limit(time, warning):
    script = write_script("tiny", out="run", job=Job(nodes=1, time=time))
    assert f"--signal=B:USR1@{warning}" in directives(script)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--nodes=0"], "--nodes must be"),
        (["--gpus-per-node=many"], "8 or mi250:8"),
        (["--gpus-per-node=2", "--nproc-per-node=4"], "cannot share"),
        (["--gpus-per-node=8", "batch_size=8"], "all 16 processes"),
        (["--time=4h"], "HOURS:MM:SS"),
        (["--time=5", "--warn-seconds=280"], "too early"),
        (["--partition=a\n#SBATCH --nodes=9"], "cannot take '\\n'"),
        (["--name=my-hetjob"], "cannot take 'hetjob'"),
        (["--sbatch=-N 3"], "long option"),
        (["--sbatch=output=x"], "its own --output"),
        (["--env=A"], "NCCL_SOCKET_IFNAME=ib0"),
        (["--env=A;B=1"], "not a name"),
        (["--conda=a", "--podman=b"], "only one"),
        (["--venv=nowhere"], "no bin/python"),
        (["--podman=llama", "--gpus-per-node=1"], "--gpu-kind"),
        (["--podman=llama", "--mount=a:b"], "nothing at"),
        (["stpes=3"], "Did you mean steps"),
        (["data.train=missing.txt"], "no data at"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, arguments, phrase):
    done = cli("slurm", "tiny", "--nodes=2", "--out=run", *arguments)
    assert done.code == 2
    assert phrase in done.err
    assert not RunFolder("run").path.exists()


def test_without_slurm_the_script_is_kept_and_so_is_an_edited_one(cli, monkeypatch):
    script = write_script("tiny", out="run", job=Job(nodes=1))
    script.write_text("my edits")
    monkeypatch.setenv("PATH", "")
    done = cli("slurm", "tiny", "--nodes=2", "--out=run", "--submit")
    assert (done.code, "no sbatch here" in done.err) == (2, True)
    assert "--nodes=2" in directives(script)
    assert [old.read_text() for old in RunFolder("run").logs.glob("job-*.sh")] == ["my edits"]


def test_another_recipe_is_refused_before_the_queue(tmp_path, text_file):
    train(tmp_path / "run", text_file)
    with pytest.raises(CompanionError, match="another recipe"):
        overrides = [*SMALL, f"data.train={text_file}", "lr=0.5"]
        write_script("tiny", *overrides, out=tmp_path / "run", job=Job(nodes=2))


@pytest.mark.parametrize(
    ("slurm", "status", "begun", "exit", "state"),
    [
        ("PENDING", "finished", False, None, "queued"),
        ("PENDING", "running", True, 143, "queued"),  # preempted
        ("RUNNING", "stopped", False, None, "preparing"),
        ("RUNNING", "running", True, None, "running"),
        ("NODE_FAIL", "running", True, None, "killed"),
        ("", "running", True, None, "killed"),  # Slurm has forgotten the job
        ("", "stopped", False, None, "killed"),
        ("FAILED", "failed", True, 1, "failed"),
        (None, "running", True, None, "running"),  # no Slurm where the folder is watched from
        (None, "stopped", True, None, "queued"),
        (None, "finished", True, 0, "finished"),
    ],
)
def test_a_runs_state_follows_its_job(tmp_path, monkeypatch, slurm, status, begun, exit, state):
    monkeypatch.setattr(SlurmJob, "slurm_state", lambda job: slurm)
    folder = RunFolder(tmp_path)
    folder.write_status(state=status, started=1.5, error="its own error")
    folder.write_job(SlurmJob("7", batch=True, before="" if begun else "1.5", exit=exit))
    assert Run(tmp_path).state == state
    if state in ("failed", "killed"):
        with pytest.raises(TrainingFailed, match="own error" if exit else "Slurm job 7 ended"):
            Run(tmp_path).wait()


def test_a_ranks_own_error_is_raised_though_rank_0_was_killed(tmp_path):
    folder = RunFolder(tmp_path)
    folder.logs.mkdir()
    folder.write_status(state="running", started=1.5)
    folder.write_job(SlurmJob("7", batch=False, before="", exit=1))
    for rank, time, message in ((0, 2, "connection lost"), (3, 1, "out of memory")):
        write_json(folder.rank_error(rank), {"rank": rank, "time": time, "message": message})
    with pytest.raises(TrainingFailed, match="Rank 3: out of memory"):
        Run(tmp_path).wait()


def test_a_job_that_asks_for_gpus_does_not_fall_back_on_its_cpus():
    with_gpus = write_script("tiny", out="a", job=Job(nodes=1, gpus_per_node=2))
    assert "devices=cuda" in with_gpus.read_text()
    assert "devices=" not in write_script("tiny", out="b", job=Job(nodes=1)).read_text()
    with pytest.raises(CompanionError, match="too few GPUs"):
        write_script("tiny", "devices=0", out="c", job=Job(nodes=1, gpus_per_node=2))
