"""The generated script on a real cluster of two nodes, which has no network."""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from companion import CompanionError, Run
from companion.errors import TrainingFailed
from companion.launch.foreground import train_in_foreground
from companion.launch.slurm import Job, submit, write_script
from companion.recipe import load_recipe
from companion.run import RunFolder
from tests.data.mock_hub import NAME, Handler, mock_hub
from tests.data.test_streamed import COMPANION_WITH_SMALL_SHARDS
from tests.helpers import (
    COMPANION,
    SMALL,
    assert_close,
    has_ended,
    losses,
    metrics,
    steps_taken,
    story_texts,
    train,
    wait_until,
    weights,
)
from tests.launch.cluster import ask, clear_queue, job_field, two_nodes

pytestmark = pytest.mark.slow
ENDLESS = ["steps=1000000", "save_every=0"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class ModelHandler(Handler):
    """A model's files are cached under their ETags, which must be hashes."""

    def send_file(self, name):
        body = self.server.files[name]
        self.reply(200, body, {"ETag": hashlib.sha1(body).hexdigest()})


@pytest.fixture(scope="module")
def cluster():
    with two_nodes():
        yield


@pytest.fixture(autouse=True)
def _empty_queue(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    clear_queue()


def queue(out, data, *overrides, **options):
    job = Job(nodes=2, env=LOOPBACK, **options)
    return submit(write_script("tiny", *SMALL, f"data.train={data}", *overrides, out=out, job=job))


@contextmanager
def paused_after(out, step):
    """Hold rank 0 still, so that the run cannot finish while a signal is on its way."""
    wait_until(lambda: steps_taken(out) > step)
    rank = psutil.Process(RunFolder(out).read_status()["pid"])
    rank.suspend()
    try:
        yield rank
    finally:
        rank.resume()


def release(job):
    """Cut Slurm's two minutes short. A node refuses a job in the second in which it ended it."""
    ask("scontrol", "update", f"JobId={job}", "StartTime=now+3")


def requeued(job, times):
    return (job_field(job, "Restarts"), job_field(job, "JobState")) == (str(times), "PENDING")


def test_a_job_that_is_warned_twice_ends_with_the_right_weights(tmp_path, model_folder, capsys):
    """With a model and a data set from the hub, which only `prepare` can reach."""
    rows = "".join(json.dumps({"text": text}) + "\n" for text in story_texts(60))
    data = tmp_path / "train.jsonl"
    data.write_text(rows)
    files = {path.name: path.read_bytes() for path in (*model_folder.iterdir(), data)}
    places = {"HF_HOME": str(tmp_path / "the hub"), "COMPANION_CACHE": str(tmp_path / "a cache")}
    common = ["seq_len=32", "batch_size=4", "steps=120", "optimizer=adamw", "lr=0.001"]
    common += ["log_every=1", "eval_every=0", "devices=cpu"]
    recipe = ["tiny", *common, f"init_from={NAME}", f"data.train={NAME}"]
    with mock_hub(files) as hub:
        hub.RequestHandlerClass = ModelHandler
        environment = os.environ | places | {"HF_ENDPOINT": hub.url}
        environment.pop("HF_HUB_CACHE", None)
        prepare = [sys.executable, "-c", COMPANION_WITH_SMALL_SHARDS, "prepare", *recipe]
        subprocess.run(prepare, env=environment, check=True)

    out = tmp_path / "my runs" / 'it\'s "100%j" $(touch x) $$ $local_rank #第一'
    options = [f"--env={name}={value}" for name, value in LOOPBACK.items()]
    # The first warning comes before the trainer has started, and so before it clears `.stop`.
    early = '[[ $SLURM_RESTART_COUNT ]] || scancel --batch --signal=USR1 "$SLURM_JOB_ID"'
    options += ["--nodes=2", "--time=60", f"--setup={early}", f"--out={out}", "--submit"]
    command = [*COMPANION, "slurm", *recipe, *options]
    job = subprocess.check_output(command, env=environment, text=True).strip()

    with ThreadPoolExecutor() as pool:
        following = pool.submit(Run(out).follow)
        try:
            wait_until(lambda: requeued(job, 1) or following.done())
            assert not following.done(), following.exception()
            release(job)
            with paused_after(out, steps_taken(out) + 3):
                capsys.readouterr()
                ask("scancel", "--full", "--signal=USR1", job)
                wait_until(RunFolder(out).stop_request.exists)
            wait_until(lambda: requeued(job, 2))
            assert Run(out).state == "queued"
            assert 0 < RunFolder(out).checkpoint_steps()[-1] == steps_taken(out) < 120
            wait_until(lambda: "waiting in Slurm's queue" in capsys.readouterr().err)
            assert not following.done()
            release(job)
            following.result()
            wait_until(lambda: job_field(job, "JobState") == "COMPLETED")
        finally:
            clear_queue()

    assert Run(out).state == "finished"
    assert json.loads((out / "env.json").read_text())["world_size"] == 2
    assert [record["step"] for record in metrics(out)] == list(range(1, 121))
    assert not (tmp_path / "x").exists()

    alone = [*common, f"init_from={model_folder}", f"data.train={data}"]
    train_in_foreground(load_recipe("tiny", alone), "alone")
    assert_close(losses(metrics(out)), losses(metrics(tmp_path / "alone")), 1e-5)
    assert_close(weights(out), weights(tmp_path / "alone"), 1e-5)


def test_slurms_own_warning_requeues_and_a_stop_then_cancels(tmp_path, text_file):
    out = tmp_path / "run"
    job = queue(out, text_file, *ENDLESS, time="60")
    with paused_after(out, 0):
        # Where locks do not cross nodes, everybody else finds the folder's lock free.
        (out / ".lock").unlink()
        assert Run(out).state == "running"
        with pytest.raises(CompanionError, match=f"Slurm job {job} is queued or running"):
            train(out, text_file, *ENDLESS)
        ask("scontrol", "update", f"JobId={job}", "TimeLimit=5")
        wait_until(RunFolder(out).stop_request.exists)
    wait_until(lambda: requeued(job, 1))

    run = Run(out)
    assert run.state == "queued"
    run.stop()
    assert (run.wait().state, job_field(job, "JobState")) == ("stopped", "CANCELLED")
    assert RunFolder(out).checkpoint_steps() == [steps_taken(out)]


def test_a_stop_wins_over_a_warning(tmp_path, text_file):
    out = tmp_path / "run"
    job = queue(out, text_file, *ENDLESS)
    with paused_after(out, 0) as rank:
        ask("scancel", "--batch", "--signal=USR1", job)
        wait_until(RunFolder(out).stop_request.exists)
        with pytest.raises(TimeoutError):
            Run(out).stop(timeout=0)
    assert Run(out).wait().state == "stopped"
    wait_until(lambda: job_field(job, "JobState") == "COMPLETED")
    assert job_field(job, "Restarts") == "0"
    assert RunFolder(out).checkpoint_steps() == [steps_taken(out)]
    assert has_ended(rank)


def test_scancel_saves_and_does_not_requeue(tmp_path, text_file):
    out = tmp_path / "run"
    job = queue(out, text_file, *ENDLESS)
    wait_until(lambda: steps_taken(out))
    ask("scancel", job)
    assert Run(out).wait().state == "stopped"
    assert (job_field(job, "JobState"), job_field(job, "Restarts")) == ("CANCELLED", "0")
    assert RunFolder(out).checkpoint_steps() == [steps_taken(out)]


def test_a_killed_rank_ends_the_job_and_is_named(tmp_path, text_file):
    out = tmp_path / "run"
    job = queue(out, text_file, *ENDLESS)
    wait_until(lambda: steps_taken(out))
    rank = psutil.Process(RunFolder(out).read_status()["pid"])
    rank.kill()
    with pytest.raises(TrainingFailed, match=r"Rank 0, on .*, was ended by SIGKILL"):
        Run(out).wait()
    assert (job_field(job, "JobState"), job_field(job, "Restarts")) == ("FAILED", "0")


def test_inside_salloc_it_trains_there_and_then(tmp_path, text_file):
    options = [f"--env={name}={value}" for name, value in LOOPBACK.items()]
    recipe = ["tiny", *SMALL, f"data.train={text_file}", "backend=fsdp"]
    command = [*COMPANION, "slurm", *recipe, *options, "--nodes=2", "--out=run", "--submit"]
    job = ask("salloc", "--nodes=2", *command)
    assert job_field(job, "BatchFlag") == "0"
    assert Run("run").state == "finished"
    train(tmp_path / "alone", text_file)
    assert_close(weights(tmp_path / "run"), weights(tmp_path / "alone"), 1e-5)


def test_a_queued_job_holds_its_folder_until_it_is_stopped(tmp_path, text_file):
    out, name = tmp_path / "run", "a \"b\" 'c' \\d #e $(f)"
    job = queue(out, text_file, name=name, sbatch=["hold"])
    assert ask("squeue", "--noheader", f"--jobs={job}", "--format=%j") == name
    run = Run(out)
    assert (run.state, run.metrics()) == ("queued", [])
    assert "queued" in run._repr_html_()
    with pytest.raises(CompanionError, match=f"Slurm job {job} is queued"):
        queue(out, text_file)

    by_hand = ask("sbatch", "--parsable", out / "job.sh")
    ask("scontrol", "release", by_hand)
    wait_until(lambda: job_field(by_hand, "JobState") == "FAILED")
    assert f"Slurm job {job} already has this run" in RunFolder(out).launch_output()

    run.stop()
    assert (run.wait().state, job_field(job, "JobState")) == ("stopped", "CANCELLED")
    train(out, text_file)
    assert run.state == "finished"


def test_a_failure_before_the_trainer_is_not_hidden_by_an_old_status(tmp_path, text_file):
    out = tmp_path / "back\\slash %j"
    train(out, text_file)
    queue(out, text_file, setup=["no-such-command"])
    with pytest.raises(TrainingFailed, match="no-such-command: command not found"):
        Run(out).wait()
    assert Run(out).state == "failed"


def test_slurms_refusal_is_passed_on(tmp_path, text_file):
    with pytest.raises(CompanionError, match=r"(?i)invalid partition"):
        queue(tmp_path / "run", text_file, partition="nowhere")
