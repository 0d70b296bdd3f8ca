"""`Trainer` on two real ranks, under each launcher, against one process."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from companion import Run
from companion.data.batches import collate
from companion.errors import TrainingFailed
from companion.launch.torchrun import local_environment
from companion.recipe import load_recipe
from companion.run import RunFolder
from companion.train.deepspeed_config import SHIPPED
from companion.train.rank import load_rows
from tests.helpers import (
    OUR_TESTS,
    TORCHRUN,
    assert_close,
    free_port,
    has_ended,
    losses,
    metrics,
    pause_at,
    wait_until,
    weights,
)
from tests.train.hf.models import SETTINGS, run, what_ran

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed, and so Linux"),
]

# Five rows make shares of three and two.
SFT = ["objective=sft", "seq_len=128", "steps=12", "batch_size=5", "micro_batch_size=2"]
SFT += ["grad_clip=0.5", "eval_batches=1", "save_every=4"]
# At a higher rate this sharp model grows rounding alone to 1e-5 of the gradient's norm: two runs of
# our own loop then part that far, if their micro-batches differ.
SFT += ["lr=0.001"]
LLAMA = {
    "ddp": ["backend=ddp"],
    "zero1": ["zero_stage=1"],
    "zero2": ["zero_stage=2", "offload_optimizer=true"],
    "zero1 bfloat16": ["zero_stage=1", "dtype=bfloat16"],  # DeepSpeed has an optimizer just for it
    "zero3 bfloat16": ["zero_stage=3", "dtype=bfloat16"],
}
LORA = ["lora.rank=4", "data.packing=true", "steps=6"]
ADAPTING = {
    "lora ddp": [*LORA, "backend=ddp", "activation_checkpointing=true"],
    "lora zero2": [*LORA, "zero_stage=2"],
    "lora zero3": [*LORA, "zero_stage=3"],
    "frozen": ["freeze_except=layers.1", "steps=6", "zero_stage=3", "dtype=bfloat16"],
}
QWEN = ["zero_stage=3", "activation_checkpointing=true"]


def command(out, data, *settings):
    return ["train", "tiny", *SETTINGS, *SFT, f"data.train={data}", *settings, "--out", str(out)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, chat_file, model_folder, qwen):
    """Under torchrun, on real conversations where they are at hand, with no compiler: fault 29."""
    folder, real = tmp_path_factory.mktemp("trainer"), os.environ.get("COMPANION_TEST_DATA")
    data = Path(real, "instruct/oasst_messages.jsonl").absolute() if real else chat_file
    llama = f"init_from={model_folder}"
    run(folder / "our loop", data, *SFT, llama, "trainer=companion")
    run(folder / "one", data, *SFT, llama)
    run(folder / "qwen alone", data, *SFT, f"init_from={qwen}", "eval_every=12")
    run(folder / "our lora", data, *SFT, llama, *LORA, "trainer=companion")

    jobs = {name + again: [llama, *LLAMA[name]] for name in LLAMA for again in ("", "@8")}
    jobs |= {
        "zero3": [llama, "zero_stage=3"],
        "qwen": [f"init_from={qwen}", *QWEN, "eval_every=12"],
    }
    jobs |= {name: [llama, *settings] for name, settings in ADAPTING.items()}
    jobs |= {f"{name}@4": jobs[name] for name in ("lora zero2", "lora zero3")}
    jobs |= {"unconnected": [llama]}
    commands = [command(folder / name, data, *settings) for name, settings in jobs.items()]
    (folder / "jobs.json").write_text(json.dumps(commands))
    bare = {"PATH": "", "CXX": "absent", "TORCH_EXTENSIONS_DIR": str(folder / "built")}
    done = subprocess.run(
        [*TORCHRUN, "-m", "tests.train.hf.many_runs", folder / "jobs.json"],
        env=local_environment(2) | bare | OUR_TESTS | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert (folder / "unconnected").exists(), done.stderr[-5000:]
    assert not (folder / "built").exists()
    return SimpleNamespace(folder=folder, data=data)


@pytest.mark.parametrize(
    ("name", "ran"),
    [
        ("one", ("single", 1, None, None)),
        ("ddp", ("ddp", 2, None, None)),
        ("zero1", ("deepspeed", 2, 1, False)),
        ("zero2", ("deepspeed", 2, 2, True)),
        ("zero3", ("deepspeed", 2, 3, False)),
    ],
)
def test_trainer_gives_our_loops_numbers_at_every_step(runs, name, ran):
    ours, theirs = metrics(runs.folder / "our loop"), metrics(runs.folder / name)
    assert max(line["grad_norm"] for line in ours) > 0.5  # so clipping is at work
    for key in ("step", "loss", "lr", "grad_norm"):
        assert_close([line[key] for line in theirs], [line[key] for line in ours], 1e-5)
    assert_close(losses(theirs), losses(ours), 1e-6)
    keys = ("trainer", "backend", "world_size", "zero_stage", "offload_optimizer")
    assert what_ran(runs.folder / name, *keys) == ("transformers", *ran)


@pytest.mark.parametrize("name", LLAMA)
def test_a_resumed_run_ends_as_an_unbroken_one(runs, name):
    resumed, unbroken = runs.folder / f"{name}@8", runs.folder / name
    assert RunFolder(resumed).read_status()["first_step"] == 8
    assert losses(metrics(resumed)) == losses(metrics(unbroken))
    assert_close(weights(resumed), weights(unbroken), 0)


@pytest.mark.parametrize("name", ["lora ddp", "lora zero2", "lora zero3"])
def test_lora_on_packed_rows_gives_our_loops_numbers(runs, name):
    ours, theirs = runs.folder / "our lora", runs.folder / name
    assert_close(losses(metrics(theirs)), losses(metrics(ours)), 1e-5)
    assert_close(weights(theirs), weights(ours), 1e-4)


@pytest.mark.parametrize("name", ["lora zero2", "lora zero3"])
def test_a_sharded_lora_run_resumes_exactly(runs, name):
    resumed = runs.folder / f"{name}@4"
    assert RunFolder(resumed).read_status()["first_step"] == 4
    assert_close(weights(resumed), weights(runs.folder / name), 0)


def test_frozen_weights_come_out_of_bfloat16_shards_unrounded(runs, model_folder):
    before = load_file(model_folder / "model.safetensors")
    for name, weight in weights(runs.folder / "frozen").items():
        assert torch.equal(weight, before[name]) != (".layers.1." in name), name


def test_bfloat16_keeps_float32_weights(runs):
    half = runs.folder / "zero3 bfloat16"
    assert what_ran(half, "dtype") == ("bfloat16",)
    assert_close(losses(metrics(half)), losses(metrics(runs.folder / "one")), 1e-2)
    assert not any(torch.equal(w, w.bfloat16().float()) for w in weights(half).values())


def test_a_sharded_run_leaves_a_whole_stock_model(runs):
    """Fault 22. Its loss on the held-out rows is the one that the shards measured."""
    sharded, alone = RunFolder(runs.folder / "qwen"), RunFolder(runs.folder / "qwen alone")
    _, val = load_rows(sharded, load_recipe(sharded.recipe))
    size = min(len(val), 5)
    batch = collate([val.row(i * len(val) // size) for i in range(size)])
    logits, expected = (
        AutoModelForCausalLM.from_pretrained(folder.model)(batch.inputs).logits
        for folder in (sharded, alone)
    )
    assert_close(logits, expected, 1e-4)
    loss = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())
    assert_close(loss.item(), metrics(sharded.path)[-1]["val_loss"], 1e-6)
    assert what_ran(sharded.path, "parameters") == what_ran(alone.path, "parameters")
    assert Run(sharded.path).samples() == Run(alone.path).samples() != []


def test_unconnected_copies_are_an_error(runs):
    """Fault 23."""
    with pytest.raises(TrainingFailed, match=r"2 processes were asked for.*group of 1"):
        Run(runs.folder / "unconnected").wait()
    assert metrics(runs.folder / "unconnected") == []


def test_killed_under_deepspeed_and_resumed_under_accelerate(runs, qwen, tmp_path):
    out, unbroken = tmp_path / "a run", runs.folder / "qwen"
    place = ["--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    deepspeed = [sys.executable, "-m", "deepspeed.launcher.runner", *place, "--module", "companion"]
    arguments = command(out, runs.data, f"init_from={qwen}", *QWEN)
    variables = local_environment(2) | pause_at(tmp_path, "metrics.jsonl", 6)
    launcher, family = psutil.Popen([*deepspeed, *arguments], env=variables), []
    try:
        wait_until(lambda: (tmp_path / "paused").exists() or launcher.poll() is not None)
        family = launcher.children(recursive=True)
        victim = next(member for member in family if member.environ().get("RANK") == "1")
        victim.kill()
        (tmp_path / "paused").unlink()
        assert launcher.wait()
        wait_until(lambda: all(map(has_ended, family)))
    finally:
        for process in (launcher, *family):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert what_ran(out, "backend", "world_size", "zero_stage") == ("deepspeed", 2, 3)

    # This time the recipe says nothing of DeepSpeed, and accelerate's file does.
    accelerate = [sys.executable, "-m", "accelerate.commands.launch"]
    accelerate += ["--config_file", SHIPPED / "accelerate-zero3.yaml", "--offload_param_device=cpu"]
    accelerate += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    arguments = command(out, runs.data, f"init_from={qwen}")
    subprocess.run(
        [*accelerate, "-m", "companion", *arguments], env=local_environment(2), check=True
    )
    assert what_ran(out, "backend", "world_size", "zero_stage") == ("deepspeed", 2, 3)
    assert what_ran(out, "offload_weights") == (True,)
    assert 4 <= RunFolder(out).read_status()["first_step"] < 12
    assert_close(losses(metrics(out)), losses(metrics(unbroken)), 1e-6)
    assert_close(weights(out), weights(unbroken), 1e-6)
