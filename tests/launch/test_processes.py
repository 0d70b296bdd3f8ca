"""Real processes, real torchrun and real signals."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from companion import CompanionError, Run, launch
from companion.errors import TrainingFailed
from companion.files import read_json
from companion.run import RunFolder
from tests.helpers import (
    COMPANION,
    SMALL,
    assert_close,
    has_ended,
    losses,
    metrics,
    pause_at,
    repeatable,
    running,
    steps_taken,
    train,
    train_arguments,
    wait_until,
    weights,
)

ENDLESS = ["steps=1000000", "save_every=0"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def test_two_ranks_give_one_processs_losses_in_an_awkward_place(tmp_path, chat_file):
    """Faults 2 and 30: uneven rows, an ASCII locale, and spaces and Chinese in the paths."""
    overrides = ["objective=sft", "steps=20", "batch_size=5", "eval_every=10"]
    one = train(tmp_path / "one", chat_file, *overrides)

    out = tmp_path / "my $$ runs" / "第一 (2)"
    data = tmp_path / "les données.jsonl"
    data.write_bytes(chat_file.read_bytes())
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    environment = os.environ | ascii_locale | {"COMPANION_CACHE": str(tmp_path / "a cache")}
    arguments = train_arguments(out, data, *overrides, "micro_batch_size=1")
    subprocess.run([*COMPANION, *arguments, "--nproc", "2"], env=environment, check=True)

    assert_close(repeatable(metrics(out)), repeatable(one), 1e-5)
    env = json.loads((out / "env.json").read_text())
    assert (env["backend"], env["world_size"]) == ("ddp", 2)


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_killed_twice_ends_bit_equal(tmp_path, text_file, nproc):
    """Fault 19: with dropout, over several epochs, and once in the middle of a save."""
    overrides = [
        "steps=80",
        "batch_size=16",
        "save_every=7",
        "eval_every=25",
        "model.dropout=0.1",
        "optimizer=muon",
    ]
    out, run = tmp_path / "killed", RunFolder(tmp_path / "killed")
    arguments = [*train_arguments(out, text_file, *overrides), "--nproc", str(nproc)]
    for moment in [("metrics.jsonl", 19), (".step-000056.partial", 1)]:
        with running(arguments, env=os.environ | pause_at(tmp_path, *moment)) as process:
            wait_until((tmp_path / "paused").exists)
            family = process.children(recursive=True)
            process.kill()
            process.wait()
            wait_until(lambda family=family: all(map(has_ended, family)))
        assert Run(out).state == "killed"
    assert run.checkpoint_steps()[-1] == 49 and any(run.checkpoints.glob(".*.partial"))
    kept = run.metrics.read_bytes().splitlines()[: run.checkpoint_steps()[-1] + 1]
    subprocess.run([*COMPANION, *arguments], check=True)

    whole = tmp_path / "whole"
    subprocess.run(
        [*COMPANION, *train_arguments(whole, text_file, *overrides), "--nproc", str(nproc)],
        check=True,
    )
    assert_close(weights(out), weights(whole), 0)
    assert repeatable(metrics(out)) == repeatable(metrics(whole))
    assert [record["step"] for record in metrics(out)] == list(range(81))
    assert run.metrics.read_bytes().splitlines()[: len(kept)] == kept
    assert run.samples.read_bytes() == (whole / "samples.jsonl").read_bytes()


@posix_only
@pytest.mark.parametrize(
    ("name", "nproc"), [("SIGTERM", 1), pytest.param("SIGINT", 2, marks=pytest.mark.slow)]
)
def test_a_signal_saves_and_stops(tmp_path, text_file, name, nproc):
    arguments = [*train_arguments(tmp_path, text_file, *ENDLESS), "--nproc", str(nproc)]
    with running(arguments, start_new_session=True) as process:
        wait_until(lambda: steps_taken(tmp_path) >= 3)
        family = process.children(recursive=True)
        process.stderr.close()  # as a `tee` does when Ctrl-C reaches it
        os.killpg(process.pid, getattr(signal, name))  # as a terminal sends Ctrl-C
        assert process.wait() == 130
    wait_until(lambda: all(map(has_ended, family)))
    assert Run(tmp_path).state == "stopped"
    assert RunFolder(tmp_path).checkpoint_steps() == [steps_taken(tmp_path)]


@pytest.mark.slow
def test_the_ranks_and_the_lock_die_with_the_trainer(tmp_path, text_file):
    with running([*train_arguments(tmp_path, text_file, *ENDLESS), "--nproc", "2"]) as process:
        wait_until(lambda: steps_taken(tmp_path) >= 3)
        with pytest.raises(CompanionError, match="Another trainer"):
            train(tmp_path, text_file, *ENDLESS)
        family = process.children(recursive=True)
        assert len(family) >= 2
        process.kill()
        wait_until(lambda: all(map(has_ended, family)))
    assert not RunFolder(tmp_path).has_trainer()
    with pytest.raises(TrainingFailed, match="was killed"):
        Run(tmp_path).wait()


@pytest.mark.slow
@posix_only
def test_a_rank_that_is_killed_is_named(tmp_path, text_file):
    with running([*train_arguments(tmp_path, text_file, *ENDLESS), "--nproc", "2"]) as process:
        wait_until(lambda: steps_taken(tmp_path) >= 3)
        family = process.children(recursive=True)
        next(member for member in family if member.environ().get("RANK") == "1").kill()
        assert process.wait() == 1
        assert "Rank 1 was ended by SIGKILL" in process.stderr.read()
    wait_until(lambda: all(map(has_ended, family)))


@pytest.mark.slow
def test_a_failure_raises_the_failing_ranks_own_error(tmp_path, text_file):
    run = launch("tiny", *SMALL, *ENDLESS, data={"train": text_file}, out=tmp_path, nproc=2)
    try:
        wait_until(lambda: steps_taken(tmp_path) >= 3)
        family = psutil.Process(RunFolder(tmp_path).read_status()["pid"]).children(recursive=True)
        (tmp_path / "checkpoints").write_text("in the way")  # only rank 0 will trip over it
    finally:
        run.stop()
    with pytest.raises(TrainingFailed, match="Rank 0: Could not save"):
        run.wait()
    wait_until(lambda: all(map(has_ended, family)))


def test_a_rank_that_cannot_find_the_others_refuses_to_be_one_of_two_copies(
    tmp_path, text_file, cli, monkeypatch
):
    """Fault 23."""
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    outcome = cli(*train_arguments(tmp_path, text_file))
    assert outcome.code == 2
    assert "unconnected copies" in outcome.err


def test_a_launched_run_outlives_its_launcher_and_can_be_stopped_and_resumed(
    tmp_path, text_file, capsys
):
    out, overrides = tmp_path / "a run", [*SMALL, *ENDLESS, f"data.train={text_file}"]
    script = f"import companion; companion.launch('tiny', *{overrides}, out={str(out)!r})"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    run = Run(out)
    try:
        assert re.fullmatch(r"""companion train tiny .* --out ['"].*a run['"]\n""", printed)
        wait_until(lambda: len(run.metrics()) >= 3)
        assert run.state == "running"
        trainer = read_json(out / "status.json")["pid"]
        assert launch("tiny", *overrides, out=out).state == "running"  # as after a kernel restart
        assert read_json(out / "status.json")["pid"] == trainer
        with pytest.raises(CompanionError, match="Another trainer"):
            launch("tiny", *overrides, out=out, lr=0.5)
        with pytest.raises(TimeoutError):
            run.wait(timeout=0.1)
        run.stop()
        assert run.wait().state == "stopped"
        before = losses(run.metrics())

        with pytest.raises(CompanionError, match=r"seed was 0 and is now 5"):
            launch("tiny", *overrides, out=out, seed=5)
        launch("tiny", *overrides, out=out)
        wait_until(lambda: len(run.metrics()) > len(before))
        assert losses(run.metrics())[: len(before)] == before
    finally:
        run.stop()


def test_a_run_can_be_stopped_while_it_prepares(tmp_path, text_file, monkeypatch):
    monkeypatch.setenv("COMPANION_CACHE", str(tmp_path / "cache"))
    for name, value in pause_at(tmp_path, "tokenizer.json").items():
        monkeypatch.setenv(name, value)
    run = launch("tiny", *SMALL, data={"train": text_file}, out=tmp_path / "run")
    wait_until((tmp_path / "paused").exists)
    run.stop()
    assert (run.state, run.metrics()) == ("stopped", [])


def test_ranks_can_start_without_torchrun_as_they_must_on_windows(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(sys.modules["companion.launch.torchrun"], "TORCHRUN_WORKS", False)
    two, one = (train(tmp_path / str(n), text_file, nproc=n) for n in (2, 1))
    assert json.loads((tmp_path / "2/env.json").read_text())["world_size"] == 2
    assert_close(losses(two), losses(one), 1e-5)


def test_launching_a_finished_run_returns_it(tmp_path, text_file):
    before = train(tmp_path, text_file)
    assert launch("tiny", *SMALL, data={"train": text_file}, out=tmp_path).metrics() == before
