"""One rank of a run whose folder is prepared: build the parts, and run the loop."""

import os
import re
import time
import traceback
from pathlib import Path

import torch

from companion.data.batches import Rows
from companion.data.split import rows_for
from companion.device import take_device
from companion.errors import CompanionError, first_line
from companion.files import read_json, write_json
from companion.recipe import Recipe, load_recipe
from companion.run import RunFolder
from companion.tokenizer import load_tokenizer
from companion.train.assembly import make_objective, make_recorder, model_at
from companion.train.backends import make_backend
from companion.train.environment import record_environment
from companion.train.loop import train
from companion.train.prepare import packed_for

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
