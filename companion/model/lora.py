"""LoRA: freeze a matrix W, and learn a change to it that is the product of two thin ones, B·A.

These functions change a model from outside, so the Llama itself knows nothing of adapters.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

from companion.errors import CompanionError, did_you_mean
from companion.model.bnb import NF4Linear
from companion.model.parts import is_in_a_block, is_under
from companion.model.token_rows import fold_token_rows, has_token_rows

Model = TypeVar("Model", bound=nn.Module)


class LoRALinear(nn.Module):
    """A frozen layer with an adapter beside it. The parameters have the names that peft gives."""

    def __init__(
        self, base: nn.Linear | NF4Linear, rank: int, alpha: float, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.Linear(base.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)  # so that training starts from the model as it was
        self.dropout = nn.Dropout(dropout)
        self.alpha, self.scale = alpha, alpha / rank
        self.enabled = True

    def forward(self, x: Float[Tensor, "... inputs"]) -> Float[Tensor, "... outputs"]:
        if not self.enabled:
            return self.base_layer(x)
        return self.base_layer(x) + self.scale * self.lora_B(self.lora_A(self.dropout(x)))


def add_lora(
    model: nn.Module,
    rank: int,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: Sequence[str] | None = None,
) -> None:
    """Freeze the model, and give an adapter to each of the blocks' layers that `targets` names."""
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | NF4Linear) and is_in_a_block(name)
    }
    chosen = targeted(list(layers), targets)
    if not chosen:
        raise CompanionError(
            "LoRA adapts the nn.Linear layers in a list of blocks. There are none."
        )
    device = next(model.parameters()).device
    model.requires_grad_(False)
    for name in chosen:
        adapted = LoRALinear(layers[name], rank, alpha or 2 * rank, dropout)
        model.set_submodule(name, adapted.train(layers[name].training).to(device))


def targeted(layers: list[str], targets: Sequence[str] | None) -> list[str]:
    """Those of the layers that the targets name. With no targets, all of them."""
    for target in targets or []:
        if not any(is_under(name, target) for name in layers):
            raise CompanionError(
                f"lora.targets names `{target}`, which is no linear layer in the model's blocks. "
                + did_you_mean(target, {name.rpartition(".")[2] for name in layers})
            )
    return [name for name in layers if not targets or any(is_under(name, t) for t in targets)]


def adapters(model: nn.Module) -> dict[str, LoRALinear]:
    return {name: part for name, part in model.named_modules() if isinstance(part, LoRALinear)}


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """For a while, the model is the one that it started as."""
    layers = adapters(model).values()
    for layer in layers:
        layer.enabled = False
    try:
        yield
    finally:
        for layer in layers:
            layer.enabled = True


@torch.no_grad()
def merged(model: Model) -> Model:
    """A model with no adapters, on the CPU, with W + scale·B·A in place of each W."""
    # deepcopy takes whatever it finds here in place of a copy of its own.
    stand_ins: dict[int, Any] = {id(w): nn.Parameter(w.cpu()) for w in model.parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, LoRALinear | NF4Linear) and not name.endswith("base_layer"):
            weight = _whole_matrix(layer)
            plain = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            plain.weight = nn.Parameter(weight)
            base = layer.base_layer if isinstance(layer, LoRALinear) else layer
            if base.bias is not None:
                plain.bias = stand_ins[id(base.bias)]
            stand_ins[id(layer)] = plain
    stock = deepcopy(model, stand_ins)
    if any(map(has_token_rows, stock.modules())):
        fold_token_rows(stock)
    return stock


def _whole_matrix(layer: nn.Linear | NF4Linear | LoRALinear) -> Tensor:
    if isinstance(layer, LoRALinear):
        change = layer.lora_B.weight.cpu() @ layer.lora_A.weight.cpu()
        return _whole_matrix(layer.base_layer) + layer.scale * change
    return (layer.dequantized() if isinstance(layer, NF4Linear) else layer.weight).cpu()
