"""What the doctor tries on the devices: a small Llama's numbers, and an all-reduce.

Each runs in a process of its own, and yields every stage's result as soon as it has it, so that a
crash loses only the rest. The first stage, "imported", starts the clock.
"""

import os
from collections.abc import Iterator
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from companion.device import autocast, pick_dtype
from companion.errors import first_line
from companion.model import Llama, LlamaConfig
from companion.processes import join_group

LOSS_SCALE = 256  # what a scaler does in training: it keeps float16's gradients above zero


def compare(name: str) -> Iterator[tuple[str, float | bool | str]]:
    """Yield how far off a device's numbers are: in float32, in 16 bits, with fused attention.

    Each stage adds one thing to those before it, so the first that fails names the culprit.
    A 16-bit stage that raises yields its error instead, since training can do without it.
    """
    yield "imported", True
    device = torch.device(name)
    torch.set_float32_matmul_precision("highest")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    exact = step(torch.device("cpu"), torch.float64, "plain")
    plain = {torch.float32: step(device, torch.float32, "plain")}
    yield "float32", difference(plain[torch.float32], exact)

    usual = pick_dtype("auto", device)
    halves = {torch.float32: ["bfloat16"], torch.float16: ["float16"]}
    for half in halves.get(usual, ["float16", "bfloat16"]):
        dtype = getattr(torch, half)
        try:
            plain[dtype] = step(device, dtype, "plain")
            yield half, difference(plain[dtype], exact)
        except (RuntimeError, TypeError) as error:
            yield half, first_line(error)

    if usual in plain:  # the kernel is chosen by dtype, so try the one that training will get
        yield "fused", difference(step(device, usual, "fused"), plain[usual])
        yield "has_kernel", has_fused_kernel(device, usual)


def step(
    device: torch.device, dtype: torch.dtype, attention: Literal["fused", "plain"]
) -> list[Tensor]:
    """The logits and every gradient: once causal, and once with packed documents' mask."""
    torch.manual_seed(0)
    model = Llama(LlamaConfig(256, 128, 2, n_heads=2, n_kv_heads=1, attention=attention))
    with torch.no_grad():  # new weights spread attention evenly, which would hide a wrong score
        for name, weight in model.named_parameters():
            weight.mul_(5 if "q_proj" in name or "k_proj" in name else 1)
    tokens = torch.randint(256, (2, 81)).to(device)
    documents = (torch.arange(80) // 30).repeat(2, 1).to(device)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    model.to(device, wide)

    found = []
    for packing in (None, documents):
        model.zero_grad()
        with autocast(device, torch.float32 if dtype == wide else dtype):
            logits = model(tokens[:, :-1], documents=packing).to(wide)
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        (loss * LOSS_SCALE).backward()
        found += [logits.detach(), *(w.grad for w in model.parameters() if w.grad is not None)]
    return [tensor.cpu().double() for tensor in found]


def difference(found: list[Tensor], right: list[Tensor]) -> float:
    """The worst tensor's error as a share of its size. NaN anywhere gives NaN."""
    shares = [(a - b).norm() / b.norm() for a, b in zip(found, right, strict=True)]
    return torch.stack(shares).max().item()


def has_fused_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether attention has a fused kernel here. If not, PyTorch quietly stores every score."""
    q = torch.ones(1, 2, 64, 64, device=device, dtype=dtype, requires_grad=True)
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    try:
        with sdpa_kernel(fused):
            F.scaled_dot_product_attention(q, q, q, is_causal=True)
    except RuntimeError:
        return False
    return True


def all_reduce(*devices: str) -> Iterator[tuple[str, bool | str]]:
    """Rank r brings r + 1, in a tensor large enough to take the path that gradients take."""
    yield "imported", True
    rank, ranks = int(os.environ["RANK"]), len(devices)
    device = torch.device(devices[rank])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = join_group(device)
    values = torch.full((2**20,), rank + 1.0, device=device)
    dist.all_reduce(values)
    if wrong := int((values != ranks * (ranks + 1) / 2).sum()):
        raise ArithmeticError(f"{wrong:,} of {len(values):,} sums are wrong")
    store.set(f"done {rank}", "yes")  # a rank that left early would break the others' connections
    store.wait([f"done {other}" for other in range(ranks)])
    library = str(dist.get_backend())
    yield "library", "rccl" if library == "nccl" and torch.version.hip else library
