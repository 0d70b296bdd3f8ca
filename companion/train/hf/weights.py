"""Build, load and save any of Transformers' causal models."""

import pickle
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from companion.errors import CompanionError, first_line
from companion.files import read_json
from companion.hub import base_of, find_model
from companion.model.parts import freeze_except
from companion.recipe import Recipe
from companion.train.hf.adapters import merged_with, with_adapters
from companion.train.hf.model import parse_config
from companion.train.starting_model import fits_bfloat16


def load_pretrained(name: str | Path, recipe: Recipe, config: Any = None) -> Any:
    """In float32 on the CPU. Transformers would fill a missing weight with noise; we refuse."""
    folder = find_model(name)
    if base := base_of(folder):
        return merged_with(load_pretrained(base, recipe, config), folder)
    config = config or parse_config(read_json(folder / "config.json"), folder)
    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are listed
            **_options(recipe, config),
        )
    except pickle.UnpicklingError as error:
        raise CompanionError(
            f"The weights in {folder} are not a plain file of tensors, and loading them could run "
            "code. Use a copy of the model in safetensors."
        ) from error
    except (OSError, EOFError, SafetensorError) as error:
        raise CompanionError(
            f"The weights in {folder} are missing or damaged ({first_line(error)})."
        ) from error
    if wrong := sorted([*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]):
        raise CompanionError(
            f"The weights in {folder} do not fit its config.json. {len(wrong)} are missing or have "
            f"the wrong shape, such as {', '.join(wrong[:4])}."
        )
    model.generation_config = GenerationConfig()  # the tokenizer writes this file
    return model


def from_config(config: Any, recipe: Recipe) -> Any:
    """Random weights, the same on every rank."""
    torch.manual_seed(recipe.seed)
    return AutoModelForCausalLM.from_config(config, **_options(recipe, config))


def choose_weights(model: Any, recipe: Recipe, token_rows: Sequence[int] = ()) -> Any:
    """The model with adapters, or with some parts frozen, as the recipe asks."""
    if recipe.freeze_except:
        freeze_except(model, recipe.freeze_except)
    return with_adapters(model, recipe, token_rows) if recipe.lora.rank else model


def save_pretrained(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # they come out readable by their owner alone
        shutil.copymode(folder / "config.json", file)


def save_base(model: Any, folder: Path) -> None:
    """The starting weights of a LoRA run: in bfloat16, if that loses nothing."""
    weights = list(model.parameters())
    if fits_bfloat16(model):
        for weight in weights:  # and not model.bfloat16(), which would round RoPE's speeds
            weight.data = weight.data.bfloat16()
    save_pretrained(model, folder)
    for weight in weights:
        weight.data = weight.data.float()


def _options(recipe: Recipe, config: Any) -> dict[str, Any]:
    """Attention is always named, since a config.json could name a kernel to download and run."""
    has_fused = getattr(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], "_supports_sdpa", False)
    attention = "sdpa" if has_fused and recipe.model.attention == "fused" else "eager"
    return {"dtype": torch.float32, "attn_implementation": attention, "trust_remote_code": False}
