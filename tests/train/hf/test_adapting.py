"""LoRA, freezing, packing, a longer context and new tokens, with `trainer=transformers`."""

import shutil

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from companion.data.batches import collate
from companion.data.sources import Source
from companion.errors import CompanionError
from companion.files import read_json, write_json
from companion.model import load_model
from companion.model.folder import load_config
from companion.recipe import load_recipe
from companion.run import RunFolder
from companion.tokenizer import load_tokenizer
from companion.train.hf.model import CAN_PACK, CAN_STRETCH, transformers_config
from companion.train.hf.trainer import as_inputs, loss_share
from companion.train.hf.weights import from_config, load_pretrained, save_base
from companion.workflows.extend import extend
from tests.helpers import assert_close, losses, metrics, weights
from tests.train.hf.models import LLAMA_LIKE, SETTINGS, SHAPES, rewind, run, save_tiny, what_ran

slow = pytest.mark.slow
TOKENS = torch.arange(24).view(2, 12)
LORA = ["lora.rank=3", "lr=0.01"]


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch):
    monkeypatch.setattr("companion.train.hf.engine.SAMPLE_TOKENS", 4)


def in_both(folder, data, *settings):
    """Run in our loop and in `Trainer`, and demand the same numbers."""
    ours, theirs = folder / "ours", folder / "theirs"
    run(ours, data, "steps=3", *settings, "trainer=companion")
    run(theirs, data, "steps=3", *settings)
    for key in ("loss", "grad_norm", "val_loss"):
        found, expected = ([m[key] for m in metrics(out) if key in m] for out in (theirs, ours))
        assert_close(found, expected, 1e-5)
    assert_close(weights(theirs), weights(ours), 1e-4)
    assert load_config(theirs) == load_config(ours)
    counts = ("parameters", "trained_parameters")
    assert what_ran(theirs, *counts) == what_ran(ours, *counts)
    return ours, theirs


def test_lora_on_packed_rows_is_our_loops(tmp_path, chat_file, model_folder):
    settings = [f"init_from={model_folder}", "objective=sft", "data.packing=true", "seq_len=64"]
    settings += [*LORA, "lora.alpha=5", "lora.targets=v_proj,layers.1.mlp", "micro_batch_size=3"]
    ours, theirs = in_both(tmp_path, chat_file, *settings, "eval_every=3")
    adapters = (load_file(out / "adapter/adapter_model.safetensors") for out in (theirs, ours))
    assert_close(*adapters, 1e-4)
    assert_close(load_model(theirs / "adapter")(TOKENS), load_model(theirs)(TOKENS), 1e-5)
    in_both(tmp_path / "further", chat_file, f"init_from={ours / 'adapter'}", "objective=sft")


@pytest.mark.parametrize(
    "kind", ["gpt2", *(pytest.param(k, marks=slow) for k in ("qwen2", "mixtral", "bloom"))]
)
def test_an_adapter_resumes_loads_in_peft_and_starts_a_run(tmp_path, text_file, tokenizer, kind):
    start, out = save_tiny(kind, tmp_path / "start", tokenizer), RunFolder(tmp_path / "run")
    before = AutoModelForCausalLM.from_pretrained(start)(TOKENS).logits
    settings = [f"init_from={start}", *LORA, "lora.dropout=0.2", "steps=4", "save_every=2"]
    run(out.path, text_file, *settings)
    final = {name: weight.clone() for name, weight in weights(out.path).items()}
    stored = load_file(out.checkpoint(2) / "adapter_model.safetensors")
    assert all(".lora_" in name for name in stored)
    assert not (out.checkpoint(2) / "model.safetensors").exists()
    assert read_json(out.adapter / "adapter_config.json")["lora_dropout"] == 0.2

    rewind(out.path, 2)
    shutil.rmtree(start)
    run(out.path, text_file, *settings)
    assert_close(weights(out.path), final, 0)

    merged = AutoModelForCausalLM.from_pretrained(out.model)(TOKENS).logits
    assert (merged - before).abs().max() > 1e-3
    adapted = AutoPeftModelForCausalLM.from_pretrained(out.adapter)
    assert_close(adapted(TOKENS).logits, merged, 1e-5)
    run(tmp_path / "next", text_file, f"init_from={out.adapter}", "steps=1", "lr=0")
    assert_close(weights(tmp_path / "next"), final, 1e-6)
    assert len(set(what_ran(tmp_path / "next", "parameters", "trained_parameters"))) == 1


@slow
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, text_file, qwen):
    run(tmp_path / "run", text_file, f"init_from={qwen}", *LORA, "steps=1")
    folder = shutil.copytree(tmp_path / "run/adapter", tmp_path / "copy")
    file, config = folder / "adapter_model.safetensors", read_json(folder / "adapter_config.json")
    stored = {name: weight.clone() for name, weight in load_file(file).items()}
    changes = [
        ({"peft_type": "PREFIX_TUNING"}, "uses peft_type=PREFIX_TUNING"),
        ({"r": 5}, "does not fit"),
    ]
    for change, message in [*changes, ({}, r"does not fit.*lora_")]:
        write_json(folder / "adapter_config.json", config | change)
        save_file(stored if change else dict(list(stored.items())[1:]), file)
        with pytest.raises(CompanionError, match=message):
            run(tmp_path / "next", text_file, f"init_from={folder}")


def test_a_base_that_came_in_bfloat16_is_kept_so(tmp_path, qwen):
    recipe = load_recipe("tiny", SETTINGS)
    model = load_pretrained(qwen, recipe)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    before = model(TOKENS).logits
    save_base(model, recipe, tmp_path)
    assert {w.dtype for w in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
    for same in (model, load_pretrained(tmp_path, recipe)):
        assert_close(same(TOKENS).logits, before, 0)


def test_frozen_weights_stay_as_they_were_across_a_resume(tmp_path, text_file, model_folder):
    settings = [f"init_from={model_folder}", "freeze_except=layers.1.mlp", "save_every=2"]
    _, out = in_both(tmp_path, text_file, *settings)
    final = {name: weight.clone() for name, weight in weights(out).items()}
    for name, weight in load_file(model_folder / "model.safetensors").items():
        assert torch.equal(weight, final[name]) != ("layers.1.mlp" in name)
    rewind(out, 2)
    run(out, text_file, "steps=3", *settings)
    assert_close(weights(out), final, 0)


@pytest.mark.parametrize("attention", ["fused", "plain"])
@pytest.mark.parametrize(
    "kind", [k if k in ("llama", "gpt2") else pytest.param(k, marks=slow) for k in CAN_PACK]
)
def test_a_packed_row_has_the_loss_of_its_conversations_apart(kind, attention):
    shape = SHAPES.get(kind, LLAMA_LIKE | {"head_dim": 8}) | {"initializer_range": 0.3}
    config = AutoConfig.for_model(kind, vocab_size=50, pad_token_id=None, **shape)
    model = from_config(config, load_recipe("tiny", [f"model.attention={attention}"])).eval()
    texts = [np.random.RandomState(length).randint(50, size=length) for length in (6, 12, 9)]
    rows = [(text[:-1], text[1:], np.arange(len(text) - 1)) for text in texts]
    joined = tuple(map(np.concatenate, zip(*rows[:2], strict=True)))

    def loss(rows):
        inputs = as_inputs(collate(rows))
        labels = inputs.pop("labels")
        return loss_share(model(**inputs), labels).item()

    apart = loss([row[:2] for row in rows])
    assert loss([joined, rows[2]]) == pytest.approx(apart, rel=1e-6)
    assert loss([joined[:2], rows[2][:2]]) != pytest.approx(apart, rel=1e-5)


@slow
@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn", "llama3"])
def test_a_longer_context_is_our_loops(tmp_path, text_file, model_folder, kind):
    settings = [f"model.rope_scaling={kind}", "seq_len=96"]
    _, out = in_both(tmp_path, text_file, f"init_from={model_folder}", "lr=3e-4", *settings)
    assert load_config(out).rope_scaling.factor == 1.5
    _, again = in_both(tmp_path / "again", text_file, f"init_from={out}", "seq_len=96", "lr=0")
    assert load_config(again) == load_config(out)


@slow
@pytest.mark.parametrize("kind", CAN_STRETCH)
def test_each_architecture_that_may_be_stretched_is(tmp_path, kind):
    AutoConfig.for_model(kind, vocab_size=50, head_dim=8, **LLAMA_LIKE).save_pretrained(tmp_path)

    def speeds(*settings):
        recipe = load_recipe("tiny", [*SETTINGS, *settings])
        return from_config(transformers_config(recipe), recipe).model.rotary_emb.inv_freq

    for key in ("init_from", "model.config"):
        longer = speeds(f"{key}={tmp_path}", "model.rope_scaling=linear", "model.rope_factor=4")
        assert_close(4 * longer, speeds(f"{key}={tmp_path}"), 1e-7)


@slow
def test_new_tokens_get_the_rows_that_our_loop_gives_them(tmp_path, model_folder):
    data = tmp_path / "other.txt"
    data.write_text("кот и пёс спят дома " * 100, encoding="utf-8")
    extend(model_folder, Source([str(data)]), 5, tmp_path / "larger")
    settings = [f"init_from={model_folder}", f"tokenizer={tmp_path / 'larger'}", *LORA]
    _, out = in_both(tmp_path, data, *settings)
    size = load_tokenizer(tmp_path / "larger").vocab_size
    assert load_config(out / "base").vocab_size == size > load_config(model_folder).vocab_size
    assert len(losses(metrics(out))) == 3
