"""The tensor- and pipeline-parallel scripts, and the function that starts them, on real ranks."""

import json
import sys
from argparse import Namespace

import psutil
import pytest
import torch

from companion.course.ranks import torchrun
from companion.course.scripts import unsharded
from companion.errors import CompanionError, TrainingFailed
from companion.model import LlamaConfig
from tests.helpers import has_ended

SCRIPTS = "companion.course.scripts"

# One start serves every variant. A slip is made by changing one line of the script's own source.
VARIANTS = """
import inspect, json, sys
import torch.distributed as dist
from companion.course.scripts import pipeline_parallel, tensor_parallel, unsharded

device, reports = unsharded.join(), {}
for name, (script, flags, slip) in json.loads(sys.argv[1]).items():
    source, space = inspect.getsource(globals()[script]), {"__name__": script}
    if slip:
        assert source.count(slip[0]) == 1, slip
        source = source.replace(*slip)
    exec(source, space)
    options = pipeline_parallel.parser().parse_args(flags)
    reports[name] = unsharded.compare(space["step"], options, device)["errors"]
if dist.get_rank() == 0:
    print(json.dumps(reports), flush=True)
with unsharded.clean_exit():
    dist.barrier()
    unsharded.leave_group()
"""


def last_line(printed):
    return json.loads(printed.splitlines()[-1])


@pytest.fixture
def without_torchrun(monkeypatch):
    """Start the ranks as on Windows."""
    monkeypatch.setattr(sys.modules["companion.launch.torchrun"], "TORCHRUN_WORKS", False)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["tensor_parallel", "pipeline_parallel"])
def test_two_ranks_hold_half_each_and_give_the_unsharded_gradients(script):
    report = last_line(torchrun("-m", f"{SCRIPTS}.{script}", "--json"))
    assert report["ranks"] == 2
    assert len(report["errors"]) == 4 * 9 + 2
    assert max(report["errors"].values()) < 1e-5
    assert 0.5 < report["held"] / report["parameters"] < 0.55


@pytest.mark.slow
def test_other_shapes_are_right_and_slips_are_caught(tmp_path, without_torchrun):
    tensor, pipeline, small = "tensor_parallel", "pipeline_parallel", ["--layers=2"]
    untie = ("if model.config.tie_embeddings", "if False")
    right = {
        "tensor, untied": (tensor, [*small, "--untied"], None),
        "tensor, one key head each": (tensor, [*small, "--heads=6", "--kv-heads=2"], None),
        "pipeline, untied": (pipeline, [*small, "--untied", "--micro-batches=2"], None),
        "gpipe": (pipeline, [*small, "--schedule=gpipe", "--micro-batches=8"], None),
    }
    wrong = {
        "tensor, not tied again": (tensor, small, untie),
        "pipeline, ends not summed": (pipeline, small, untie),
        "averaged twice": (pipeline, small, ("scale_grads=False", "scale_grads=True")),
        "mean of means": (pipeline, small, ("/ count,", "/ (targets != IGNORE).sum() / 4,")),
    }
    (tmp_path / "variants.py").write_text(VARIANTS)
    reports = last_line(torchrun(tmp_path / "variants.py", json.dumps(right | wrong)))
    worst = {name: max(errors.values()) for name, errors in reports.items()}
    assert all(worst[name] < 1e-5 for name in right), worst
    assert all(worst[name] > 0.1 for name in wrong), worst
    assert "lm_head.weight" in reports["tensor, untied"]


@pytest.mark.slow
def test_a_refusal_reaches_the_caller_as_one_sentence(without_torchrun):
    with pytest.raises(CompanionError, match=r"^3 blocks cannot be shared evenly by 2 stages"):
        torchrun("-m", f"{SCRIPTS}.pipeline_parallel", "--layers=3")


@pytest.mark.slow
def test_a_failing_rank_gives_its_own_error_and_the_other_is_ended(tmp_path):
    script = tmp_path / "a folder" / "fails.py"
    script.parent.mkdir()
    script.write_text(
        "import os, pathlib, sys, time\n"
        "pid = pathlib.Path(sys.argv[1])\n"
        "if os.environ['RANK'] == '0':\n"
        "    pid.write_text(str(os.getpid()))\n"
        "    time.sleep(600)\n"
        "while not (pid.exists() and pid.read_text()):\n"
        "    time.sleep(0.05)\n"
        "raise ValueError('the second rank is unwell')\n"
    )
    with pytest.raises(TrainingFailed, match="the second rank is unwell") as raised:
        torchrun(script, tmp_path / "pid")
    assert "ChildFailedError" not in str(raised.value)
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or has_ended(psutil.Process(pid))


def test_ranks_that_never_end_are_ended(tmp_path, without_torchrun):
    (tmp_path / "waits.py").write_text("import time\ntime.sleep(600)\n")
    before = set(psutil.Process().children())
    with pytest.raises(TrainingFailed, match="still going after"):
        torchrun(tmp_path / "waits.py", timeout=0.2)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"n_kv_heads": 1}, "n_kv_heads=1"),
        ({"hidden_dim": 99}, "hidden_dim=99"),
        ({"vocab_size": 257}, "vocab_size=257"),
    ],
)
def test_a_tensor_split_that_does_not_divide_is_refused(changes, named):
    from companion.course.scripts.tensor_parallel import check_split

    shape = {"vocab_size": 256, "dim": 64, "n_layers": 1, "n_heads": 8}
    check_split(LlamaConfig(**shape), 2)
    with pytest.raises(CompanionError, match=named):
        check_split(LlamaConfig(**shape | changes), 2)


@pytest.mark.parametrize("micro_batches", [-2, 0, 1, 3, 16])
def test_micro_batches_that_do_not_fit_are_refused(micro_batches):
    from companion.course.scripts.pipeline_parallel import check_split

    with pytest.raises(CompanionError, match="must divide the 8 rows"):
        check_split(Namespace(layers=4, micro_batches=micro_batches), 2)


def test_the_judge_gives_small_missing_or_nan_gradients_no_allowance():
    right = torch.tensor([1e-9, -2e-9])
    assert unsharded.relative_error(right.clone(), right) == 0
    for wrong in (None, right[:1], 0 * right, 1.001 * right, right * torch.nan):
        assert unsharded.relative_error(wrong, right) > unsharded.TOLERANCE
