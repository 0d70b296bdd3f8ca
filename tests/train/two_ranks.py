"""The rows for test_loss.py, and the script that it runs under torchrun."""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from companion.data.batches import IGNORE, collate
from companion.processes import clean_exit
from companion.recipe import load_recipe
from companion.train.backends import make_backend
from companion.train.objectives import NextToken
from tests.helpers import random_llama


def row(length, targets):
    tokens = np.random.RandomState(length).randint(97, size=length + 1)
    return tokens[:-1], np.where(np.arange(length) < length - targets, IGNORE, tokens[1:])


SHORT, LONG, EMPTY = row(7, targets=2), row(20, targets=16), row(5, targets=0)


def backend_for(world_size):
    recipe = load_recipe("tiny")
    objective = NextToken(random_llama(), None, None, None, recipe)
    return make_backend(objective, recipe, torch.device("cpu"), world_size, ddp=world_size > 1)


def gradient(backend, micro_batches):
    backend.model.zero_grad()
    batches = [collate(rows) for rows in micro_batches]
    [targets] = backend.sum(sum(batch.count for batch in batches))
    [loss] = backend.sum(backend.backward(batches, targets))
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
    backend.close()


if __name__ == "__main__":
    run()
