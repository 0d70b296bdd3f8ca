"""LoRA, NF4 and freezing on their own, with peft as the judge."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from companion import CompanionError
from companion.inference import load
from companion.model import load_model, save_model
from companion.model.adapter import save_adapter
from companion.model.bnb import NF4Linear, quantize_blocks
from companion.model.lora import adapters, adapters_off, add_lora, merged
from companion.model.parts import freeze_except
from tests.helpers import assert_close, random_llama

TOKENS = torch.randint(0, 90, (3, 17), generator=torch.Generator().manual_seed(0))


def unsharpened(model):
    """Our random model's attention is sharp on purpose, so it magnifies float32's rounding, and
    W·x + B·A·x rounds differently from (W + B·A)·x."""
    for name, weight in model.named_parameters():
        weight.data /= 2.5 if "q_proj" in name or "k_proj" in name else 1
    return model


@pytest.fixture(scope="module")
def base(tmp_path_factory, model_folder):
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("base") / "model")
    save_model(unsharpened(load_model(folder)), folder)
    return folder


def as_if_trained(model):
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.03)
    return model.eval()


def trained_names(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("targets", [None, ["q_proj", "v_proj"], ["layers.1.mlp"]])
def test_peft_loads_our_adapter(model_folder, tmp_path, targets):
    model = load_model(model_folder)
    before = model(TOKENS)
    add_lora(model, rank=3, alpha=5, dropout=0.5, targets=targets)
    assert torch.equal(model(TOKENS), before)
    assert all("lora_" in name for name in trained_names(model))

    ours = as_if_trained(model)(TOKENS)
    assert (ours - before).abs().max() > 0.1
    save_adapter(model, tmp_path, model_folder)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert_close(theirs(TOKENS).logits, ours, 1e-5)
    assert sum("lora_A" in name for name in theirs.state_dict()) == len(adapters(model))
    with adapters_off(model):
        assert torch.equal(model(TOKENS), before)
    assert torch.equal(model(TOKENS), ours)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": r".*\.1\..*(up|o)_proj", "rank_pattern": {"up_proj": 2}},
        {"modules_to_save": ["model.norm"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_we_load_pefts_adapter(base, tmp_path, settings):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=7, **settings)
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, weight in as_if_trained(theirs).named_parameters():
        if "modules_to_save" in name:
            weight.data *= 1.2
    theirs.save_pretrained(tmp_path / "adapter")
    save_model(random_llama(), tmp_path / "base")  # no run made this, so it is no base of ours
    ours, _ = load(tmp_path / "adapter", "cpu")  # the tokenizer comes from the base
    assert_close(ours(TOKENS), theirs(TOKENS).logits, 1e-5)
    assert (ours(TOKENS) - load_model(base)(TOKENS)).abs().max() > 0.1
    assert_close(ours.state_dict(), theirs.merge_and_unload().state_dict(), 1e-7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"base_model_name_or_path": "/gone"}, "base model, `/gone`, is not here"),
        ({"base_model_name_or_path": "other"}, "does not fit its base model"),
    ],
)
def test_an_adapter_that_we_would_get_wrong_is_refused(
    model_folder, tmp_path, monkeypatch, change, message
):
    monkeypatch.chdir(tmp_path)
    save_model(random_llama(dim=32), "other")
    model = load_model(model_folder)
    add_lora(model, 2)
    save_adapter(model, "adapter", model_folder)
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(CompanionError, match=message):
        load_model("adapter")


@pytest.mark.parametrize("four_bits", [False, True])
def test_the_merged_model_is_stock_and_has_the_adapters_logits(tmp_path, four_bits):
    """Fault 24."""
    model = unsharpened(random_llama())
    if four_bits:
        quantize_blocks(model)
    add_lora(model, 4, targets=["self_attn", "down_proj"])
    logits = as_if_trained(model)(TOKENS)
    with pytest.raises(CompanionError, match="merged"):
        save_model(model, tmp_path)
    save_model(merged(model), tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, logits, 1e-5)
    assert torch.equal(model(TOKENS), logits)  # merging left it as it was


def test_a_target_that_matches_nothing_is_an_error():
    with pytest.raises(CompanionError, match=r"`qproj`.*Did you mean q_proj"):
        add_lora(random_llama(), 2, targets=["v_proj", "qproj"])


@pytest.mark.parametrize("shape", [(64, 128), (35, 33), (7, 2)])
@torch.compiler.set_stance("force_eager")  # for an odd shape, bitsandbytes would compile for 20 s
def test_nf4_is_close_passes_gradients_and_rounds_once(shape):
    torch.manual_seed(0)
    exact = torch.nn.Linear(*shape, bias=False)
    exact.weight.data.normal_()
    rounded = NF4Linear(exact)
    matrix = rounded.dequantized()
    assert 0 < (matrix - exact.weight).norm() / exact.weight.norm() < 0.12

    x = torch.randn(2, 5, shape[0], requires_grad=True)
    assert_close(rounded(x), x @ matrix.T, 1e-5)
    [gradient] = torch.autograd.grad(rounded(x).sum(), x)
    assert_close(gradient, matrix.sum(0).expand_as(x), 1e-5)

    exact.weight.data = matrix
    assert torch.equal(NF4Linear(exact).dequantized(), matrix)


def test_nf4_blocks_take_under_a_third_of_the_bytes():
    model = random_llama()
    before = sum(tensor.nbytes for tensor in model.model.layers.state_dict().values())
    quantize_blocks(model)
    assert sum(tensor.nbytes for tensor in model.model.layers.state_dict().values()) < before / 6


def test_freezing_goes_by_whole_names():
    model = random_llama(n_layers=12, dim=8)
    freeze_except(model, ["layers.1", "lm_head"])
    block = {f"model.layers.1.{name}" for name, _ in model.model.layers[1].named_parameters()}
    assert trained_names(model) == block | {"model.embed_tokens.weight"}  # the head is tied to it

    hints = {"layers.12": "layers.0 to layers.11", "embed": "embed_tokens", "layer.0": "layers.0"}
    for name, hint in hints.items():
        with pytest.raises(CompanionError, match=f"`{name}`.*{hint}"):
            freeze_except(model, ["norm", name])
