"""`companion train` under a launcher of the user's own."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import psutil
import pytest

from companion import Run
from companion.errors import TrainingFailed
from companion.launch.torchrun import local_environment
from companion.run import RunFolder
from tests.helpers import (
    TORCHRUN,
    assert_close,
    has_ended,
    losses,
    metrics,
    planted,
    steps_taken,
    train,
    train_arguments,
    wait_until,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process limits")

# Rank 0 does not watch the launcher, so it can learn of its death only by losing rank 1.
RANK_0_LOOKS_AWAY = """
import os
if os.environ.get("RANK") == "0":
    import companion.processes
    companion.processes.die_with = lambda pid: None
"""


@contextmanager
def ranks_under_torchrun(out, data, *overrides, variables=None):
    arguments = train_arguments(out, data, "steps=1000000", "save_every=0", *overrides)
    command = [*TORCHRUN, "-m", "companion", *arguments]
    environment = local_environment(2) | (variables or {})
    launcher = psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
    ranks = {}
    try:
        before = steps_taken(out)
        wait_until(lambda: steps_taken(out) >= before + 3)
        ranks = {int(child.environ()["RANK"]): child for child in launcher.children()}
        yield launcher, ranks
        wait_until(lambda: all(map(has_ended, ranks.values())))
    finally:
        for process in (launcher, *ranks.values()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.communicate()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_the_deepspeed_launcher_gives_one_processs_losses(tmp_path, text_file):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = ["--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"]
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus=2", *place]
    arguments = train_arguments(tmp_path / "two", text_file, "zero_stage=2")
    printed = subprocess.check_output(
        [*launcher, "--module", "companion", *arguments], env=local_environment(2), text=True
    )
    assert printed.splitlines().count(str(tmp_path / "two/model")) == 1
    assert json.loads((tmp_path / "two/env.json").read_text())["world_size"] == 2
    one = train(tmp_path / "one", text_file)
    assert_close(losses(metrics(tmp_path / "two")), losses(one), 1e-5)


@pytest.mark.slow
@linux_only
def test_a_signal_to_any_rank_saves_and_the_ranks_die_with_their_launcher(tmp_path, text_file):
    with ranks_under_torchrun(tmp_path, text_file) as (launcher, ranks):
        ranks[1].terminate()
        assert launcher.wait() == 0
    assert Run(tmp_path).state == "stopped"
    assert RunFolder(tmp_path).checkpoint_steps() == [steps_taken(tmp_path)]

    with ranks_under_torchrun(tmp_path, text_file) as (launcher, _):
        launcher.kill()
    assert Run(tmp_path).state == "killed"


@pytest.mark.slow
@linux_only
def test_a_run_counts_as_killed_when_another_rank_sees_the_launcher_die_first(tmp_path, text_file):
    out, variables = tmp_path / "run", planted(tmp_path, RANK_0_LOOKS_AWAY)
    with ranks_under_torchrun(out, text_file, variables=variables) as (launcher, _):
        launcher.kill()
        launcher.wait()
    assert RunFolder(out).rank_error(0).exists()  # so rank 0 did meet the broken connection
    assert Run(out).state == "killed"


@pytest.mark.slow
@linux_only
def test_the_error_shown_is_that_of_the_rank_that_failed(tmp_path, text_file):
    with ranks_under_torchrun(tmp_path, text_file, "backend=fsdp") as (launcher, ranks):
        ranks[1].rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))  # too little for its shard
        RunFolder(tmp_path).stop_request.touch()
        assert launcher.wait() == 1
        assert "Error: Rank 1: Could not save" in launcher.stderr.read()
    with pytest.raises(TrainingFailed, match=r"Rank 1: Could not save.*File too large"):
        Run(tmp_path).wait()
    assert RunFolder(tmp_path).checkpoint_steps() == []


@pytest.mark.slow
@linux_only
def test_a_refusal_is_given_once_and_ends_every_rank(tmp_path):
    command = [*TORCHRUN, "-m", "companion", *train_arguments(tmp_path, tmp_path / "absent.txt")]
    done = subprocess.run(command, env=local_environment(2), capture_output=True, text=True)
    assert done.returncode
    assert sum(line.startswith("Error: ") for line in done.stderr.splitlines()) == 1


def test_nproc_must_agree_with_the_launcher(tmp_path, text_file, cli, monkeypatch):
    launcher = {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0", "MASTER_PORT": "0"}
    for name, value in (launcher | {"MASTER_ADDR": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    outcome = cli(*train_arguments(tmp_path, text_file), "--nproc", "4")
    assert (outcome.code, "started 2 processes" in outcome.err) == (2, True)
