"""cuDNN's attention is off wherever lengths change, and is as it was afterwards."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from companion.device import changing_shapes
from companion.inference.generate import stream
from companion.inference.sampling import Sampling
from tests.helpers import random_llama, train

is_on = torch.backends.cuda.cudnn_sdp_enabled


@pytest.fixture
def calls(monkeypatch):
    """For each call of attention: whether it is for a gradient, and whether cuDNN was allowed."""
    seen, attend = set(), F.scaled_dot_product_attention

    def watched(*arguments, **options):
        seen.add((torch.is_grad_enabled(), is_on()))
        return attend(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    return seen


def test_decoding_goes_without_it_even_while_the_caller_has_it(calls, tokenizer):
    model = random_llama(vocab_size=tokenizer.vocab_size)
    between_chunks = {is_on() for _ in stream(model, tokenizer, "Once", Sampling(seed=0))}
    assert (calls, between_chunks) == ({(False, False)}, {True})


def test_pretraining_keeps_it_for_its_steps_alone(calls, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"Line {n} of a text.\n\n" for n in range(2000)))
    train(tmp_path / "run", tmp_path / "text.txt", "steps=2", "eval_every=2", "eval_batches=1")
    assert (False, False) in calls  # validation, and its sample
    assert (True, True) in calls and (True, False) not in calls


def test_conversations_go_without_it_in_the_backward_pass_too(calls, tmp_path, chat_file):
    sft = ["objective=sft", "seq_len=128", "steps=2", "activation_checkpointing=true"]
    train(tmp_path, chat_file, *sft)
    assert (True, False) in calls and (True, True) not in calls
    assert is_on()


@pytest.mark.parametrize("chosen", [SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH])
def test_the_callers_own_choice_of_kernel_stands(chosen):
    with sdpa_kernel(chosen):
        before = is_on()
        with changing_shapes():
            assert is_on() == before
        assert is_on() == before


def test_it_is_back_after_an_error():
    with pytest.raises(KeyError), changing_shapes():
        raise KeyError
    assert is_on()
