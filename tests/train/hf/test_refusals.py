import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from companion.errors import CompanionError
from companion.files import read_json, write_json
from companion.recipe import load_recipe
from companion.train.hf.trainer import take_accelerate_settings
from tests.train.hf.models import SETTINGS, run

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.fixture
def start(tmp_path, qwen):
    return shutil.copytree(qwen, tmp_path / "start")


@pytest.mark.parametrize(
    ("stored", "settings", "message"),
    [
        ({}, ["optimizer=muon"], "no Muon"),
        ({}, ["backend=fsdp"], "zero_stage=3"),
        ({}, ["dtype=float16"], "no float16 on the CPU"),
        ({}, ["lora.rank=2", "lora.quantize=nf4"], "trainer=companion"),
        ({}, ["lora.rank=2", "lora.targets=q_prj"], "Did you mean q_proj"),
        ({}, ["lora.rank=2", "lora.targets=lm_head"], "no linear layer in the model's blocks"),
        ({}, ["freeze_except=layers.2"], "layers.0 to layers.1"),
        ({}, ["objective=sft", "model.rope_scaling=dynamic"], "could not resume exactly"),
        ({}, ["model.rope_scaling=yarn"], "nothing to stretch"),
        ({"model_type": "gpt2"}, ["model.rope_scaling=yarn"], "does not apply to a gpt2"),
        ({"model_type": "bloom"}, ["objective=sft", "data.packing=true"], "in a bloom model"),
        ({"rope_parameters": DYNAMIC}, ["objective=sft", "data.packing=true"], "With dynamic RoPE"),
        ({"architectures": ["LlamaForSequenceClassification"]}, [], "a reward model"),
        ({}, ["model.dim=64"], "model.dim=64, but"),
        ({"vocab_size": 256}, [], "vocab_size is 256"),
        ({"model_type": "new", "auto_map": {"AutoConfig": "own.Config"}}, [], "never run"),
        ({"model_type": "bert"}, [], "not a causal language model"),
        ({"model_type": "t5"}, [], "not a causal language model"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "quantized"),
        ({"hidden_size": "wide"}, [], "not a valid qwen2 config"),
        ({"model_type": "gpt2", "rope_parameters": None}, ["seq_len=200"], "only 128 positions"),
        ({"intermediate_size": 50}, [], "wrong shape, such as model.layers.0.mlp"),
    ],
)
def test_what_cannot_be_trained_is_refused(
    cli, tmp_path, text_file, start, stored, settings, message
):
    write_json(start / "config.json", read_json(start / "config.json") | stored)
    given = [*SETTINGS, f"init_from={start}", f"data.train={text_file}", *settings]
    outcome = cli("train", "tiny", *given, "--out", tmp_path / "run")
    assert outcome.code == 2
    assert message in " ".join(outcome.err.split())
    assert (tmp_path / "run/logs").exists() == ("wrong shape" in message)  # no rank was started


def test_a_missing_weight_is_not_filled_with_noise(tmp_path, text_file, start):
    stored = {k: v.clone() for k, v in load_file(start / "model.safetensors").items()}
    del stored["model.norm.weight"]
    save_file(stored, start / "model.safetensors")
    with pytest.raises(CompanionError, match=r"model\.norm\.weight"):
        run(tmp_path / "run", text_file, f"init_from={start}")


def test_a_models_own_code_never_runs(tmp_path, text_file, start):
    mark = tmp_path / "ran"
    (start / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    write_json(start / "config.json", read_json(start / "config.json") | own)
    run(tmp_path / "run", text_file, f"init_from={start}", "steps=1")
    assert "auto_map" not in read_json(tmp_path / "run/model/config.json")

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(mark),)

    (start / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, start / "pytorch_model.bin")
    with pytest.raises(CompanionError, match="could run code"):
        run(tmp_path / "second", text_file, f"init_from={start}")
    assert not mark.exists()


@pytest.mark.slow
def test_a_missing_library_is_named_with_its_extra(tmp_path):
    script = (
        "import sys; sys.modules['transformers'] = None; from companion.cli import main; main()"
    )
    arguments = ["train", "tiny", "trainer=transformers", "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 2 and ".[trainer]" in done.stderr


def launched(monkeypatch, *overrides, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    return take_accelerate_settings(load_recipe("qwen2.5-1.5b", overrides))


def test_accelerates_file_decides_the_sharding_and_the_recipe_a_named_dtype(monkeypatch):
    file = {
        "USE_DEEPSPEED": "true",
        "DEEPSPEED_ZERO_STAGE": "3",
        "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu",
        "DEEPSPEED_OFFLOAD_PARAM_DEVICE": "none",
        "MIXED_PRECISION": "bf16",
    }
    recipe, offload_weights = launched(monkeypatch, **file)
    assert (recipe.zero_stage, recipe.offload_optimizer, recipe.dtype) == (3, True, "bfloat16")
    assert not offload_weights
    assert launched(monkeypatch, "dtype=float32", **file)[0].dtype == "float32"


@pytest.mark.parametrize(
    ("overrides", "variables", "message"),
    [
        ([], {"USE_FSDP": "true"}, "asks for FSDP"),
        ([], {"MIXED_PRECISION": "fp8"}, "fp8 is not supported"),
        (["backend=ddp"], {"USE_DEEPSPEED": "true"}, "Drop one"),
    ],
)
def test_accelerate_settings_that_would_be_ignored_are_refused(
    monkeypatch, overrides, variables, message
):
    with pytest.raises(CompanionError, match=message):
        launched(monkeypatch, *overrides, **variables)
