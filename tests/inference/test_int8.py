import copy
import json
import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from companion.errors import CompanionError
from companion.inference import load
from companion.inference.generate import Decoder
from companion.model import int8, load_model, save_model
from companion.model.int8 import TILE, Int8Linear, by_unpacking, multiply, quantize, unpack
from companion.tokenizer import save_tokenizer
from tests.helpers import assert_close, random_llama

SHAPES = {"outputs": st.sampled_from([1, 7, TILE, 100, 2 * TILE]), "inputs": st.integers(1, 50)}


@given(**SHAPES)
def test_no_weight_moves_by_more_than_half_a_step(outputs, inputs):
    torch.manual_seed(inputs)
    weight = torch.randn(outputs, inputs) * torch.logspace(-3, 3, inputs)
    weight[:, inputs // 2] = 0
    rounded = unpack(quantize(weight)).T[:outputs]
    for exact, near in zip(weight.split(TILE), rounded.split(TILE), strict=True):
        assert ((exact - near).abs() <= 0.501 * (exact.amax(0) - exact.amin(0)) / 255).all()


@settings(max_examples=40)
@given(**SHAPES, rows=st.integers(0, int8.FEW_ROWS + 4))
def test_the_kernel_and_its_fallback_multiply_by_the_rounded_matrix(outputs, inputs, rows):
    torch.manual_seed(inputs)
    table, x = quantize(torch.randn(outputs, inputs)), torch.randn(inputs, rows).T
    expected = x @ unpack(table)[:, :outputs]
    assert_close(multiply(table, x)[:, :outputs], expected, 1e-4)
    assert_close(by_unpacking(table, x)[:, :outputs], expected, 1e-4)


def test_an_outsize_weight_leaves_the_other_outputs_precise():
    torch.manual_seed(0)
    weight, x = torch.randn(TILE, 8), torch.eye(8)
    weight[3, 0], weight[5] = 1000, 0
    others = torch.arange(TILE) != 3
    assert_close(Int8Linear(weight).eval()(x).T[others], weight[others], 0.02)


def test_a_large_matrix_is_the_same_in_pieces():
    torch.manual_seed(0)
    weight, x = torch.randn(500, 6000) / 80, torch.randn(2, 6000)
    table = quantize(weight)
    assert_close(by_unpacking(table, x)[:, :500], x @ weight.T, 0.04)
    assert_close(multiply(table, x)[:, :500], x @ weight.T, 0.04)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only tried on x86")
def test_this_pytorch_has_the_kernel():
    """Or else the other tests would pass on the fallback alone."""
    assert int8.has_kernel()


@pytest.mark.parametrize("broken", [lambda: torch.ops.quantized.gone, lambda: torch.ones(1)])
def test_a_kernel_that_is_gone_or_wrong_is_not_used(monkeypatch, broken):
    monkeypatch.setattr(int8, "by_bags", lambda *_: broken())
    monkeypatch.setattr(int8, "has_kernel", int8.has_kernel.__wrapped__)
    table, x = quantize(torch.randn(TILE, 5)), torch.randn(1, 5)
    assert_close(multiply(table, x), x @ unpack(table), 1e-5)


@pytest.mark.parametrize("shape", [{}, {"dim": 192, "hidden_dim": 96, "tie_embeddings": False}])
def test_a_model_in_int8_is_the_plain_model_with_rounded_weights(tmp_path, tokenizer, shape):
    """The second shape is made of whole tiles."""
    save_model(random_llama(vocab_size=400, **shape), tmp_path)
    save_tokenizer(tokenizer, tmp_path)
    model, plain = load(tmp_path, "cpu", "int8")[0], load_model(tmp_path)
    for name, part in plain.named_modules():
        if isinstance(part, torch.nn.Linear):
            assert isinstance(model.get_submodule(name), Int8Linear)
            sizes = part.weight.data.abs().amax(dim=1, keepdim=True)
            rounded = unpack(quantize(part.weight.data / sizes)).T[: len(part.weight)] * sizes
            part.weight = torch.nn.Parameter(rounded)

    tokens = torch.randint(400, (2, 20))
    expected = plain(tokens)
    assert_close(copy.deepcopy(model)(tokens), expected, 1e-3)
    for rows in (1, 2):
        decoder = Decoder(model, tokens[:rows, :-1].tolist(), 400)
        decoder.append(tokens[:rows, -1])
        assert_close(decoder.logits, expected[:rows, -1], 1e-3)


def test_saving_and_training_are_refused(model_folder, tmp_path):
    model = load(model_folder, "cpu", "int8")[0]
    with pytest.raises(CompanionError, match="int8 cannot be saved"):
        save_model(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(CompanionError, match="int8 cannot be trained"):
        model.train()(torch.tensor([[1]]))


def test_the_commands_take_int8(cli, model_folder, text_file):
    written = cli("generate", model_folder, "--dtype=int8", "--seed=0", "--json")
    assert json.loads(written.out)["token_ids"]
    full, rounded = (
        json.loads(cli("eval", model_folder, "--text", text_file, "--json", *dtype).out)
        for dtype in ([], ["--dtype=int8"])
    )
    assert full["perplexity"] != rounded["perplexity"] == pytest.approx(full["perplexity"], 0.02)
