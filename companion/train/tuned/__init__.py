"""Faster paths through the plain model, applied from outside.

They change a module's class, and nothing else. Its weights keep their names and shapes, so
optimizers, backends and checkpoints see a stock Llama. `tuned=false` leaves them all out.
"""

import torch
from torch import nn

from companion.device import pick_dtype
from companion.model.llama import Block
from companion.model.token_rows import HeadWithRows
from companion.recipe import Recipe
from companion.train.deepspeed_config import deepspeed_config
from companion.train.tuned.blocks import FusedBlock, LeanBlock
from companion.train.tuned.compiling import compiles
from companion.train.tuned.head import ChunkedHead


def tune(model: nn.Module, recipe: Recipe, device: torch.device) -> None:
    if not recipe.tuned:
        return
    if type(head := getattr(model, "lm_head", None)) in (nn.Linear, HeadWithRows):
        head.__class__ = ChunkedHead
    kind = block_for(recipe, device, pick_dtype(recipe.dtype, device))
    for block in model.modules():
        if isinstance(block, Block):
            block.__class__ = kind


def block_for(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> type[Block]:
    if not recipe.tuned or recipe.model.attention == "plain" or _needs_each_layer_called(recipe):
        return Block
    # The compiler writes a lean backward pass of its own, and cannot see into ours.
    lean = device.type == "cpu" and dtype == torch.float32 and not compiles(recipe, device)
    return LeanBlock if lean else FusedBlock


def _needs_each_layer_called(recipe: Recipe) -> bool:
    """That call is where LoRA adds its adapter, and where ZeRO-3 gathers the layer's weight."""
    if recipe.backend_for(1) == "deepspeed" and not recipe.lora.rank:
        return deepspeed_config(recipe, torch.float32)["zero_optimization"]["stage"] == 3
    return bool(recipe.lora.rank)
