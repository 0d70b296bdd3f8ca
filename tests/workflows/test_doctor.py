"""`companion doctor` with its real processes: on this machine, and with faults planted in them."""

import json
import os
import platform
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from types import SimpleNamespace

import psutil
import pytest
import torch

from companion.device import pick_devices
from companion.workflows import doctor as checks
from companion.workflows.doctor.devices import judge_all_reduce
from companion.workflows.doctor.machine import Finding, Machine, probe
from tests.helpers import COMPANION, has_ended, running, wait_until

# The error texts in this file are those of public bug reports.
SHADOWED = (
    "libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4, version libnvJitLink.so.12"
)
FAULT = (
    "Memory access fault by GPU node-2 (Agent handle: 0x5640a8bb1980) on address 0x7feea09c5000. "
    "Reason: Page not present or supervisor privilege."
)

# Three Radeons: one that the build has no kernels for, one that faults, and one integrated.
RADEONS = f"""
import contextlib, os, sys, types
called = [word.rpartition(":")[2] for word in sys.orig_argv]
if "survey" in called or "compare" in called:
    import torch
    targets = ["gfx1031", "gfx1100", "gfx1036"]
    torch.version.hip, torch.version.cuda = "6.2.41133", None
    cuda = torch.cuda
    cuda.is_available, cuda.device_count = lambda: "survey" in called, lambda: 3
    cuda.device, cuda.set_device = contextlib.nullcontext, lambda device: None
    cuda.get_arch_list = lambda: ["gfx90a", "gfx1030", "gfx1100"]
    cuda.get_device_name = lambda gpu: "Radeon"
    cuda.get_device_properties = lambda gpu: types.SimpleNamespace(
        gcnArchName=targets[gpu.index], is_integrated=0, total_memory=2**34
    )
    move = torch.Tensor.to

    def first_kernel(tensor, *where):
        if where[0] == torch.device("cuda:0"):
            raise RuntimeError("HIP error: invalid device function\\nHIP kernel errors might be")
        if where[0] == torch.device("cuda:1"):
            print({FAULT!r}, file=sys.stderr)
            os.abort()
        return move(tensor, *where)

    torch.Tensor.to = first_kernel
"""

# One rank never joins in, unless direct copies between devices are off.
STUCK_RANK = """
import os, sys, time
if os.environ.get("RANK") == "1" and not os.environ.get("NCCL_P2P_DISABLE"):
    import torch.distributed
    torch.distributed.all_reduce = lambda values: time.sleep(3600)
"""

# A PyTorch that loads, and then never answers.
STUCK_DRIVER = """
import time, types
__path__, __version__, version = [], "2.13.0", types.SimpleNamespace(cuda="13.0", hip=None)
__getattr__ = lambda name: time.sleep(3600)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(401 if self.headers["Authorization"] == "Bearer stale" else 200)
        self.end_headers()
        self.wfile.write(b'{"id": "HuggingFaceTB/SmolLM2-135M"}')

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Every test has a hub of its own on loopback, and no token."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("HF_HUB_OFFLINE", "HF_TOKEN", "HSA_OVERRIDE_GFX_VERSION", "NCCL_P2P_DISABLE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(checks.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Give every new Python these modules, ahead of the real ones."""

    def write(**modules):
        (tmp_path / "planted").mkdir(exist_ok=True)
        for name, source in modules.items():
            (tmp_path / "planted" / f"{name}.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "planted"), prepend=os.pathsep)

    return write


def doctor(*arguments):
    return subprocess.run([*COMPANION, "doctor", *arguments], capture_output=True, encoding="utf-8")


def by_check(report):
    return {(finding["check"], finding["device"]): finding for finding in report["findings"]}


@pytest.mark.slow
def test_it_is_right_about_this_machine_and_compiles_nothing(tmp_path, monkeypatch, hub):
    for name in ("c++", "g++", "gcc", "cc", "nvcc", "hipcc", "ninja"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} >> '{tmp_path}/compiled'\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    done = doctor("--json", "--timeout", "300")
    report = json.loads(done.stdout)
    found = by_check(report)

    assert (done.returncode, report["ok"]) == (0, True), report
    assert report["torch"]["version"] == torch.__version__
    used = [device["device"] for device in report["devices"] if device["trains"]]
    assert used == list(map(str, pick_devices()))
    assert 0 < found["float32", used[0]]["difference"] < 1e-4
    assert 1e-4 < found["16-bit", used[0]]["difference"] < 0.05
    assert found["attention", used[0]]["difference"] < 0.05
    assert found["all-reduce", None]["status"] == found["hub", None]["status"] == "ok"
    assert "/api/models/HuggingFaceTB/SmolLM2-135M" in hub.asked
    if sys.platform == "linux":
        assert found["deepspeed", None]["message"] == f"DeepSpeed {version('deepspeed')} loads."
    assert not (tmp_path / "compiled").exists()


@pytest.mark.slow
def test_gpus_that_are_available_and_then_raise_or_abort(plant):
    plant(sitecustomize=RADEONS, deepspeed="raise ImportError('undefined symbol')")
    done = doctor("--json", "--timeout", "300")
    report = json.loads(done.stdout)
    found = by_check(report)

    assert (done.returncode, report["ok"]) == (1, False)
    assert [device["dtype"] for device in report["devices"]] == ["float16", "bfloat16", None]
    assert found["float32", "cuda:0"]["message"].endswith("HIP error: invalid device function")
    assert "export HSA_OVERRIDE_GFX_VERSION=10.3.0" in found["float32", "cuda:0"]["commands"]
    assert FAULT in found["float32", "cuda:1"]["message"]
    assert "SIGABRT" in found["float32", "cuda:1"]["message"] or sys.platform == "win32"
    assert [check for check, device in found if device == "cuda:2"] == ["integrated"]
    assert found["deepspeed", None]["status"] == (
        "warning" if sys.platform == "linux" else "skipped"
    )


@pytest.mark.slow
def test_an_all_reduce_that_hangs_is_ended_and_its_cure_is_tried(plant, monkeypatch):
    def patient_with_the_cure(devices, seconds, variables):
        return attempt(devices, 600 if "NCCL_P2P_DISABLE" in variables else seconds, variables)

    module = sys.modules[judge_all_reduce.__module__]
    attempt = module._all_reduce
    monkeypatch.setattr(module, "_all_reduce", patient_with_the_cure)
    plant(sitecustomize=STUCK_RANK)
    before = set(psutil.Process().children())
    finding = judge_all_reduce(["cpu", "cpu"], Machine(platform.system()), seconds=2)
    assert finding.status == "problem"
    assert "hangs: no answer in 2 s" in finding.message
    assert finding.commands == ["export NCCL_P2P_DISABLE=1", "export NCCL_DEBUG=INFO"]
    assert ("iommu=pt" in finding.cure) == (sys.platform == "linux")
    assert set(psutil.Process().children()) <= before


def test_a_pytorch_that_does_not_load_is_a_finding(plant, monkeypatch):
    plant(torch=f"raise ImportError({SHADOWED!r})", deepspeed="import torch")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/no/cuda-12.1:{os.environ.get('LD_LIBRARY_PATH', '')}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = doctor()
    assert done.returncode == 1
    assert f"problem PyTorch does not load: ImportError: {SHADOWED}" in " ".join(
        done.stdout.split()
    )
    assert "env -u LD_LIBRARY_PATH companion doctor\n" in done.stdout
    assert "skipped  Offline mode" in done.stdout
    assert "Traceback" not in done.stdout + done.stderr


def test_a_driver_that_hangs_is_ended(plant):
    plant(torch=STUCK_DRIVER)
    outcome = probe(".machine:survey", seconds=0.2)
    assert (outcome.hung, outcome.failure) == (True, "no answer in 0.2 s")


@pytest.mark.slow
def test_the_probes_end_with_a_doctor_that_is_killed(plant, monkeypatch):
    plant(torch="import time; time.sleep(3600)", deepspeed="import torch")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with running(["doctor"]) as process:
        probes = wait_until(process.children)
        process.kill()
        wait_until(lambda: all(map(has_ended, probes)))


@pytest.mark.slow
def test_a_stale_token_and_a_hub_that_is_down_get_different_cures(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "stale")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")
    refused = checks.judge_hub(300)
    assert (refused.status, refused.commands) == ("warning", ["hf auth login --force"])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        down = checks.judge_hub(300)
    assert down.status == "warning"
    assert "HF_ENDPOINT" in down.cure


@pytest.mark.parametrize(("gibibytes", "status"), [(50, "ok"), (5, "warning"), (0.5, "problem")])
def test_room_on_the_disk(monkeypatch, gibibytes, status):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=gibibytes * 2**30))
    assert {finding.status for finding in checks.judge_disks()} == {status}


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("COMPANION_CACHE", str(tmp_path / "file" / "cache"))
    _, cache, _ = checks.judge_disks()
    assert cache.status == "problem"
    assert "COMPANION_CACHE" in cache.cure


def test_a_report_holds_no_password_and_no_terminal_escape():
    finding = Finding("hub", "warning", "https://me:s3c@ret@mirror.example/api \x1b]0;title\x07")
    assert finding.message.split() == ["https://mirror.example/api", "]0;title"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")
def test_every_real_gpu_passes():
    report = json.loads(doctor("--json").stdout)
    found = by_check(report)
    assert report["ok"], report
    for gpu in pick_devices():
        listed = report["devices"][gpu.index]
        assert listed["memory"] == torch.cuda.get_device_properties(gpu).total_memory
        assert listed["architecture"].startswith("gfx" if torch.version.hip else "sm_")
        assert 0 < found["float32", str(gpu)]["difference"] < 1e-4
        assert found["attention", str(gpu)]["difference"] < 0.05
    if len(pick_devices()) > 1:
        assert "ccl" in found["all-reduce", None]["message"] or sys.platform == "win32"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")
def test_a_real_gpu_that_is_hidden_is_noticed(monkeypatch):
    name = "HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES"
    monkeypatch.setenv(name, "-1")
    finding = by_check(json.loads(doctor("--json").stdout))["gpus", None]
    assert finding["status"] == "problem"
    assert name in finding["commands"][0]
