"""The bytes that a run writes, and whether there is room for them."""

import math
import shutil
from pathlib import Path

from companion.files import cache_folder, read_json
from companion.hub import ADAPTER_CONFIG, find_config
from companion.workflows.plan.job import Job
from companion.workflows.plan.timing import checkpoint_bytes


def disk_space(job: Job, steps: int | None) -> dict[str, int]:
    """At the fullest: the checkpoints that are kept, the best one, and one being written."""
    recipe, weights = job.recipe, job.weights
    kept = recipe.keep_checkpoints + bool(recipe.eval_every) + 1
    if steps:
        kept = min(kept, math.ceil(steps / (recipe.save_every or steps)))
    sizes = {"checkpoints": kept * checkpoint_bytes(job), "model": 4 * weights.count}
    if recipe.keeps_base:
        sizes["base"] = _base_width(job) * weights.count
    if recipe.lora.rank:
        sizes["adapter"] = 4 * weights.trained

    tokens, rows = job.corpus.tokens or 0, job.corpus.rows or 0
    sizes["data"] = tokens * (2 if job.config.vocab_size <= 2**16 else 4)
    if recipe.objective != "pretrain":  # a mask, and each conversation's place and key
        sizes["data"] += tokens + 40 * rows * (2 if recipe.objective in ("reward", "dpo") else 1)
    if recipe.objective == "grpo":  # each prompt as a line of JSON, for the reward to read
        sizes["data"] += (job.corpus.text or 4 * tokens) + 40 * rows
    return sizes | {"total": sum(sizes.values())}


def _base_width(job: Job) -> int:
    """Weights that came in bfloat16 stay so, unless the run changes some before it starts."""
    name, recipe = job.recipe.init_from, job.recipe
    if not name or recipe.lora.quantize or recipe.tokenizer:
        return 4
    if (Path(name) / ADAPTER_CONFIG).exists():
        return 4
    stored = read_json(find_config(name))
    return 2 if (stored.get("dtype") or stored.get("torch_dtype")) == "bfloat16" else 4


def lack_of_disk(disk: dict[str, int]) -> list[str]:
    cache = next(path for path in (cache_folder(), *cache_folder().parents) if path.exists())
    wanted = [(Path.cwd(), disk["total"] - disk["data"]), (cache, disk["data"])]
    if cache.stat().st_dev == Path.cwd().stat().st_dev:
        wanted = [(Path.cwd(), disk["total"])]
    return [
        f"The disk that holds {folder} has {free / 1e9:.1f} GB free, and needs {size / 1e9:.1f}. "
        "Lower keep_checkpoints, or move --out or COMPANION_CACHE."
        for folder, size in wanted
        if size > (free := shutil.disk_usage(folder).free)
    ]
