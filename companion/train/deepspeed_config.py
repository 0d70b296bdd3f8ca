"""DeepSpeed's settings: a JSON file, with what the recipe decides written over it."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from pydantic import ValidationError

from companion.console import warn
from companion.errors import CompanionError, require
from companion.files import read_json
from companion.recipe import Recipe
from companion.recipe.reading import BUILTIN
from companion.recipe.schema import flatten

SHIPPED = BUILTIN.parent / "deepspeed"
# An optimizer named in the file would have to be compiled. PyTorch's own AdamW is ready to run.
FROM_THE_RECIPE = (
    "optimizer",
    "scheduler",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)


def import_deepspeed(device: torch.device | None = None) -> ModuleType:
    if device is not None:  # left alone, it takes any GPU that it finds
        os.environ["DS_ACCELERATOR"] = device.type
    deepspeed = require("deepspeed", "deepspeed", "backend=deepspeed")
    if deepspeed.get_accelerator().device_name() == "cpu":
        # It would spend minutes compiling a faster all-reduce. This switch is not public.
        getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    return deepspeed


def deepspeed_config(recipe: Recipe, dtype: torch.dtype) -> dict[str, Any]:
    """Everything but the batch sizes, which depend on the number of ranks."""
    config = {key: value for key, value in _read(recipe).items() if key not in FROM_THE_RECIPE}
    zero = config.setdefault("zero_optimization", {})
    zero["stage"] = recipe.zero_stage or zero.get("stage", 0)
    if recipe.offload_optimizer:
        zero["offload_optimizer"] = {"pin_memory": True, **zero.get("offload_optimizer", {})}
        zero["offload_optimizer"]["device"] = "cpu"
    config["fp16"] = config.get("fp16", {}) | {"enabled": dtype == torch.float16}
    config["bf16"] = config.pop("bfloat16", {}) | config.get("bf16", {})
    config["bf16"]["enabled"] = dtype == torch.bfloat16
    # Left alone, it adds up the micro-batches' gradients in 16 bits. A user's file decides that.
    if dtype != torch.float32 and config_file(recipe).parent == SHIPPED:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config | {"gradient_clipping": recipe.grad_clip, "zero_force_ds_cpu_optimizer": False}


def zero_stage(recipe: Recipe) -> int:
    stage = deepspeed_config(recipe, torch.float32)["zero_optimization"]["stage"]
    if stage not in (1, 2, 3):
        raise CompanionError(
            f"{config_file(recipe)} asks for ZeRO stage {stage!r}. Add zero_stage=1, 2 or 3. "
            "To shard nothing, use backend=ddp."
        )
    return stage


def overruled(recipe: Recipe, dtype: torch.dtype) -> list[str]:
    """The settings in the user's own file that the run does not follow."""
    if config_file(recipe).parent == SHIPPED:
        return []
    theirs, used = _read(recipe), flatten(deepspeed_config(recipe, dtype))
    changed = [key for key, value in flatten(theirs).items() if used.get(key, value) != value]
    return [key for key in FROM_THE_RECIPE if key in theirs] + changed


def config_file(recipe: Recipe) -> Path:
    name = recipe.deepspeed_config or ("zero3" if recipe.zero_stage == 3 else "zero2")
    path = SHIPPED / f"{name}.json" if name in ("zero2", "zero3") else Path(name)
    if not path.is_file():
        raise CompanionError(f"deepspeed_config={name} is not a file, nor zero2 or zero3.")
    return path


def _read(recipe: Recipe) -> dict[str, Any]:
    config = _without_auto(read_json(config_file(recipe)))
    for key in ("zero_optimization", "fp16", "bf16", "bfloat16", "data_types"):
        if not isinstance(config.get(key, {}), dict):
            raise CompanionError(f"In {config_file(recipe)}, `{key}` should be an object, {{...}}.")
    return config


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """Files made for Transformers say "auto" where the trainer is to choose."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value not in ("auto", None)
    }


def check_deepspeed(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> None:
    if sys.platform != "linux":
        raise CompanionError("DeepSpeed runs on Linux only. backend=fsdp shards the model too.")
    if not find_spec("deepspeed"):  # importing it takes seconds
        require("deepspeed", "deepspeed", "backend=deepspeed")
    file = config_file(recipe)
    zero = deepspeed_config(recipe, dtype)["zero_optimization"]
    half_on_cpu = dtype == torch.float16 and device.type == "cpu"
    if half_on_cpu and not import_deepspeed(device).get_accelerator().is_fp16_supported():
        raise CompanionError("DeepSpeed has no float16 on this CPU. Use dtype=auto.")
    if file.parent == SHIPPED:
        return

    try:
        checked = import_deepspeed(device).runtime.zero.config.DeepSpeedZeroConfig(**zero)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, ("zero_optimization", *problem["loc"])))
        raise CompanionError(f"DeepSpeed refuses `{key}` in {file}: {problem['msg']}.") from None
    if any(to and to.device == "nvme" for to in (checked.offload_optimizer, checked.offload_param)):
        raise CompanionError(
            f'{file} offloads to NVMe, which needs DeepSpeed\'s compiled optimizer. Use "cpu".'
        )
    if keys := overruled(recipe, dtype):
        warn(f"the recipe decides these, and not {file.name}: {', '.join(keys)}.")
