"""However a batch is split or padded, it gives one gradient."""

import subprocess
import sys

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file

from companion.data.batches import IGNORE, collate
from companion.launch.torchrun import TORCHRUN_WORKS, local_environment
from companion.model import save_model
from tests.helpers import OUR_TESTS, assert_close, random_llama
from tests.train.two_ranks import EMPTY, LONG, SHORT, backend_for, gradient


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """Transformers' loss and gradient for the two rows."""
    folder = tmp_path_factory.mktemp("judge")
    save_model(random_llama(), folder)
    judge, batch = transformers.AutoModelForCausalLM.from_pretrained(folder), collate([SHORT, LONG])
    loss = judge(batch.inputs, labels=batch.targets, shift_labels=batch.targets).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: w.grad for name, w in judge.named_parameters()}


@pytest.mark.parametrize(
    "micro_batches",
    [[[SHORT, LONG]], [[SHORT], [LONG]], [[EMPTY], [SHORT], [], [LONG, EMPTY]]],
    ids=["one batch", "two micro-batches", "some with no targets"],
)
def test_one_process(expected, micro_batches):
    """Faults 2 and 3."""
    assert_close(gradient(backend_for(world_size=1), micro_batches), expected, 1e-5)


@pytest.mark.skipif(not TORCHRUN_WORKS, reason="torchrun does not work on Windows")
def test_two_ranks(expected, tmp_path):
    """Faults 2 and 3."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, "-m", "tests.train.two_ranks", tmp_path]
    subprocess.run(command, check=True, env=local_environment(2) | OUR_TESTS)
    results = list(tmp_path.iterdir())
    assert len(results) == 4
    for file in results:
        assert_close(load_file(file), expected, 1e-5)


def test_padding_changes_no_loss():
    """Fault 5."""

    def padded(width):
        inputs, targets = LONG
        extra = (0, width - len(inputs))
        row = np.pad(inputs, extra), np.pad(targets, extra, constant_values=IGNORE)
        return gradient(backend_for(world_size=1), [[row]])

    assert_close(padded(32), padded(2048), 1e-5)
