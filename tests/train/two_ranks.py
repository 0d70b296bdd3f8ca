"""The rows for test_loss.py, and the script that it runs under torchrun."""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from companion.data.batches import IGNORE, collate
from companion.processes import clean_exit
from companion.recipe import load_recipe
from companion.train.backends.ddp import leave_group
from companion.train.loop import update
from companion.train.objectives.next_token import NextToken
from companion.train.rank import make_backend
from tests.helpers import random_llama


def row(length, targets):
    tokens = np.random.RandomState(length).randint(97, size=length + 1)
    return tokens[:-1], np.where(np.arange(length) < length - targets, IGNORE, tokens[1:])


SHORT, LONG, EMPTY = row(7, targets=2), row(20, targets=16), row(5, targets=0)


def backend_for(world_size):
    recipe = load_recipe("tiny", ["grad_clip=0"])
    objective = NextToken(random_llama(), None, None, None, recipe)
    return make_backend(recipe.backend_for(world_size), objective, torch.device("cpu"))


def gradient(backend, micro_batches):
    backend.model.zero_grad()
    batches = [collate(rows) for rows in micro_batches]
    backend.zero_grad = lambda: None  # keep the gradient, to look at it
    [loss] = backend.sum(update(backend, batches, lr=0.0)[0])
    gradients = {name: weight.grad for name, weight in backend.model.named_parameters()}
    return {"loss": torch.tensor(loss), **gradients}


@clean_exit()
def run():
    backend = backend_for(world_size=2)
    cases = {
        "a row each": ([[SHORT]], [[LONG]]),
        "one rank with no targets": ([[SHORT], [LONG]], [[EMPTY], []]),
    }
    for name, shares in cases.items():
        save_file(
            gradient(backend, shares[backend.rank]), Path(sys.argv[1], f"{name} {backend.rank}")
        )
    leave_group(backend)


if __name__ == "__main__":
    run()
