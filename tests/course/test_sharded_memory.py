"""The lesson's formula against the bytes that real ranks hold."""

import json
from importlib.util import find_spec

import pytest
import torch
from torch._subclasses import FakeTensorMode

from companion.course.exercises.zero import bytes_per_rank
from companion.course.ranks import torchrun
from companion.course.scripts import sharded_memory


def test_a_tensor_counts_while_python_holds_it_and_not_while_only_an_exchange_does():
    weight = torch.nn.Parameter(torch.zeros(1000))
    weight.grad = torch.zeros(1000)
    kept = [weight, torch.zeros(1000)]
    with FakeTensorMode():
        _fakes = [torch.zeros(7)]  # as the compiler leaves behind. They have no address
    exchange = torch.futures.Future()  # holds its tensor from C++, as gloo's threads do
    exchange.set_result(torch.zeros(1000))

    counted = sharded_memory.every_block()

    assert [counted[tensor.data_ptr()] for tensor in (*kept, weight.grad)] == [4000] * 3
    assert exchange.value().data_ptr() not in counted


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_each_kind_of_memory_falls_as_the_formula_says():
    """On four ranks, where the lesson has two."""
    printed = torchrun("-m", sharded_memory.__name__, "zero1", "zero2", "zero3", nproc=4)
    parameters = sum(weight.numel() for weight in sharded_memory.example_model().parameters())
    report = json.loads(printed.splitlines()[-1])
    for stage in (1, 2, 3):
        weights, gradients, optimizer = bytes_per_rank.reference(parameters, 4, stage)
        assert len(report[f"zero{stage}"]["bytes"]) == 4
        for held in report[f"zero{stage}"]["bytes"]:
            assert held["weights"] == pytest.approx(weights, rel=0.001)
            assert held["optimizer"] == pytest.approx(optimizer, rel=0.001)
            bucket = 2 * sharded_memory.SMALL_BUFFERS["reduce_bucket_size"]
            assert gradients <= held["gradients"] <= gradients + 3 * bucket
