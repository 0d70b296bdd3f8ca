"""From a recipe and its run folder to the parts that the loop is given."""

from functools import partial
from pathlib import Path

import torch

from companion.data.batches import Rows
from companion.model import load_model, save_model
from companion.model.adapter import restore_adapter, save_adapter
from companion.model.folder import read_tensors
from companion.model.lora import merged
from companion.recipe import Recipe
from companion.run import RunFolder
from companion.tokenizer import Tokenizer
from companion.train.objectives import DPO, GRPO, BradleyTerry, NextToken, Objective
from companion.train.objectives.reward_functions import load_reward
from companion.train.recorder import Recorder
from companion.train.starting_model import Model, adapt, load_saved, new_model
from companion.train.tuned import tune


def model_at(step: int, run: RunFolder, recipe: Recipe, tokenizer: Tokenizer) -> tuple[Model, int]:
    """The model as it was after a step, and its number of parameters without any adapters."""
    if step and not recipe.lora.rank:
        model = load_saved(run.checkpoint(step), recipe)
    elif recipe.keeps_base:
        model = load_saved(run.base, recipe)
    else:
        model = new_model(recipe, tokenizer)
    parameters = sum(weight.numel() for weight in model.parameters())
    adapt(model, recipe, run.read_status().get("token_rows", []))
    if step and recipe.lora.rank:
        checkpoint = run.checkpoint(step)
        restore_adapter(model, checkpoint, read_tensors(checkpoint, torch.float32))
    return model, parameters


def make_objective(
    model: Model,
    tokenizer: Tokenizer,
    rows: tuple[Rows, Rows | None, Rows | None],
    run: RunFolder,
    recipe: Recipe,
    device: torch.device,
) -> Objective:
    parts = (model, tokenizer, rows[0], rows[1], recipe, rows[2])
    frozen = None
    if recipe.needs_reference and not recipe.lora.rank:
        frozen = load_model(run.base, attention=recipe.model.attention)
        tune(frozen, recipe, device)  # the two must round alike
    if recipe.grpo.reward:
        return GRPO(*parts, frozen=frozen, rewards=load_reward(recipe.grpo.reward, device))
    if recipe.objective == "dpo":
        return DPO(*parts, frozen=frozen)
    return BradleyTerry(*parts) if recipe.objective == "reward" else NextToken(*parts)


def make_recorder(run: RunFolder, recipe: Recipe, tokenizer: Tokenizer, rank: int) -> Recorder:
    parts = (run, tokenizer, recipe.keep_checkpoints, rank)
    if not recipe.lora.rank:
        return Recorder(*parts)
    return Recorder(
        *parts,
        write_model=lambda model, folder: save_model(merged(model), folder),
        write_adapter=partial(save_adapter, base=base_name(run, recipe)),
    )


def base_name(run: RunFolder, recipe: Recipe) -> str | Path:
    """What the adapter tells peft to load."""
    return run.read_status().get("hub_base") or run.base
