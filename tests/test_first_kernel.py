"""A GPU that PyTorch sees and cannot compute on. A stand-in for torch fails in a real process."""

import pytest
import torch

from companion import device
from companion.device import devices_for_ranks, first_kernel_failure, pick_devices
from companion.errors import CompanionError
from companion.inference.loading import load
from companion.launch.as_rank import _own_device
from companion.recipe import load_recipe
from tests.helpers import planted, save_base

TORCH = """
import os, sys, time, types
if sys.orig_argv[-1].startswith("cuda:"):
    with open({log!r}, "a") as log:
        print(sys.orig_argv[-1], file=log)

    class Matrix:
        __matmul__ = sum = lambda self, *_: self
        item = lambda self: result

    def ones(*shape, device):
        exec({behaviours!r}[int(device[-1])], globals())
        return Matrix()

    result, cuda = 64**3, types.SimpleNamespace(is_available=lambda: True)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda, ones=ones)
"""
WORKS = "pass"
RAISES = "raise RuntimeError('HIP error: invalid device function\\nHIP kernel errors might be')"
ABORTS = "print('rocBLAS error: Cannot read TensileLibrary.dat', file=sys.stderr); os.abort()"


def as_in_a_new_process():
    first_kernel_failure.cache_clear()
    device._warn_once.cache_clear()


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Give the machine a GPU for each behaviour. Return the file that lists the GPUs tried."""

    def install(*behaviours):
        source = TORCH.format(log=str(tmp_path / "tried"), behaviours=behaviours)
        for name, value in planted(tmp_path, source).items():
            monkeypatch.setenv(name, value)
        kinds = list(dict.fromkeys(behaviours))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(behaviours))
        monkeypatch.setattr(device, "is_integrated", lambda gpu: False)
        monkeypatch.setattr(device, "gfx_target", lambda gpu: kinds.index(behaviours[gpu.index]))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: "Radeon")
        return tmp_path / "tried"

    monkeypatch.setenv("COMPANION_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    as_in_a_new_process()
    yield install
    as_in_a_new_process()


def chosen(devices="auto", nproc=None):
    return [str(each) for each in devices_for_ranks(devices, nproc)]


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        (RAISES, "HIP error: invalid device function"),
        (ABORTS, "Cannot read TensileLibrary.dat"),
        ("os._exit(9)", "status 9"),
        ("result = 0", "wrong result"),
    ],
)
def test_auto_moves_to_the_cpu_and_says_why_once(gpus, capsys, behaviour, reason):
    tried = gpus(behaviour)
    assert (chosen(), chosen(nproc=2)) == (["cpu"], ["cpu", "cpu"])
    said = capsys.readouterr().err
    assert said.count(reason) == said.count("runs on the CPU") == 1
    assert tried.read_text().split() == ["cuda:0"]
    assert pick_devices() == [torch.device("cuda", 0)]  # so the doctor still examines it


def test_a_model_is_loaded_onto_the_cpu_too(gpus, tmp_path, tokenizer):
    gpus(ABORTS)
    model, _ = load(save_base(tmp_path / "model", tokenizer))
    assert model.device.type == "cpu"


def test_the_other_gpus_are_still_used(gpus, capsys):
    gpus(ABORTS, WORKS)
    assert chosen() == chosen([1]) == ["cuda:1"]
    assert "CPU" not in capsys.readouterr().err


@pytest.mark.parametrize("devices", ["cuda", [0]])
def test_a_gpu_that_was_asked_for_is_refused(gpus, devices):
    gpus(ABORTS)
    with pytest.raises(CompanionError, match=r"cuda:0, fails its first kernel: rocBLAS.*doctor"):
        chosen(devices)


def test_a_launchers_rank_and_a_slurm_job_never_move_to_the_cpu(gpus, monkeypatch):
    gpus(ABORTS)
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(CompanionError, match="first kernel"):
        _own_device(load_recipe("tiny"))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(CompanionError, match="first kernel"):
        chosen()
    assert chosen("cpu") == ["cpu"]


def test_a_kind_of_gpu_that_has_passed_is_not_tried_again_and_one_that_failed_is(gpus):
    tried = gpus(WORKS, WORKS, RAISES)
    for _ in range(2):
        as_in_a_new_process()
        assert chosen() == ["cuda:0", "cuda:1"]
    assert tried.read_text().split() == ["cuda:0", "cuda:2", "cuda:2"]


def test_a_full_gpu_is_not_taken_for_a_broken_one(gpus, tmp_path):
    gpus("raise RuntimeError('CUDA error: out of memory')")
    assert chosen() == ["cuda:0"]
    assert not (tmp_path / "cache").exists()


def test_the_real_pytorch_passes_the_trial(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("sys.argv", ["-c", "cpu"])
    exec(device.FIRST_KERNELS, {})
    assert "it works" in capsys.readouterr().out
