"""The process that `plan` starts, to time the trainer's own code on random tokens."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch

import companion.launch.foreground  # noqa: F401  (all that a real run imports)
from companion.data.batches import IGNORE, collate
from companion.device import take_device
from companion.files import cache_folder
from companion.folders import new_folder
from companion.inference.generate import Decoder
from companion.inference.sampling import Sampling, choose
from companion.model import Llama, LlamaConfig, save_model
from companion.model.lora import merged
from companion.model.parts import evaluating
from companion.recipe import Recipe
from companion.train.backends import Backend
from companion.train.backends.state import save_state
from companion.train.loop import update as take_update
from companion.train.objectives.next_token import NextToken
from companion.train.starting_model import adapt

SECONDS_OF_STEPS = 4
FEWEST_STEPS = 2
MOST_STEPS = 200
SAMPLED_TOKENS = 24


def probe(order: dict[str, Any]) -> dict[str, float]:
    """The fields of `Costs`, and under `all` the time that this took."""
    began = time.perf_counter()
    device, config = torch.device(order["device"]), LlamaConfig(**order["config"])
    recipe = Recipe(**{"data": {"train": "stories"}, "steps": 1} | order["recipe"])

    def timed(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        if device.type != "cpu":  # a GPU is still working when Python moves on
            getattr(torch, device.type).synchronize()
        return time.perf_counter() - start

    rows, length, targets = order["batch"]
    tokens = np.random.RandomState(0).randint(config.vocab_size, size=(rows, length + 1))
    trained = np.arange(length) >= length - targets
    made_up = [(row[:-1], np.where(trained, row[1:], IGNORE)) for row in tokens]
    batch = collate(made_up)

    take_device(device)
    no_data: Any = None
    model = Llama(config)
    adapt(model, recipe)
    backend = Backend(NextToken(model, no_data, no_data, None, recipe), recipe, device)

    def step() -> tuple[float, float]:
        both = timed(lambda: take_update(backend, [collate(made_up)], 1e-4))
        alone = timed(
            lambda: take_update(backend, [collate([(tokens[0, :1], tokens[0, :1])])], 1e-4)
        )
        return max(0, both - alone), alone

    step()  # the first is slow: it asks for memory, and picks kernels
    warmed_up = time.perf_counter() - began
    steps = [step() for _ in range(FEWEST_STEPS)]
    while sum(map(sum, steps)) < SECONDS_OF_STEPS and len(steps) < MOST_STEPS:
        steps.append(step())
    passes, update = map(mean, zip(*steps, strict=True))

    with evaluating(model), torch.no_grad():
        validating = [timed(lambda: backend.objective(batch)) for _ in range(1 + len(steps) // 8)]
        decoder, generator = Decoder(backend.model, [[0]], config.vocab_size), torch.Generator()
        sampling = [
            timed(lambda: decoder.append(choose(decoder.logits, Sampling(top_k=40), generator)))
            for _ in range(SAMPLED_TOKENS)
        ]
    saved: list[int] = []
    saving = timed(lambda: saved.append(_save(backend)))
    return {
        "startup": max(0, warmed_up - passes - update),
        "row": passes / rows,
        "update": update,
        "val_row": mean(validating) / rows,
        "sampled_token": mean(sampling),
        "saved_byte": saving / saved[0],
        "all": time.perf_counter() - began,
    }


def _save(backend: Backend) -> int:
    """Write a whole model and the optimizer's state. Return their bytes."""
    cache_folder().mkdir(parents=True, exist_ok=True)  # the usual temporary folder may be in memory
    with (
        tempfile.TemporaryDirectory(dir=cache_folder()) as folder,
        new_folder(Path(folder, "checkpoint")) as draft,
    ):
        save_model(merged(backend.model) if backend.recipe.lora.rank else backend.model, draft)
        save_state(backend, draft)
        return sum(file.stat().st_size for file in draft.iterdir())


if __name__ == "__main__":
    print(json.dumps(probe(json.loads(sys.argv[1]))))
