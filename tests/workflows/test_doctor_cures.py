"""Break a kernel on the CPU: the doctor's real comparison must notice, and its cure must work."""

import json

import pytest
import torch
from torch.nn import functional as F

from companion.errors import TrainingFailed
from companion.model.llama import Trunk
from companion.processes import Outcome
from companion.workflows.doctor import probes
from companion.workflows.doctor.devices import judge_numbers
from companion.workflows.doctor.machine import Machine
from tests.helpers import assert_close, losses, train

FUSED = F.scaled_dot_product_attention


def wrong_scale(q, k, v, *rest, **options):
    return FUSED(q * 0.98, k, v, *rest, **options)


def ignores_the_mask(q, k, v, *rest, **options):
    return FUSED(q, k, v, is_causal=True)


def wrong_backward(q, k, v, *rest, **options):
    return FUSED(q, 0.5 * k + 0.5 * k.detach(), v, *rest, **options)


def gives_nan(*arguments, **options):
    return FUSED(*arguments, **options) * torch.nan


def examine_cpu(named="cpu"):
    device = {"device": named, "architecture": None, "dtype": "float32"}
    outcome = Outcome(dict(probes.compare("cpu")))
    return {finding.check: finding for finding in judge_numbers(device, outcome, Machine(), [])}


@pytest.mark.parametrize("kernel", [wrong_scale, ignores_the_mask, wrong_backward, gives_nan])
def test_a_wrong_fused_kernel_is_found_and_nothing_else_is_blamed(monkeypatch, kernel):
    monkeypatch.setattr(F, "scaled_dot_product_attention", kernel)
    found = examine_cpu()
    assert [finding.status for finding in found.values()] == ["ok", "ok", "problem"]
    assert "model.attention=plain" in found["attention"].cure
    json.dumps(vars(found["attention"]), allow_nan=False)


def test_plain_attention_cures_a_wrong_fused_kernel(tmp_path, text_file, monkeypatch):
    healthy = losses(train(tmp_path / "healthy", text_file))
    monkeypatch.setattr(F, "scaled_dot_product_attention", gives_nan)
    with pytest.raises(TrainingFailed):
        train(tmp_path / "sick", text_file)
    assert_close(
        losses(train(tmp_path / "sick", text_file, "model.attention=plain")), healthy, 1e-5
    )


def test_an_apple_gpu_with_wrong_numbers_is_sent_to_the_cpu(monkeypatch):
    silu = F.silu
    monkeypatch.setattr(F, "silu", lambda x: silu(x) * (1 if x.dtype == torch.float64 else 1.01))
    [finding] = examine_cpu(named="mps").values()
    assert (finding.check, finding.status) == ("float32", "problem")
    assert "devices=cpu" in finding.cure


def test_running_out_of_memory_is_cured_by_a_micro_batch_with_the_same_result(
    tmp_path, text_file, monkeypatch
):
    roomy = losses(train(tmp_path / "roomy", text_file))
    forward = Trunk.forward

    def cramped(self, tokens, *rest, **options):
        if len(tokens) > 2:
            raise torch.OutOfMemoryError("HIP out of memory. Tried to allocate 2.00 GiB.")
        return forward(self, tokens, *rest, **options)

    monkeypatch.setattr(Trunk, "forward", cramped)
    with pytest.raises(TrainingFailed, match=r"(?s)out of memory.*micro_batch_size"):
        train(tmp_path / "run", text_file)
    assert_close(losses(train(tmp_path / "run", text_file, "micro_batch_size=2")), roomy, 1e-5)
