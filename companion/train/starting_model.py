"""The model that a run starts with, and which of its weights are trained."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from companion.errors import CompanionError
from companion.hub import base_of, find_model, is_hub_name
from companion.inference.loading import check_vocabulary
from companion.model import Llama, LlamaConfig, load_model, save_model
from companion.model.bnb import bitsandbytes, quantize_blocks
from companion.model.config import stretched
from companion.model.folder import is_reward_model, load_config, load_reward_model, stored_dtype
from companion.model.lora import add_lora, merged
from companion.model.parts import freeze_except
from companion.model.reward import RewardModel
from companion.model.token_rows import add_token_rows
from companion.recipe import Recipe
from companion.recipe.schema import DEFAULT_VOCAB_SIZE, SHAPE_DEFAULTS
from companion.tokenizer import Tokenizer
from companion.train.new_vocabulary import fit_embeddings

Model = Llama | RewardModel


def model_config(recipe: Recipe, tokenizer: Tokenizer | None = None) -> LlamaConfig:
    """The shape of a new run's model. Before there is a tokenizer, it is only checked."""
    shape = recipe.model.shape()
    if recipe.init_from:
        values = vars(load_config(recipe.init_from))
        for key, value in shape.items():
            if value != values[key]:
                raise CompanionError(
                    f"model.{key}={value}, but {recipe.init_from} has {values[key]}. With "
                    f"init_from the shape comes from that model, so leave model.{key} out."
                )
        if recipe.tokenizer and tokenizer and not is_reward_model(recipe.init_from):
            values["vocab_size"] = max(values["vocab_size"], tokenizer.vocab_size)
    else:
        vocab_size = tokenizer.vocab_size if tokenizer else DEFAULT_VOCAB_SIZE
        values = SHAPE_DEFAULTS | {"vocab_size": vocab_size, "max_seq_len": recipe.seq_len} | shape
    values |= {"dropout": recipe.model.dropout, "attention": recipe.model.attention}
    config = LlamaConfig(**values)
    if kind := recipe.model.rope_scaling:
        config = stretched(config, kind, recipe.model.rope_factor, recipe.seq_len)
    config.max_seq_len = max(config.max_seq_len, recipe.seq_len)
    if tokenizer:
        check_vocabulary(tokenizer, config.vocab_size)
    return config


def check_starting_model(recipe: Recipe, tokenizer: Tokenizer | None = None) -> None:
    """Refuse a shape or a name that does not fit, without making any weights."""
    config = model_config(recipe, tokenizer)
    if recipe.init_from and recipe.objective != "reward":
        check_can_write(recipe.init_from)
    if recipe.lora.quantize and not find_spec("bitsandbytes"):  # importing it takes a while
        bitsandbytes()
    if recipe.lora.rank or recipe.freeze_except:
        with torch.device("meta"):
            model = Llama(config)
            scorer = RewardModel(model.model, 0)
            _choose_weights(scorer if recipe.objective == "reward" else model, recipe)


def check_size(config: LlamaConfig) -> None:
    """Whatever the backend, each process first makes the whole model in the CPU's memory."""
    attention = 2 * (config.n_heads + config.n_kv_heads) * config.head_dim
    rows = config.vocab_size + config.n_layers * (attention + 3 * config.hidden_dim)
    needed, memory = 4 * rows * config.dim, psutil.virtual_memory().total
    if needed > memory + psutil.swap_memory().total:
        raise CompanionError(
            f"With model.dim={config.dim}, model.hidden_dim={config.hidden_dim} and "
            f"model.n_layers={config.n_layers}, the weights alone take {needed / 1e9:,.0f} GB, and "
            f"this machine has {memory / 1e9:,.0f} GB of memory. Make the model smaller."
        )


def check_can_write(init_from: str) -> None:
    if is_reward_model(init_from):
        raise CompanionError(
            f"init_from names {init_from}, a reward model, which cannot write. Start from a "
            "language model. In GRPO, a reward model belongs in grpo.reward."
        )


def new_model(recipe: Recipe, tokenizer: Tokenizer) -> Model:
    """The weights that a run starts from."""
    config = model_config(recipe, tokenizer)
    torch.manual_seed(recipe.seed)
    if recipe.init_from and is_reward_model(recipe.init_from):
        return load_reward_model(recipe.init_from, **vars(config))
    if recipe.init_from:
        stored: dict[str, Any] = {"vocab_size": load_config(recipe.init_from).vocab_size}
        model = load_model(recipe.init_from, **vars(config) | stored)
        if recipe.tokenizer:
            fit_embeddings(model, recipe.init_from, tokenizer)
    else:
        model = _random_llama(config, recipe.model.embedding_scale)
    return RewardModel(model.model, tokenizer.pad_id) if recipe.objective == "reward" else model


def load_saved(folder: Path, recipe: Recipe) -> Model:
    load = load_reward_model if recipe.objective == "reward" else load_model
    return load(folder, attention=recipe.model.attention)


def save_base(recipe: Recipe, tokenizer: Tokenizer, folder: Path) -> None:
    """Keep the starting weights, which LoRA, DPO and GRPO need for as long as the run lasts."""
    model = new_model(recipe, tokenizer)
    if recipe.lora.quantize:  # rounding them a second time changes nothing
        quantize_blocks(model)
        model = merged(model)
    save_model(model.bfloat16() if fits_bfloat16(model) else model, folder)


def fits_bfloat16(model: nn.Module) -> bool:
    """Whether half the bytes would lose nothing. Most models are published that way."""
    return all(torch.equal(weight.bfloat16().float(), weight) for weight in model.parameters())


def starting_dtype(recipe: Recipe) -> str | None:
    return stored_dtype(recipe.init_from) if recipe.init_from else None


def hub_base(recipe: Recipe) -> str | None:
    """The name of the hub's model, if LoRA adapts that one just as it was published."""
    name = recipe.init_from or ""
    if (
        not recipe.lora.rank
        or recipe.lora.quantize
        or recipe.model.rope_scaling
        or recipe.tokenizer
    ):
        return None
    return name if is_hub_name(name) and not base_of(find_model(name)) else None


def adapt(model: Model, recipe: Recipe, token_rows: Sequence[int] = ()) -> None:
    """Round, freeze and add adapters, as the recipe asks."""
    if recipe.lora.quantize:
        quantize_blocks(model)
    torch.manual_seed(recipe.seed)
    _choose_weights(model, recipe)
    if token_rows:
        add_token_rows(model, token_rows)


def _choose_weights(model: Model, recipe: Recipe) -> None:
    if (lora := recipe.lora).rank:
        add_lora(model, lora.rank, lora.alpha, lora.dropout, lora.targets)
    elif recipe.freeze_except:
        freeze_except(model, recipe.freeze_except)
    if isinstance(model, RewardModel):
        model.score.requires_grad_(True)


@torch.no_grad()
def _random_llama(config: LlamaConfig, embedding_scale: float) -> Llama:
    model = Llama(config)
    model.model.embed_tokens.weight.mul_(embedding_scale)
    if config.tie_embeddings:  # the head grew too, so keep the first logits as they were
        model.model.norm.weight.div_(embedding_scale)
    return model
