import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from companion import CompanionError, Run
from companion.course.scripts.full_run import Chain
from companion.files import read_json
from tests.helpers import (
    assert_close,
    has_ended,
    metrics,
    steps_taken,
    train_arguments,
    wait_until,
    weights,
)

# Starts a chain, says which session it is in, and kills that session's one process group.
LAUNCHER = """
import json, os, signal, sys
from companion.course.scripts.full_run import Chain
Chain(sys.argv[1]).start(json.loads(sys.argv[2]))
print(os.getsid(0), flush=True)
os.killpg(0, signal.SIGKILL)
"""


@pytest.fixture
def chain(tmp_path):
    chain = Chain(tmp_path / "a full run")
    yield chain
    chain.stop()


def ending(chain):
    wait_until(lambda: chain.state != "running")
    return chain.state


def started(chain):
    return [event["stage"] for event in chain.events() if event["state"] == "running"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no sessions of this kind")
def test_the_chain_finishes_after_its_launcher_and_session_are_killed(chain, text_file, chat_file):
    words, base, chat, export = (chain.folder / n for n in ("words", "base", "chat", "export"))
    stages = {
        "tokenizer": ["tokenizer", "train", text_file, "--vocab-size", "300", "--out", words],
        "pretrain": train_arguments(base, text_file, f"tokenizer={words}"),
        "sft": train_arguments(chat, chat_file, "objective=sft", f"init_from={base}"),
        "sample": ["generate", chat, "--chat", "--prompt=Hi", "--seed=0", "--max-new-tokens=5"],
        "export": ["export", chat, "--out", export],
    }
    launcher = subprocess.run(
        [sys.executable, "-c", LAUNCHER, chain.folder, json.dumps(stages, default=str)],
        start_new_session=True,
        stdout=subprocess.PIPE,
    )
    assert launcher.returncode == -signal.SIGKILL
    wait_until(lambda: started(chain))
    worker = chain.events()[-1]["pid"]
    assert os.getsid(worker) != int(launcher.stdout)  # so a hang-up does not reach it either

    chain.start(stages)  # as a new notebook would
    assert ending(chain) == "finished", chain.wait()
    assert started(chain) == chain.finished() == list(stages)
    assert {event["pid"] for event in chain.events()[1:]} == {worker}
    assert chain.output("sample")
    assert (export / "model.safetensors").read_bytes() == (
        chat / "model" / "model.safetensors"
    ).read_bytes()
    with pytest.raises(AssertionError):
        assert_close(weights(chat), weights(base), 1e-4)

    # Had it been killed between the export's last file and the record of that, it would go on.
    cut = read_json(chain.file) | {"events": chain.events()[:-1]}
    chain.file.write_text(json.dumps(cut))
    assert chain.state == "killed"
    chain.start(stages)
    assert ending(chain) == "finished"


@pytest.mark.slow
def test_a_stop_and_a_crash_start_nothing_else_and_the_same_call_resumes(chain, text_file):
    run = chain.folder / "run"
    endless = train_arguments(run, text_file, "steps=1000000", "save_every=0")
    stages = {"first": ["--help"], "train": endless, "last": ["--help"]}
    chain.start(stages)
    wait_until(lambda: steps_taken(run) or chain.state != "running")
    with pytest.raises(CompanionError, match="Stop it first"):
        chain.start(stages | {"last": ["doctor"]})
    chain.stop()
    assert (chain.state, Run(run).state) == ("stopped", "stopped")
    before = metrics(run)

    chain.start(stages)
    wait_until(lambda: len(metrics(run)) > len(before) or chain.state != "running")
    status = read_json(run / "status.json")
    assert status["first_step"] == before[-1]["step"]
    assert metrics(run)[: len(before)] == before

    trainer = psutil.Process(status["pid"])
    psutil.Process(chain.events()[-1]["pid"]).kill()
    wait_until(lambda: has_ended(trainer))
    with pytest.raises(CompanionError, match="killed during `train`"):
        chain.wait()
    assert started(chain) == ["first", "train", "train"]


def test_a_failure_shows_the_stages_own_error_and_can_be_mended(chain):
    stages = {"first": ["--help"], "typo": ["prepare", "tiny", "step=3"], "last": ["--help"]}
    assert chain.state == "new"
    chain.start(stages)
    with pytest.raises(CompanionError, match=r"`typo` failed.*Did you mean steps\?"):
        chain.wait()
    assert (chain.state, started(chain)) == ("failed", ["first", "typo"])

    with pytest.raises(CompanionError, match=r"`first` .* has already finished"):
        chain.start(stages | {"first": ["doctor"]})
    mended = {"first": ["--help"], "typo": ["prepare", "--help"]}
    chain.start(mended)
    assert (ending(chain), started(chain)) == ("finished", ["first", "typo", "typo"])

    events = chain.events()
    chain.start(mended)
    assert chain.events() == events
