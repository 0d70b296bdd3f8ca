"""Every backend, on two real ranks, against one process."""

import json
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from companion import Run
from companion.launch.torchrun import local_environment
from companion.model import load_model
from companion.run import RunFolder
from tests.helpers import (
    COMPANION,
    TORCHRUN,
    assert_close,
    has_ended,
    losses,
    metrics,
    pause_at,
    rewound,
    running,
    train,
    train_arguments,
    wait_until,
    weights,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed, and so Linux"),
]

# Five rows make shares of three and two, and 301 and 35 do not divide by two either.
SFT = [
    "objective=sft",
    "seq_len=128",
    "model.vocab_size=301",
    "model.hidden_dim=35",
    "steps=24",
    "batch_size=5",
    "micro_batch_size=2",
    "grad_clip=0.2",
    "eval_every=12",
    "eval_batches=1",
    "save_every=4",
    "keep_checkpoints=9",
]
BACKENDS = {
    "ddp": ["backend=ddp"],
    "fsdp": ["backend=fsdp"],
    "zero1": ["backend=deepspeed", "zero_stage=1"],
    "zero2": ["backend=deepspeed"],
    "zero3": ["backend=deepspeed", "zero_stage=3"],
}
SAME_RESULT = {
    "zero2 offload": ["zero_stage=2", "offload_optimizer=true"],
    "zero3 offload": ["zero_stage=3", "offload_optimizer=true", "activation_checkpointing=true"],
    "own file": ["deepspeed_config=own.json"],
    "fsdp checkpointing": ["backend=fsdp", "activation_checkpointing=true"],
}
# These differ from plain float32 AdamW, so each also runs again from its own checkpoint.
OTHER_RESULT = {
    "fsdp muon": ["backend=fsdp", "optimizer=muon", "model.tie_embeddings=false"],
    "fsdp float16": ["backend=fsdp", "dtype=float16"],
    "zero2 float16": ["zero_stage=2", "dtype=float16"],
    "zero1 bfloat16": ["zero_stage=1", "dtype=bfloat16"],  # DeepSpeed has an optimizer just for it
    "zero3 bfloat16": ["zero_stage=3", "dtype=bfloat16"],
}
OWN_FILE = {
    "zero_optimization": {
        "stage": 3,
        "offload_param": {"device": "cpu"},
        "reduce_bucket_size": "auto",
    },
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "fp16": {"enabled": "auto"},
    "train_batch_size": "auto",
}


class Runs(NamedTuple):
    folder: Path
    data: Path
    log: str


def on_two_ranks(folder, data, jobs):
    """No compiler can be found, so a run that tried to build anything would fail: fault 29."""
    commands = [train_arguments(folder / name, data, *SFT, *jobs[name]) for name in jobs]
    (folder / "jobs.json").write_text(json.dumps(commands))
    bare = {"PATH": "", "CXX": "absent", "TORCH_EXTENSIONS_DIR": str(folder / "built")}
    done = subprocess.run(
        [*TORCHRUN, Path(__file__).with_name("many_runs.py"), "jobs.json"],
        cwd=folder,
        env=local_environment(2) | bare,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert not (folder / "built").exists()
    return done.stderr


@pytest.fixture(scope="module")
def runs(tmp_path_factory, chat_file):
    """On real conversations, where they are at hand."""
    folder, real = tmp_path_factory.mktemp("backends"), os.environ.get("COMPANION_TEST_DATA")
    data = Path(real, "instruct/oasst_messages.jsonl").absolute() if real else chat_file
    (folder / "own.json").write_text(json.dumps(OWN_FILE), encoding="utf-8-sig")
    train(folder / "one", data, *SFT)
    log = on_two_ranks(folder, data, BACKENDS | SAME_RESULT | OTHER_RESULT)
    return Runs(folder, data, log)


def environment(out):
    return json.loads((out / "env.json").read_text())


@pytest.mark.parametrize("name", [*BACKENDS, *SAME_RESULT])
def test_two_ranks_give_one_processs_numbers_at_every_step(runs, name):
    one, two = metrics(runs.folder / "one"), metrics(runs.folder / name)
    norms = [record["grad_norm"] for record in one[1:]]
    assert min(norms) < 0.2 < max(norms)  # some steps are clipped, and some are not
    for key in ("step", "loss", "val_loss", "grad_norm"):
        assert_close([r[key] for r in two if key in r], [r[key] for r in one if key in r], 1e-5)
    assert_close(weights(runs.folder / name), weights(runs.folder / "one"), 1e-4)


def test_env_json_says_what_really_ran(runs):
    keys = ("backend", "world_size", "zero_stage", "offload_optimizer", "dtype")
    expected = {
        "fsdp float16": ["fsdp", 2, None, None, "float16"],
        "zero1": ["deepspeed", 2, 1, False, "float32"],
        "zero2 offload": ["deepspeed", 2, 2, True, "float32"],
        "own file": ["deepspeed", 2, 3, False, "float32"],
    }
    for name, values in expected.items():
        env = environment(runs.folder / name)
        assert [env.get(key) for key in keys] == values
        assert env["parameters"] == environment(runs.folder / "one")["parameters"]
    assert "the recipe decides these, and not own.json: optimizer." in runs.log


@pytest.mark.parametrize("name", ["fsdp", "zero3", "zero3 bfloat16"])
def test_a_sharded_run_leaves_whole_stock_models(runs, name):
    """Fault 22. Transformers' loss on the held-out rows is the one that the shards measured."""
    from transformers import AutoModelForCausalLM

    from companion.data.batches import collate
    from companion.recipe import load_recipe
    from companion.train.rank import load_rows

    run = RunFolder(runs.folder / name)
    _, val = load_rows(run, load_recipe(run.recipe))
    size = min(len(val), 5)
    batch = collate([val.row(i * len(val) // size) for i in range(size)])
    for folder, step in ((run.model, 24), (run.checkpoint(12), 12)):
        with torch.no_grad():
            logits = AutoModelForCausalLM.from_pretrained(folder)(batch.inputs).logits
            assert_close(load_model(folder)(batch.inputs), logits, 1e-5)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())
        tolerance = 1e-3 if "bfloat16" in name else 1e-6
        assert_close(loss.item(), metrics(run.path)[step]["val_loss"], tolerance)
    assert len(list(run.checkpoint(12).glob("trainer_state-*"))) == 2


def test_sixteen_bits_and_muon_learn_as_they_should(runs, tmp_path):
    one = losses(metrics(runs.folder / "one"))
    for name in ("fsdp float16", "zero2 float16", "zero1 bfloat16", "zero3 bfloat16"):
        assert_close(losses(metrics(runs.folder / name)), one, 3e-3)
        assert losses(metrics(runs.folder / name)) != one
    muon = train(tmp_path, runs.data, *SFT, *OTHER_RESULT["fsdp muon"][1:])
    assert_close(losses(metrics(runs.folder / "fsdp muon")), losses(muon), 1e-5)


def test_any_backend_resumes_any_backends_checkpoint(runs, tmp_path):
    moves = {"one": "zero3", "zero3": "fsdp", "fsdp": "zero1", "zero2": "ddp"}
    jobs = {source: BACKENDS[target] for source, target in moves.items()} | OTHER_RESULT
    for source in [*jobs, "zero1"]:
        rewound(runs.folder / source, tmp_path / source)
    on_two_ranks(tmp_path, runs.data, jobs)
    train(tmp_path / "zero1", runs.data, *SFT)  # and on a different number of ranks
    for source in [*jobs, "zero1"]:
        assert RunFolder(tmp_path / source).read_status()["first_step"] == 16
        tolerance = 0 if source in OTHER_RESULT else 1e-5
        assert_close(weights(tmp_path / source), weights(runs.folder / source), tolerance)


def test_a_missing_shard_is_named_and_the_checkpoint_before_it_used(runs, tmp_path, capsys):
    out = rewound(runs.folder / "zero3", tmp_path / "run")
    next(out.glob("checkpoints/step-000016/trainer_state-00002-*")).unlink()
    train(out, runs.data, *SFT)
    assert "00002-of-00002.safetensors is missing" in capsys.readouterr().err
    assert RunFolder(out).read_status()["first_step"] == 12
    assert_close(weights(out), weights(runs.folder / "zero3"), 1e-5)


@pytest.mark.parametrize("name", ["fsdp", "zero2", "zero3"])
def test_a_killed_rank_ends_the_others_and_the_run_resumes(runs, tmp_path, name):
    """DDP has the same test in tests/launch. ZeRO-1 saves and loads as ZeRO-2 does."""
    arguments = [*train_arguments(tmp_path, runs.data, *SFT, *BACKENDS[name]), "--nproc", "2"]
    with running(arguments, env=os.environ | pause_at(tmp_path, "metrics.jsonl", 7)) as process:
        wait_until((tmp_path / "paused").exists)
        family = process.children(recursive=True)
        victim = next(member for member in family if member.environ().get("RANK") == "1")
        victim.kill()
        (tmp_path / "paused").unlink()
        assert process.wait() == 1
        assert "Rank 1 was ended by SIGKILL" in process.stderr.read()
        wait_until(lambda: all(map(has_ended, family)))
    assert Run(tmp_path).state == "failed"

    subprocess.run([*COMPANION, *arguments], check=True)
    assert 4 <= RunFolder(tmp_path).read_status()["first_step"] < 24
    assert losses(metrics(tmp_path)) == losses(metrics(runs.folder / name))
    assert_close(weights(tmp_path), weights(runs.folder / name), 0)
