"""Train some parts of a model, chosen by name, and leave the others as they are."""

from collections.abc import Sequence

from torch import nn

from companion.errors import CompanionError, did_you_mean


def is_under(name: str, part: str) -> bool:
    """Whole words only: `model.layers.1.mlp` is under `layers.1`, and `model.layers.10` is not."""
    return f".{part}." in f".{name}."


def freeze_except(model: nn.Module, parts: Sequence[str]) -> None:
    """A tied head and its embedding are one weight, which answers to either name."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    for part in parts:
        if not any(is_under(name, part) for name in weights):
            raise CompanionError(
                f"freeze_except names `{part}`, which is no part of the model. "
                + _hint(part, list(weights))
            )
    model.requires_grad_(False)
    for name, weight in weights.items():
        if any(is_under(name, part) for part in parts):
            weight.requires_grad_(True)


def _hint(part: str, names: list[str]) -> str:
    words = {word for name in names for word in name.split(".")}
    numbers = [int(word) for word in words if word.isdecimal()]
    if numbers and any(word.lstrip("-").isdecimal() for word in part.split(".")):
        last = f"{max(numbers)}"
        stack = next(name for name in names if is_under(name, last)).partition(f".{last}.")[0]
        stack = stack.rpartition(".")[2]
        return f"Its blocks are {stack}.0 to {stack}.{last}."
    return did_you_mean(part, (word for word in words if not word.isdecimal()))
