"""In 16 bits, every backend adds up its micro-batches' gradients in float32.

The test runs this file under torchrun.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from companion.data.batches import collate
from companion.launch.torchrun import local_environment
from companion.processes import clean_exit
from companion.recipe import load_recipe
from companion.train.backends.ddp import leave_group
from companion.train.deepspeed_config import import_deepspeed
from companion.train.loop import update
from companion.train.objectives.next_token import NextToken
from companion.train.rank import make_backend
from tests.helpers import OUR_TESTS, TORCHRUN, random_llama
from tests.train.two_ranks import row

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed, and so Linux"),
]

PIECES = 32  # a power of two, so that dividing by it rounds nothing
RUNS = {
    "ddp": ["backend=ddp"],
    "fsdp": ["backend=fsdp"],
    "zero1": ["zero_stage=1"],
    "zero2": ["zero_stage=2"],
    "zero3": ["zero_stage=3"],
    "zero1 offload": ["zero_stage=1", "offload_optimizer=true"],
    "zero2 offload": ["zero_stage=2", "offload_optimizer=true"],
    "zero3 offload": ["zero_stage=3", "offload_optimizer=true"],
}


def gradient(settings, pieces):
    """The mean over so many copies of one micro-batch, as AdamW's first moment records it."""
    recipe = load_recipe("tiny", ["grad_clip=0", "optimizer=adamw", "dtype=bfloat16", *settings])
    batches = [collate([row(16, targets=16)])] * pieces
    objective = NextToken(random_llama(), None, None, None, recipe)
    objective.train_batches = lambda *_: batches
    backend = make_backend(recipe.backend_for(2), objective, torch.device("cpu"))
    update(backend, batches, lr=0.0)
    moments = [backend.state_of(weight)["exp_avg"] for weight in backend.weights.values()]
    return torch.cat([moment.flatten() for moment in moments])


@clean_exit()
def run():
    import_deepspeed(torch.device("cpu"))
    found = {name: [gradient(RUNS[name], pieces) for pieces in (1, PIECES)] for name in RUNS}
    torch.save(found, Path(sys.argv[1], str(torch.distributed.get_rank())))
    torch.distributed.barrier()
    leave_group()


@pytest.fixture(scope="module")
def gradients(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gradients")
    environment = local_environment(2) | OUR_TESTS
    done = subprocess.run([*TORCHRUN, __file__, folder], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return torch.load(folder / "0")


def distance(found, right):
    return ((found - right).norm() / right.norm()).item()


@pytest.mark.parametrize("name", RUNS)
def test_many_micro_batches_add_up_to_the_gradient_of_one(gradients, name):
    one, many = gradients[name]
    assert distance(many, one) < 1e-6


@pytest.mark.parametrize("name", [name for name in RUNS if "zero" in name])
def test_deepspeeds_gradient_is_fsdps(gradients, name):
    """Both compute with weights in bfloat16, so they round in the same places."""
    assert distance(gradients[name][1], gradients["fsdp"][1]) < 1e-6


if __name__ == "__main__":
    run()
