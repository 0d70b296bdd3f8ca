"""A PyTorch built with USE_DISTRIBUTED=0, and the two names of DDP's option for buffers."""

import json
import os
import subprocess
import sys
import warnings

import pytest
import torch.distributed as dist

from companion.train.backends import ddp
from tests.helpers import OUR_TESTS, planted, train_arguments
from tests.train.two_ranks import backend_for

# Such a build lacks these functions of `torch._C`. They make its distributed modules, and PyTorch's
# Python asks for them to learn what it has.
BUILT_WITHOUT = """
from importlib.machinery import ExtensionFileLoader
load = ExtensionFileLoader.exec_module
def without_distributed(loader, module):
    load(loader, module)
    if module.__name__ == "torch._C":
        for name in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
            vars(module).pop(name, None)
ExtensionFileLoader.exec_module = without_distributed
"""
PROGRAM = """
import contextlib, importlib, io, json, os, pkgutil, sys
import torch, companion
from companion.cli import main

assert not hasattr(torch.distributed, "init_process_group")
assert "torch._C._distributed_c10d" not in sys.modules
for_ranks = ("companion.train.backends.fsdp", "companion.course.scripts", "companion.train.hf")
for module in pkgutil.walk_packages(companion.__path__, "companion."):
    if not module.name.startswith(for_ranks) and not module.name.endswith("setup_cell"):
        importlib.import_module(module.name)

endings = []
for variables, sys.argv[1:] in json.load(sys.stdin):
    os.environ.update(variables)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            main()
            status = 0
        except SystemExit as ended:
            status = ended.code or 0
    endings.append([status, said.getvalue()])
print(json.dumps(endings))
"""
LAUNCHER = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
LAUNCHER |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.mark.slow
def test_one_device_needs_no_distributed_and_several_ranks_are_refused(tmp_path, chat_file):
    def training(name, *changes):
        return train_arguments(tmp_path / name, chat_file, "steps=2", "eval_every=2", *changes)

    run = str(tmp_path / "ours")
    working = [
        training("ours"),
        training("ours", "steps=4"),  # it resumes
        training("muon", "optimizer=muon", "activation_checkpointing=true"),
        training("lora", "objective=sft", "seq_len=128", "lora.rank=2"),
        ["generate", run, "--prompt", "Once"],
        ["health", run],
        ["plan", f"{run}/recipe.yaml"],
    ]
    refused = [
        ({}, [*training("refused"), "--nproc", "2"]),
        ({}, training("refused", "backend=fsdp")),
        ({}, training("refused", "zero_stage=2")),
        ({}, training("refused", "trainer=transformers")),
        (LAUNCHER, training("refused")),
    ]
    environment = os.environ | planted(tmp_path, BUILT_WITHOUT)
    environment["PYTHONPATH"] += os.pathsep + OUR_TESTS["PYTHONPATH"]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        input=json.dumps([*(({}, command) for command in working), *refused]),
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    endings = json.loads(done.stdout.splitlines()[-1])
    for status, said in endings[: len(working)]:
        assert status == 0, said
    assert "The time is unknown" not in done.stdout
    for status, said in endings[len(working) :]:
        assert status == 2 and "needs torch.distributed" in said and "--nproc 1" in said
    assert not (tmp_path / "refused").exists()


@pytest.fixture
def a_group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp_sends_no_buffers_and_uses_nothing_deprecated(a_group_of_one):
    with warnings.catch_warnings(action="error", category=FutureWarning):
        assert backend_for(world_size=2).forward.broadcast_buffers is False


def test_an_older_ddp_gets_the_older_option(a_group_of_one, monkeypatch):
    def older(module, device_ids, broadcast_buffers=True, find_unused_parameters=False):
        module.broadcast_buffers = broadcast_buffers
        return module

    monkeypatch.setattr(ddp, "DistributedDataParallel", older)
    assert backend_for(world_size=2).forward.broadcast_buffers is False
