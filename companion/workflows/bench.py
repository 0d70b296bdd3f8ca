"""How fast does this machine train?

What to time: the recipe that was asked for, or one that suits the device.

What a device is called, and the rate that its maker publishes.

Time a recipe in new processes, so that their peak memory is its own.

Time a recipe on one process, and then on several. The report holds no name or path of yours.
"""

import math
import os
import platform
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from companion.console import note
from companion.device import describe, devices_for_ranks
from companion.errors import CompanionError, TrainingFailed
from companion.files import read_json, write_json
from companion.launch.torchrun import local_environment
from companion.processes import apart
from companion.recipe import Recipe, builtin_recipes, load_recipe
from companion.tokenizer import load_tokenizer
from companion.train.starting_model import check_starting_model, model_config
from companion.train.tuned import compiles
from companion.workflows.plan import size
from companion.workflows.plan.corpus import Corpus
from companion.workflows.plan.job import Job
from companion.workflows.plan.machine import GPUS, find_gpu, this_machine
from companion.workflows.plan.memory import MARGIN, memory
from companion.workflows.plan.shape import flops_per_token
from companion.workflows.plan.timing import share_of_work

SMALL, LARGE = "83m", "215m"
ROOM_FOR_LARGE = 20 * 2**30
MOST_ROWS = {"cpu": 2, "mps": 4, "cuda": 64}
FULL_ROWS = Corpus(None, None, "random tokens")
LESS_MEMORY = (
    "Lower micro_batch_size or seq_len, add activation_checkpointing=true, or time a smaller "
    "recipe, as in `companion bench tiny`."
)


def choose(name: str | None, overrides: Sequence[str], nproc: int) -> tuple[str, Job]:
    """The recipe's name, and its job with the batch that is to be timed.

    A recipe's whole batch can take minutes on a small machine. So unless `batch_size` is among
    the overrides, a step is one micro-batch on each process.
    """
    given = {override.partition("=")[0] for override in overrides}
    recipe = load_recipe(name or SMALL, overrides)
    if recipe.objective not in ("pretrain", "sft") or recipe.trainer != "companion":
        raise CompanionError(
            "bench times objective=pretrain and objective=sft, with trainer=companion. For any "
            "other run, train a few steps and read tokens_per_s in its metrics.jsonl."
        )
    # The batch is chosen below, so the recipe's own is not to be refused here.
    machine = this_machine(recipe.model_copy(update={"batch_size": nproc}), nproc)
    chosen = name or SMALL
    if not name and machine.device.type == "cuda" and machine.memory >= ROOM_FOR_LARGE:
        chosen, recipe = LARGE, load_recipe(LARGE, overrides)
    tokenizer = load_tokenizer(recipe.tokenizer) if recipe.tokenizer else None
    check_starting_model(recipe, tokenizer)
    job = Job(recipe, model_config(recipe, tokenizer), FULL_ROWS, machine)

    rows = recipe.micro_batch_size
    if not name and "micro_batch_size" not in given:
        rows = MOST_ROWS[machine.device.type]
        while rows > 1 and not _fits(job, rows):
            rows //= 2
    batch_size = rows * nproc if rows and "batch_size" not in given else recipe.batch_size
    if batch_size % nproc:
        raise CompanionError(
            f"batch_size={batch_size} does not divide evenly between {nproc} processes, so some "
            f"would wait. Try batch_size={batch_size + -batch_size % nproc}."
        )
    share = batch_size // nproc
    rows = min(rows or share, share)
    # A GPU says when it is full. A machine that is full swaps, or kills some process.
    if machine.device.type != "cuda" and not _fits(job, rows):
        raise CompanionError(
            f"This would run out of memory: a process needs about "
            f"{size(memory(job, rows)['total'])}, and can have {size(machine.memory)}. "
            + LESS_MEMORY
        )
    recipe = recipe.model_copy(update={"batch_size": batch_size, "micro_batch_size": rows})
    return chosen, Job(recipe, job.config, FULL_ROWS, machine)


def _fits(job: Job, rows: int) -> bool:
    return memory(job, rows)["total"] <= MARGIN * job.machine.memory


# Where a driver's name for a GPU is not the planner's. An H100 PCIe or NVL is a slower part.
DRIVER_NAMES = {
    r"H100 80GB HBM3|\bH200$": "h100",
    r"\bA100\b": "a100-80gb",  # all have the same peak
    r"\bT4$": "t4",
}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return describe(device)
    return f"{_processor()} ({describe(device)})"


def published_rate(gpu_name: str, dtype: str) -> float | None:
    """Dense FLOPs a second, if the planner has figures for this very GPU."""
    keys = [key for pattern, key in DRIVER_NAMES.items() if re.search(pattern, gpu_name)]
    try:
        gpu = GPUS[keys[0]] if keys else find_gpu(gpu_name)
    except CompanionError:
        return None
    if dtype == "bfloat16" and not gpu.bfloat16:
        return None
    return 1e12 * (gpu.tflops_32 if dtype == "float32" else gpu.tflops_16)


def peak_rate(device: torch.device, dtype: str, measured: float) -> tuple[float, str]:
    """What MFU is a share of, and whether that is `published` or `measured`."""
    if device.type == "cuda" and (
        rate := published_rate(torch.cuda.get_device_name(device), dtype)
    ):
        return rate, "published"
    return measured, "measured"


def _processor() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1].strip()
    return platform.processor() or platform.machine()


OUT_OF_MEMORY = re.compile("MemoryError|out of memory|allocate memory|not enough memory")


def time_ranks(
    recipe: Recipe, devices: list[torch.device], seconds: float, environment: dict[str, str]
) -> list[dict[str, Any]]:
    """What each rank measured. None outlives the call."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, ExitStack() as stack:
        folder = Path(name)
        order = {"recipe": recipe.model_dump(mode="json"), "devices": list(map(str, devices))}
        write_json(folder / "order.json", order | {"seconds": seconds, "parent": os.getpid()})
        processes = []
        for rank, device in enumerate(devices):
            local = rank if device.index is None else device.index  # DeepSpeed's GPU number
            place = {"RANK": rank, "LOCAL_RANK": local, "WORLD_SIZE": len(devices)}
            process = subprocess.Popen(
                [sys.executable, "-m", "companion.workflows.stopwatch", name],
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context((folder / f"{rank}.log").open("wb")),
                stderr=subprocess.STDOUT,
                env=environment | {key: str(value) for key, value in place.items()},
                **apart(),
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.05)
        if any(codes):
            raise _failure(folder, codes)
        return [read_json(folder / f"{rank}.json") for rank in range(len(devices))]


def _failure(folder: Path, codes: list[int | None]) -> CompanionError:
    """One rank's failure makes the others fail too: blame one that was killed, or the first."""
    for rank, code in enumerate(codes):
        if code and code < 0 and not (folder / f"{rank}.json").exists():
            with suppress(ValueError):
                return TrainingFailed(
                    f"Process {rank} was ended by {signal.Signals(-code).name}. If nobody killed "
                    f"it, the machine may be out of memory. {LESS_MEMORY}"
                )
    reports = sorted(folder.glob("[0-9]*.json"), key=lambda report: report.stat().st_mtime_ns)
    errors = [error for report in reports if (error := read_json(report).get("error"))]
    rank = next(rank for rank, code in enumerate(codes) if code)
    log = (folder / f"{rank}.log").read_text(encoding="utf-8", errors="replace")
    cause = errors[0] if errors else log.strip().rpartition("\n")[2] or f"status {codes[rank]}"
    if OUT_OF_MEMORY.search(cause):
        return CompanionError(f"The timed steps ran out of memory. {LESS_MEMORY} ({cause})")
    compiler = re.search("Inductor|Compiler|Triton", cause)
    cure = "Add compile=false." if compiler else "Try `companion doctor`."
    return TrainingFailed(f"The timed steps failed ({cause}). {cure}")


SHAPE = ("dim", "n_layers", "n_heads", "n_kv_heads", "hidden_dim", "vocab_size")
SETTINGS = ("seq_len", "micro_batch_size", "optimizer", "tuned", "activation_checkpointing")


def bench(
    name: str | None = None, overrides: Sequence[str] = (), nproc: int = 1, seconds: float = 10
) -> dict[str, Any]:
    """With several processes, each has the rows and the threads that the one alone had."""
    if not 0 < seconds < math.inf:
        raise CompanionError(f"--seconds must be above 0 and finite, not {seconds:g}.")
    name, job = choose(name, overrides, nproc)
    recipe, dtype = job.recipe, job.machine.dtype
    devices, environment = devices_for_ranks(recipe.devices, nproc), local_environment(nproc)

    compiling = " Compiling comes first, and can take minutes." * compiles(recipe, devices[0])
    note(f"Timing {name} on one process.{compiling}")
    share = recipe.model_copy(update={"batch_size": job.rows_per_rank})
    together = [alone] = time_ranks(share, devices[:1], seconds, environment)
    if nproc > 1:
        note(f"Timing it on {nproc} processes.")
        together = time_ranks(recipe, devices, seconds, environment)

    flops = _model_flops(job)
    peak, source = peak_rate(devices[0], dtype, alone["matmul_rate"])
    report = {
        "versions": {
            "companion": version("build-a-llama"),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "rocm": torch.version.hip,
        },
        "system": f"{platform.system()} {platform.machine()}",
        "device": " + ".join(dict.fromkeys(map(device_name, devices))),
        "device_type": devices[0].type,
        "threads": alone["threads"],
        "dtype": dtype,
        "recipe": name if name in builtin_recipes() else None,
        "parameters": alone["parameters"],
        "trained_parameters": job.weights.trained,
        "shape": {key: getattr(job.config, key) for key in SHAPE},
        "settings": recipe.model_dump(include=set(SETTINGS))
        | {"compile": alone["compiled"], "cuda_graphs": recipe.cuda_graphs},
        "flops_per_token": flops,
        "matmul_flops_per_s": alone["matmul_rate"],
        "peak_flops_per_s": peak,
        "peak_source": source,
        **_figures(job, together, flops / peak),
    }
    if nproc > 1:
        one = _figures(job, [alone], flops / peak)
        report["one_process"] = one
        report["scaling_efficiency"] = report["tokens_per_s"] / (nproc * one["tokens_per_s"])
        report["all_reduce"] = together[0]["all_reduce"]
    return report


def _model_flops(job: Job) -> int:
    """For a token. A frozen weight needs no gradient, and what is computed twice counts once."""
    once = job.recipe.model_copy(update={"activation_checkpointing": False})
    share = share_of_work(Job(once, job.config, job.corpus, job.machine), once.seq_len)
    return round(share * flops_per_token(job.config, once.seq_len))


def _figures(job: Job, ranks: list[dict[str, Any]], least_seconds: float) -> dict[str, Any]:
    """`least_seconds` is what a token would take on one device at its peak."""
    batch_size = job.rows_per_rank * len(ranks)
    rates = [batch_size * job.recipe.seq_len / taken for taken in ranks[0]["step_seconds"]]
    return {
        "nproc": len(ranks),
        "backend": ranks[0]["backend"],
        "batch_size": batch_size,
        "steps": ranks[0]["steps"],
        "tokens_per_s": statistics.median(rates),
        "tokens_per_s_range": [min(rates), max(rates)],
        "mfu": statistics.median(rates) * least_seconds / len(ranks),
        "peak_memory": max(rank["peak_memory"] for rank in ranks),
    }
