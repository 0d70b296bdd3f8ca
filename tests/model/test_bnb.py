"""bitsandbytes asks the hub for no kernel. Each test needs a process that has not imported it."""

import subprocess
import sys

import pytest

# Pose as a CPU with AVX-512 BF16 and as macOS 26, and only print what would be fetched.
SPY = """
import ctypes, platform, sys, kernels, torch
ctypes.CDLL.has_avx512bf16_cpu = lambda self: True
platform.mac_ver = lambda: ("26.0", ("", "", ""), "arm64")
torch.backends.mps.is_available = lambda: True
def get_kernel(name, **options):
    print(name)
    raise OSError
kernels.get_kernel = get_kernel
"""
USE = """
import bitsandbytes
bitsandbytes.mps_ops._get_kernel()
assert sys.modules["kernels"] is kernels
"""
QLORA = "from companion.model.bnb import NF4Linear; NF4Linear(torch.nn.Linear(64, 64))"
PEFT = """
from transformers import GPT2Config, GPT2LMHeadModel
from companion.recipe import load_recipe
from companion.train.hf.weights import with_adapters
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1))
with_adapters(model, load_recipe("lora-sft", ["data.train=stories"]), [])
"""


def kernels_fetched(code):
    done = subprocess.run([sys.executable, "-c", SPY + code + USE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.slow
def test_left_alone_it_fetches_kernels():
    assert len(kernels_fetched("")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("code", [QLORA, PEFT], ids=["qlora", "peft"])
def test_for_us_it_fetches_none(code):
    assert kernels_fetched(code) == []
