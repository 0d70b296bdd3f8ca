"""The hardware that a plan is for: this machine's, or a GPU known by its published figures."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from companion.device import describe, devices_for_ranks, pick_dtype
from companion.errors import CompanionError
from companion.recipe import Recipe
from companion.train.prepare import check_backend

CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
LAUNCHERS = 550_000_000  # the bytes of `companion train` and torchrun, beside the ranks


@dataclass(frozen=True)
class Gpu:
    """Peak rates are dense, with sums kept in float32. Advertised ones can be four times these."""

    title: str
    gib: int
    tflops_16: float
    tflops_32: float
    gb_per_s: float  # between the chip and its memory
    bfloat16: bool = True
    fused_attention: bool = True  # without a kernel for it, PyTorch writes attention out


GPUS = {
    "rx-6950-xt": Gpu("AMD Radeon RX 6950 XT", 16, 47.3, 23.7, 576, False, False),
    "rx-7900-xt": Gpu("AMD Radeon RX 7900 XT", 20, 103, 51.6, 800),
    "rx-7900-xtx": Gpu("AMD Radeon RX 7900 XTX", 24, 123, 61.4, 960),
    "rx-9070-xt": Gpu("AMD Radeon RX 9070 XT", 16, 195, 48.7, 640),
    "mi210": Gpu("AMD Instinct MI210", 64, 181, 45.3, 1600),
    "mi250": Gpu("AMD Instinct MI250 (one of its two devices)", 64, 181, 45.3, 1600),
    "mi300x": Gpu("AMD Instinct MI300X", 192, 1307, 163.4, 5300),
    "mi350x": Gpu("AMD Instinct MI350X", 288, 2310, 144.2, 8000),
    "t4": Gpu("NVIDIA T4", 15, 65, 8.1, 320, False),  # sold as 16, less what error correction takes
    "l4": Gpu("NVIDIA L4", 22, 121, 30.3, 300),  # sold as 24, likewise
    "rtx-3090": Gpu("NVIDIA GeForce RTX 3090", 24, 71, 35.6, 936),
    "rtx-4090": Gpu("NVIDIA GeForce RTX 4090", 24, 165, 82.6, 1008),
    "rtx-5090": Gpu("NVIDIA GeForce RTX 5090", 32, 210, 104.8, 1792),
    "a100-40gb": Gpu("NVIDIA A100 40GB", 40, 312, 19.5, 1555),
    "a100-80gb": Gpu("NVIDIA A100 80GB SXM", 80, 312, 19.5, 2039),
    "h100": Gpu("NVIDIA H100 SXM", 80, 989, 67, 3350),
}


def find_gpu(name: str) -> Gpu:
    """By its key, its title or the end of its key, in any case: `RX 7900 XTX` or `4090`."""
    wanted = _squeezed(name)
    for key, gpu in GPUS.items():
        if wanted in map(_squeezed, (key, gpu.title, re.sub("^r[tx]+-", "", key))):
            return gpu
    raise CompanionError(
        f"There are no figures for a GPU called {name!r}. Choose the nearest of: {', '.join(GPUS)}."
    )


def _squeezed(name: str) -> str:
    return re.sub(r"amd|radeon|instinct|nvidia|geforce|[\W_]", "", name.lower())


@dataclass(frozen=True)
class Machine:
    title: str
    device: torch.device
    world_size: int
    dtype: str
    memory: int  # the bytes that one rank can have
    gpu: Gpu | None = None  # set if it is known only by name


def this_machine(recipe: Recipe, nproc: int | None) -> Machine:
    devices = devices_for_ranks(recipe.devices, nproc)
    check_backend(recipe, devices)
    device, ranks = devices[0], len(devices)
    if device.type == "cuda":
        memory = min(torch.cuda.mem_get_info(gpu)[0] for gpu in devices)
    elif device.type == "mps":
        memory = min(torch.mps.recommended_max_memory(), free_host_memory())
    else:
        memory = max(0, free_host_memory() - LAUNCHERS * (ranks > 1)) // ranks
    dtype = str(pick_dtype(recipe.dtype, device)).removeprefix("torch.")
    return Machine(describe(device), device, ranks, dtype, memory)


def named_machine(recipe: Recipe, name: str, nproc: int | None) -> Machine:
    gpu = find_gpu(name)
    if recipe.dtype == "bfloat16" and not gpu.bfloat16:
        raise CompanionError(f"{gpu.title} has no bfloat16. Use dtype=auto.")
    best = "bfloat16" if gpu.bfloat16 else "float16"
    dtype = best if recipe.dtype == "auto" else recipe.dtype
    return Machine(gpu.title, torch.device("cuda"), nproc or 1, dtype, gpu.gib * 2**30, gpu)


@cache
def has_fused_attention(
    device: torch.device, dtype: str, head_dim: int, masked: bool, dropout: float
) -> bool:
    """Ask PyTorch. It depends on the GPU, the build, and variables that turn kernels on."""
    kind = getattr(torch, dtype)
    q = torch.zeros(1, 1, 64, head_dim, device=device, dtype=kind, requires_grad=True)
    mask = torch.ones(1, 1, 64, 64, device=device, dtype=torch.bool) if masked else None
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    try:
        with warnings.catch_warnings(action="ignore"), sdpa_kernel(fused):
            F.scaled_dot_product_attention(q, q, q, mask, dropout, is_causal=not masked)
    except RuntimeError:  # no available kernel
        return False
    return True


def free_host_memory() -> int:
    """A container sees the whole machine's memory, and is killed at its own limit."""
    free = psutil.virtual_memory().available
    for file in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            free = min(free, int(Path(file).read_text()))
    return free
