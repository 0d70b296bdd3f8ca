"""What each part of a run costs in seconds: timed here, or worked out for a named GPU.

The bytes that a run writes, and whether there is room for them.
"""

import json
import math
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from companion.errors import CompanionError
from companion.files import cache_folder, read_json
from companion.hub import ADAPTER_CONFIG, find_config
from companion.launch.torchrun import local_environment
from companion.processes import child_environment
from companion.train.objectives.next_token import SAMPLE_TOKENS
from companion.workflows.plan.job import Job
from companion.workflows.plan.machine import Gpu
from companion.workflows.plan.memory import MARGIN, block_activations, memory, moments
from companion.workflows.plan.shape import block_matrices, count_parameters, flops_per_token

PROBE_FLOPS = {"cpu": 2e11, "mps": 2e12, "cuda": 2e13}  # about the most in one timed pass
PROBE_PARAMETERS = 50_000_000
PROBE_TIMEOUT = 300
PROBE_KEYS = {"optimizer", "grad_clip", "tuned", "activation_checkpointing", "lora"}

# Assumptions about a GPU that cannot be timed.
SHARE_OF_PEAK = 0.6  # that a large matrix product reaches
TRAFFIC = 12  # bytes that a block reads and writes for each byte that it keeps
SECONDS_TO_LAUNCH_BLOCK = 0.0015  # about 150 kernels, forward and backward, at 10 µs each
DISK_BYTES_PER_S = 500e6
SECONDS_TO_START = 15


@dataclass(frozen=True)
class Costs:
    startup: float
    row: float  # forward and backward, for one sequence
    update: float
    val_row: float
    sampled_token: float
    saved_byte: float


def run_seconds(job: Job, costs: Costs, steps: int, val_rows: int) -> dict[str, float]:
    recipe, each = job.recipe, job.sequences * (2 if job.recipe.needs_reference else 1)
    val_row = each * costs.val_row / job.corpus.packed  # held-out rows are not packed
    validations = 1 + math.ceil(steps / recipe.eval_every) if recipe.eval_every else 0
    checkpoints = math.ceil(steps / recipe.save_every) if recipe.save_every else 1
    sampled = min(SAMPLE_TOKENS, job.corpus.typical(recipe.seq_len, 1)[1] / job.corpus.packed)
    sampled *= recipe.objective != "reward"
    # The final model has no optimizer. With LoRA, the base and the merged model are each one.
    whole_models = 2 if recipe.lora.rank else 1 + recipe.needs_reference
    saved = checkpoints * checkpoint_bytes(job) + whole_models * 4 * job.weights.count
    seconds = {
        "startup": costs.startup,
        "steps": steps * step_seconds(job, costs),
        "validation": validations * math.ceil(val_rows / job.machine.world_size) * val_row,
        "sampling": validations * sampled * costs.sampled_token,
        "saving": saved * costs.saved_byte,
    }
    return seconds | {"total": sum(seconds.values())}


def step_seconds(job: Job, costs: Costs) -> float:
    sharing = job.machine.world_size if job.zero[0] else 1
    sequence = costs.row + costs.val_row * job.recipe.needs_reference
    return job.rows_per_rank * job.sequences * sequence + costs.update / sharing


def checkpoint_bytes(job: Job) -> int:
    return 4 * (job.weights.trained if job.recipe.lora.rank else job.weights.count) + moments(job)


def share_of_work(job: Job, length: int) -> float:
    """Of a pass that trains everything. A frozen matrix costs two products in place of three, and
    one below all that is trained costs one."""
    config, weights, again = job.config, job.weights, job.recipe.activation_checkpointing
    matrices, looking = 2 * block_matrices(config), 2 * length * config.n_heads * config.head_dim
    backward = matrices + 2 * looking + (matrices + looking) * again
    flops = config.n_layers * (matrices + looking) + len(weights.blocks) * backward
    flops += 2 * weights.trained_matrices + 4 * weights.adapters
    if job.recipe.objective != "reward":
        flops += (4 + 2 * weights.trains_head) * config.vocab_size * config.dim
    return flops / flops_per_token(config, length, again)


def estimated_costs(job: Job, gpu: Gpu, rows: int) -> Costs:
    """Arithmetic plus memory traffic, unless Python takes longer than that to hand out the work."""
    config, again = job.config, job.recipe.activation_checkpointing
    length, _ = job.corpus.typical(job.recipe.seq_len, rows)
    rows, trained = rows * job.sequences, job.weights.trained
    peak = 1e12 * (gpu.tflops_32 if job.machine.dtype == "float32" else gpu.tflops_16)
    bandwidth, count = 1e9 * gpu.gb_per_s, count_parameters(config)
    launching = config.n_layers * SECONDS_TO_LAUNCH_BLOCK
    block = block_activations(job, length, frozenset().union(*job.weights.blocks))
    moved = TRAFFIC * config.n_layers * block + 32 * config.vocab_size
    flops = flops_per_token(config, length) * share_of_work(job, length)
    token = flops / (SHARE_OF_PEAK * peak) + moved / bandwidth
    # Each micro-batch also reads every weight, and adds to every gradient.
    row = max(rows * length * token + 12 * (count + trained) / bandwidth, launching) / rows
    # Muon makes its updates orthogonal with fifteen matrix products, in float32.
    muon = 30 * config.dim * trained * (job.recipe.optimizer == "muon") / (1e12 * gpu.tflops_32)
    return Costs(
        startup=SECONDS_TO_START,
        row=row * (4 / 3 if again else 1),
        update=40 * trained / bandwidth + muon / SHARE_OF_PEAK,
        val_row=row / 3,
        sampled_token=max(4 * count / bandwidth, launching / 3),
        saved_byte=1 / DISK_BYTES_PER_S,
    )


def probed_costs(job: Job, rows: int) -> Costs:
    """Time a slice of the model in a process of its own, and scale the result up."""
    length, targets = job.corpus.typical(job.recipe.seq_len, rows)
    part, rows = _slice(job, rows * job.sequences, length)
    targets = 1 if job.recipe.objective == "reward" else targets
    order: dict[str, object] = {
        "recipe": part.recipe.model_dump(include=PROBE_KEYS) | {"dtype": job.machine.dtype},
        "config": vars(part.config) | {"rope_scaling": None},
        "device": str(job.machine.device),
        "batch": [rows, length, targets],
    }
    ranks = job.machine.world_size
    began = time.perf_counter()
    timed = _run_probe(order, local_environment(ranks) if ranks > 1 else child_environment())
    importing = time.perf_counter() - began - timed.pop("all")

    scale = job.config.n_layers / part.config.n_layers
    timed = {name: scale * seconds for name, seconds in timed.items()}
    timed["saved_byte"] /= scale
    if job.recipe.freeze_except:  # it names blocks that the slice may lack, so all was trained
        timed["row"] *= share_of_work(job, length)
        timed["update"] *= job.weights.trained / job.weights.count
    # The command and torchrun start first, and each imports about half of what a rank does.
    timed["startup"] += importing * (1 if job.backend == "single" else 2)
    return Costs(**timed)


def _slice(job: Job, rows: int, length: int) -> tuple[Job, int]:
    """Some of the blocks with the same share of the vocabulary, so every cost shrinks alike."""
    config = job.config
    row_flops = length * flops_per_token(config, length) / config.n_layers
    budget = PROBE_FLOPS[job.machine.device.type]
    by_size = PROBE_PARAMETERS * config.n_layers / count_parameters(config)
    layers = max(1, int(min(config.n_layers, budget / (rows * row_flops), by_size)))
    vocab_size = math.ceil(config.vocab_size * layers / config.n_layers)
    plain: dict[str, object] = {"objective": "sft", "freeze_except": None}
    if job.recipe.lora.rank:  # a layer that is adapted in any block is adapted in each
        targets = sorted(frozenset().union(*job.weights.blocks))
        plain["lora"] = job.recipe.lora.model_copy(update={"targets": targets})
    part = Job(
        job.recipe.model_copy(update=plain | {"backend": "ddp"}),  # nothing sharded; room to spare
        replace(config, n_layers=layers, vocab_size=vocab_size),
        job.corpus,
        job.machine,
    )
    rows = max(1, min(rows, int(budget / row_flops)))
    while rows and memory(part, rows)["total"] > MARGIN * job.machine.memory:
        rows //= 2
    if not rows:
        raise CompanionError("there is too little free memory to time a step")
    return part, rows


def _run_probe(order: dict[str, object], environment: dict[str, str]) -> dict[str, float]:
    command = [sys.executable, "-m", "companion.workflows.plan.probe", json.dumps(order)]
    try:
        result = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=PROBE_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise CompanionError(f"a few steps took over {PROBE_TIMEOUT} seconds") from None
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise CompanionError(f"the timed steps failed ({cause}). Try `companion doctor`")
    return json.loads(result.stdout.splitlines()[-1])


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
