"""QLoRA's frozen matrices: 4 bits for each weight, and one scale for every 64 weights.

The kernels come from bitsandbytes, which has them for CPUs, CUDA and ROCm. Left alone, it downloads
a kernel through the `kernels` package and runs it: when it is imported on a CPU with AVX-512 BF16,
and at its first use on a recent Mac. It works without either, so we import it with both turned off.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from companion.errors import require
from companion.model.parts import is_in_a_block

BLOCK = 64


@cache
def bitsandbytes() -> ModuleType:
    # It would advise installing the package that we hide.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with _hidden("kernels"):
        library = require("bitsandbytes", "qlora", "lora.quantize=nf4")
    if hasattr(library, "mps_ops"):
        library.mps_ops._kernel_load_failed = True
    return library


def keep_bitsandbytes_local() -> None:
    """Stop bitsandbytes from running code from the hub. Call it before using that, or peft."""
    if find_spec("bitsandbytes"):
        bitsandbytes()


@contextmanager
def _hidden(name: str) -> Iterator[None]:
    """For a while, importing this module fails."""
    loaded = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
        if loaded:
            sys.modules[name] = loaded


class NF4Linear(nn.Module):
    """The matrix is unpacked for each product, forward and backward, and never kept."""

    codes: Tensor  # two to a byte
    scales: Tensor  # the largest magnitude in each block

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        codes, state = bitsandbytes().functional.quantize_4bit(
            linear.weight.detach(), blocksize=BLOCK, quant_type="nf4"
        )
        self.register_buffer("codes", codes)
        self.register_buffer("scales", state.absmax)
        self.bias = linear.bias

    def forward(self, x: Float[Tensor, "... inputs"]) -> Float[Tensor, "... outputs"]:
        if torch.is_autocast_enabled(x.device.type):  # autocast does not know this kernel
            x = x.to(torch.get_autocast_dtype(x.device.type))
        y = bitsandbytes().matmul_4bit(x, self.codes, self._state(x.dtype))
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def dequantized(self) -> Float[Tensor, "outputs inputs"]:
        return bitsandbytes().functional.dequantize_4bit(self.codes, self._state(torch.float32))

    def _state(self, dtype: torch.dtype) -> Any:
        shape = torch.Size([self.out_features, self.in_features])
        return bitsandbytes().functional.QuantState(
            self.scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype
        )


def quantize_blocks(model: nn.Module) -> None:
    """Round every matrix in the blocks. The embeddings, the norms and the head stay as they are."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and is_in_a_block(name):
            model.set_submodule(name, NF4Linear(layer))
