"""What `trainer=transformers` cannot do is refused here, before any rank starts."""

import torch

from companion.device import working_devices
from companion.errors import CompanionError, require
from companion.hub import base_of, find_base, find_model
from companion.model.adapter import plain_lora_config
from companion.model.folder import weight_files
from companion.recipe import Recipe
from companion.tokenizer import Tokenizer
from companion.train.hf.model import check_packing, keep_kernels_local, transformers_config
from companion.train.starting_model import check_can_write


def check_model(recipe: Recipe, tokenizer: Tokenizer | None = None) -> None:
    """Refuse, before any rank starts, what this path cannot do."""
    keep_kernels_local()
    for library in ("transformers", "accelerate"):
        require(library, "trainer", "trainer=transformers")
    check_settings(recipe)
    config = transformers_config(recipe, tokenizer)
    if recipe.init_from:
        check_start(recipe.init_from)
    if recipe.data.packing:
        check_packing(config)
    if (recipe.lora.rank or recipe.freeze_except) and not tokenizer:  # once is enough
        from companion.train.hf.weights import choose_weights, from_config

        with torch.device("meta"):
            choose_weights(from_config(config, recipe), recipe)


def check_settings(recipe: Recipe) -> None:
    check_keys(recipe)
    if recipe.dtype == "float16" and working_devices(recipe.devices)[0].type == "cpu":
        raise CompanionError("Trainer has no float16 on the CPU. Use dtype=auto or dtype=bfloat16.")


def check_keys(recipe: Recipe) -> None:
    """What would fail with any model, on any machine."""
    if recipe.optimizer == "muon":
        raise CompanionError("trainer=transformers has no Muon. Use optimizer=adamw.")
    if recipe.backend == "fsdp":
        raise CompanionError(
            "backend=fsdp belongs to our own loop. With trainer=transformers, zero_stage=3 shards "
            "the same things."
        )
    if recipe.lora.quantize:
        raise CompanionError(
            "lora.quantize belongs to our own loop. Use trainer=companion, or leave it out: with "
            "zero_stage=3 the frozen weights are sharded."
        )
    if recipe.model.rope_scaling == "dynamic" and recipe.objective == "sft":
        raise CompanionError(
            "Transformers' dynamic RoPE remembers the longest row that it has met, so SFT could "
            "not resume exactly. Use model.rope_scaling=yarn, or trainer=companion."
        )


def check_start(name: str) -> None:
    folder = find_model(name)
    weight_files(folder)
    check_can_write(name)
    if base := base_of(folder):
        plain_lora_config(folder)
        weight_files(find_base(base))
