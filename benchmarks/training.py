"""Tokens a second in training on a CPU: our step against Transformers' Llama of the same shape.

python benchmarks/training.py [KEY=VALUE ...] [--repeats 7] [--steps 2] [--eager] [--compile-peer]
python benchmarks/training.py --profile [--eager]

The model is `83m`, and a step is 2 × 512 random tokens: forward, backward, clipping and fused
AdamW. All use every core, or as many as OMP_NUM_THREADS says. It needs about 9 GB of memory.
"""

import argparse
import re
from collections import Counter
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from contenders import Contender, Transformers, device_of, ours, shared_recipe
from side_by_side import in_turn, ratio, spread

from companion.device import pick_dtype
from companion.recipe import Recipe
from companion.train.starting_model import model_config
from companion.workflows.plan.shape import flops_per_token
from companion.workflows.stopwatch import matmul_rate, seconds

SETTINGS = ["batch_size=2", "devices=cpu", "optimizer=adamw", "compile=false"]
WARM_UP = 2  # steps: the first compiles, and the second is the first with an optimizer's state
GROUPS = {
    "matmul": r"::(add|b|badd|baddb)?mm_?$|mkldnn|mkl::",
    "attention": r"attention",
    "optimizer": r"adamw|_foreach_|linalg_vector_norm",  # with clipping
}


def tokens_a_second(steps: Any, count: int) -> float:
    tokens = count * steps.recipe.batch_size * steps.recipe.seq_len
    return round(tokens / seconds(partial(steps.take, count), device_of(steps.recipe)), 1)


def profile(steps: Any, count: int) -> tuple[float, dict[str, float]]:
    """The seconds of a step, and each operator's own part of them."""
    with torch.profiler.profile() as profiler:
        total = seconds(partial(steps.take, count), device_of(steps.recipe))
    own = {event.key: event.self_cpu_time_total / 1e6 / count for event in profiler.key_averages()}
    return total / count, own


def print_profile(name: str, total: float, operators: dict[str, float]) -> None:
    groups: Counter[str] = Counter(dict.fromkeys(GROUPS, 0))
    others: Counter[str] = Counter()
    for operator, time in operators.items():
        if group := next((g for g, names in GROUPS.items() if re.search(names, operator)), None):
            groups[group] += time
        else:
            others[operator] = time
    rows = [*groups.items(), ("the rest", total - groups.total())]
    rows += [(f"  {operator[:42]}", time) for operator, time in others.most_common(8)]
    print(f"\n{name}: {total:.3f} s a step")
    for label, time in rows:
        print(f"  {label:46}{time:7.3f} s {time / total:6.1%}")


def print_rates(recipe: Recipe, rates: dict[str, list[float]]) -> None:
    matmul = rates.pop("matmul")
    flops = flops_per_token(model_config(recipe), recipe.seq_len)
    print(f"Matmul rate: {spread(matmul, '.0f')} GFLOP/s. A token costs {flops / 1e6:.0f} MFLOP.")
    for name, tokens in rates.items():
        shares = [rate * flops / 1e9 / peak for rate, peak in zip(tokens, matmul, strict=True)]
        print(f"{name:24}{spread(tokens, '.0f')} tokens/s, {spread(shares, '.0%')} of that rate")
    for peer in (name for name in rates if name.startswith("Transformers")):
        for name in (name for name in rates if name.startswith("ours")):
            print(f"{name} / {peer}: {ratio(rates[name], rates[peer])} ×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to the recipe")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--steps", type=int, default=2, help="timed in each round")
    parser.add_argument("--eager", action="store_true", help="leave our compiled step out")
    parser.add_argument("--compile-peer", action="store_true", help="add Transformers, compiled")
    parser.add_argument("--profile", action="store_true", help="only show where our time goes")
    options = parser.parse_intermixed_args()
    recipe = shared_recipe("83m", SETTINGS + options.overrides)
    compiled, device = recipe.model_copy(update={"compile": True}), device_of(recipe)

    entries = {
        "Transformers eager": (Transformers, recipe, not options.profile),
        "ours eager": (ours, recipe, True),
        "ours compiled": (ours, compiled, not options.eager),
        "Transformers compiled": (Transformers, compiled, options.compile_peer),
    }
    with ExitStack() as stack:
        contenders = {
            name: stack.enter_context(Contender(build, settings))
            for name, (build, settings, wanted) in entries.items()
            if wanted
        }
        (parameters,) = {contender.parameters for contender in contenders.values()}  # all alike
        print(
            f"{parameters:,} parameters, {recipe.batch_size} × {recipe.seq_len} tokens a step, "
            f"{torch.get_num_threads()} threads, torch {torch.__version__}, "
            f"transformers {version('transformers')}"
        )
        for name, contender in contenders.items():
            contender.do(tokens_a_second, WARM_UP)
            if options.profile:
                print_profile(name, *contender.do(profile, options.steps))
        if options.profile:
            return
        timed = {
            name: partial(contender.do, tokens_a_second, options.steps)
            for name, contender in contenders.items()
        }
        dtype = pick_dtype(recipe.dtype, device)
        timed["matmul"] = lambda: round(matmul_rate(device, dtype) / 1e9, 1)
        print_rates(recipe, in_turn(timed, options.repeats))


if __name__ == "__main__":
    main()
