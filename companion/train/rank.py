"""One rank of a run whose folder is prepared: build the parts, and run the loop.

From a recipe and its run folder to the parts that the loop is given.

`env.json`: what really ran.
"""

import os
import platform
import re
import time
import traceback
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from companion.data.batches import Rows
from companion.data.split import rows_for
from companion.device import describe, take_device
from companion.errors import CompanionError, first_line
from companion.files import read_json, write_json
from companion.model import load_model, save_model
from companion.model.adapter import restore_adapter, save_adapter
from companion.model.folder import read_tensors
from companion.model.lora import merged
from companion.recipe import Recipe, load_recipe
from companion.run import RunFolder
from companion.tokenizer import Tokenizer, load_tokenizer
from companion.train.backends import make_backend
from companion.train.loop import train
from companion.train.objectives import DPO, GRPO, BradleyTerry, NextToken, Objective
from companion.train.objectives.reward_functions import load_reward
from companion.train.prepare import packed_for
from companion.train.recorder import Recorder
from companion.train.starting_model import Model, adapt, load_saved, new_model
from companion.train.tuned import tune

LOST = (
    "It lost its connection to another rank, which the launcher's own output names. If nobody "
    "killed that rank, its machine may be out of memory. The same command resumes."
)


def run_rank(run: RunFolder, devices: list[torch.device], rank: int | None = None) -> None:
    """`devices` has one entry for each rank, and `rank` is None for a plain process.

    An error is also left in the run's `logs/`, for the process that owns the run to report.
    """
    try:
        _run(run, devices, rank)
    except Exception as error:
        report = {
            "rank": rank or 0,
            "time": time.time(),
            "message": _explain(error),
            "bad_input": type(error) is CompanionError,
            "traceback": traceback.format_exc(),
        }
        write_json(run.rank_error(rank or 0), report)
        raise


def load_rows(run: RunFolder, recipe: Recipe) -> tuple[Rows, Rows | None]:
    """The rows to train on, and those to validate on."""
    return _all_rows(run, recipe)[:2]


def _all_rows(run: RunFolder, recipe: Recipe) -> tuple[Rows, Rows | None, Rows | None]:
    recorded = read_json(run.data).items()
    packed = {key: packed_for(run, Path(value["packed"])) for key, value in recorded}
    return rows_for(recipe, packed["train"], packed.get("val"))


def _run(run: RunFolder, devices: list[torch.device], rank: int | None) -> None:
    recipe, device = load_recipe(run.recipe), devices[rank or 0]
    take_device(device)
    if rank is not None and device.type == "cuda":
        # DeepSpeed and Transformers take this for the number of the GPU.
        os.environ["LOCAL_RANK"] = str(device.index)
    if recipe.trainer == "transformers":
        from companion.train.hf.run import run_trainer

        return run_trainer(run, recipe, devices, rank)

    tokenizer = load_tokenizer(run.tokenizer)
    rows, val_rows, test_rows = _all_rows(run, recipe)
    start = max(run.checkpoint_steps(), default=0)
    steps = recipe.total_steps(len(rows))

    model, parameters = model_at(start, run, recipe, tokenizer)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    objective = make_objective(model, tokenizer, (rows, val_rows, test_rows), run, recipe, device)
    backend = make_backend(objective, recipe, device, len(devices), ddp=rank is not None)
    if start:
        backend.load(run.checkpoint(start))
    if backend.rank == 0:
        ran = (backend.name, backend.world_size, backend.dtype, parameters)
        record_environment(run, devices, *ran, trained_parameters=trained, **backend.details())
        progress = {"step": start, "first_step": start, "steps": steps}
        run.write_status(state="running", training_since=time.time(), **progress)

    recorder = make_recorder(run, recipe, tokenizer, backend.rank)
    train(recipe, objective, backend, recorder, start, steps, run.stop_request.exists)
    backend.close()


def _explain(error: Exception) -> str:
    if re.search("(closed|reset) by peer", str(error)):
        return LOST
    if isinstance(error, CompanionError):
        return str(error)
    message = f"{type(error).__name__}: {first_line(error)}"
    if isinstance(error, MemoryError) or "out of memory" in message or "allocate memory" in message:
        return (
            f"{message}\nRun the same command with a lower micro_batch_size, which leaves the "
            "result as it is, or with activation_checkpointing=true."
        )
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        return f"{message}\nRun the same command with compile=false."
    return message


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


def record_environment(
    run: RunFolder,
    devices: list[torch.device],
    backend: str,
    world_size: int,
    dtype: torch.dtype,
    parameters: int,
    **more: Any,
) -> None:
    environment = {
        "companion": version("build-a-llama"),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "devices": [describe(device) for device in devices],
        "threads": torch.get_num_threads(),
        "backend": backend,
        "world_size": world_size,
        "dtype": str(dtype).removeprefix("torch."),
        "parameters": parameters,
    }
    write_json(run.env, environment | more)
