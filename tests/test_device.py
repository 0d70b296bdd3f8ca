from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from companion import device
from companion.device import devices_for_ranks, pick_dtype
from companion.errors import CompanionError
from companion.recipe import load_recipe
from companion.train import tuned


@pytest.fixture
def machine(monkeypatch):
    """Make PyTorch report other hardware. Nothing runs on it."""

    def simulate(gpus=0, apple=False, bfloat16=True, amd=(), flagged=()):
        def properties(gpu):
            target = amd[gpu.index or 0] if amd else "NVIDIA"
            return SimpleNamespace(gcnArchName=target, is_integrated=int(gpu.index in flagged))

        gpus = gpus or len(amd)
        monkeypatch.setattr(torch.version, "hip", "7.2.53211" if amd else None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: bfloat16)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: apple)
        monkeypatch.setattr(device, "first_kernel_failure", lambda gpu: "")

    return simulate


@pytest.mark.parametrize(
    ("hardware", "devices", "nproc", "expected"),
    [
        ({}, "auto", None, ["cpu"]),
        ({}, "auto", 2, ["cpu", "cpu"]),
        ({"apple": True}, "auto", None, ["mps"]),
        ({"gpus": 3}, "auto", None, ["cuda:0", "cuda:1", "cuda:2"]),
        ({"gpus": 3}, "auto", 1, ["cuda:0"]),
        ({"gpus": 3}, [2, 0], None, ["cuda:2", "cuda:0"]),
        ({"gpus": 3}, "cpu", None, ["cpu"]),
    ],
)
def test_every_gpu_is_used_unless_told_otherwise(machine, hardware, devices, nproc, expected):
    machine(**hardware)
    assert list(map(str, devices_for_ranks(devices, nproc))) == expected


@pytest.mark.parametrize(
    ("gpus", "devices", "nproc"),
    [(0, "cuda", None), (0, "mps", None), (2, [2], None), (2, "auto", 3)],
)
def test_a_gpu_that_is_not_there_is_refused(machine, gpus, devices, nproc):
    machine(gpus)
    with pytest.raises(CompanionError, match="GPU"):
        devices_for_ranks(devices, nproc)


def test_auto_dtype(machine):
    assert pick_dtype("auto", torch.device("cpu")) == torch.float32
    machine(gpus=1)
    assert pick_dtype("auto", torch.device("cuda")) == torch.bfloat16
    machine(gpus=1, bfloat16=False)
    assert pick_dtype("auto", torch.device("cuda")) == torch.float16


@pytest.mark.parametrize(
    ("hardware", "devices", "expected"),
    [
        ({"amd": ["gfx1100", "gfx1100", "gfx1036"]}, "auto", [0, 1]),
        ({"amd": ["gfx90c:xnack-", "gfx1201"]}, "cuda", [1]),
        ({"amd": ["gfx1030", "gfx1030"], "flagged": [0]}, "auto", [1]),  # disguised by an override
        ({"amd": ["gfx1151"], "flagged": [0]}, "auto", [0]),
        ({"amd": ["gfx942", "gfx942"], "flagged": [0, 1]}, "auto", [0, 1]),  # MI300A
        ({"amd": ["gfx1100", "gfx1036"]}, [1, 0], [1, 0]),
    ],
)
def test_an_integrated_gpu_is_left_out_only_beside_a_discrete_one(
    machine, hardware, devices, expected
):
    machine(**hardware)
    assert [device.index for device in devices_for_ranks(devices, None)] == expected


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("gfx906:sramecc+:xnack-", torch.float16),
        ("gfx1030", torch.float16),
        ("gfx90a:sramecc+:xnack-", torch.bfloat16),
        ("gfx1100", torch.bfloat16),
        ("gfx1201", torch.bfloat16),
    ],
)
def test_auto_avoids_bfloat16_that_rocm_only_emulates(machine, target, expected):
    machine(amd=[target])
    assert pick_dtype("auto", torch.device("cuda")) == expected
    assert pick_dtype("bfloat16", torch.device("cuda")) == torch.bfloat16


def test_bfloat16_is_refused_on_a_gpu_without_it(machine, monkeypatch):
    machine(gpus=1, bfloat16=False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    with pytest.raises(CompanionError, match=r"Tesla T4.*no bfloat16.*dtype=auto"):
        pick_dtype("bfloat16", torch.device("cuda"))


@pytest.mark.parametrize(
    ("hardware", "headers", "expected"),
    [
        ({"gpus": 1}, True, True),
        ({"gpus": 1}, False, False),
        ({"gpus": 1, "bfloat16": False}, True, False),
        ({"amd": ["gfx1100"]}, True, True),
        ({"amd": ["gfx906"]}, True, False),
    ],
)
def test_auto_compiles_only_where_triton_can(
    machine, monkeypatch, tmp_path, hardware, headers, expected
):
    machine(**hardware)
    if headers:
        (tmp_path / "Python.h").touch()
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(tuned, "find_spec", lambda name: True)
    monkeypatch.setattr(tuned, "sysconfig", SimpleNamespace(get_path=lambda name: tmp_path))
    assert tuned.compiles(load_recipe("215m"), torch.device("cuda", 0)) is expected
