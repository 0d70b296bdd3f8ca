"""A LoRA run that holds a copy of its base and a merged model still loads, resumes and exports."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from companion.files import read_json
from companion.model import load_model
from tests.helpers import losses, metrics, rewound

STORED = Path(__file__).parent / "version-1-lora"
EXPECTED = read_json(STORED / "expected.json")
IDS = torch.tensor([EXPECTED["ids"]])
AGAIN = ["train", "run/recipe.yaml", "data.train=chats.jsonl", "backend=auto"]
ROUNDING = 1e-3  # between CPUs


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def is_the_trained_model(logits, tolerance=1e-5):
    return logits[0, -1, :6].tolist() == pytest.approx(EXPECTED["last_logits"], abs=tolerance)


@pytest.mark.parametrize("name", ["run", "run/adapter", "run/checkpoints/step-000008"])
def test_it_loads_and_exports(name, cli):
    assert is_the_trained_model(load_model(name)(IDS))
    assert not is_the_trained_model(load_model("run/base")(IDS), ROUNDING)
    assert cli("export", name, "--out", "merged").code == 0
    assert is_the_trained_model(AutoModelForCausalLM.from_pretrained("merged")(IDS).logits)


def test_it_resumes(cli):
    stopped = rewound(Path("run"), Path("stopped"), 4)
    assert cli(*AGAIN, "--out", stopped).code == 0
    assert losses(metrics(stopped)) == pytest.approx(EXPECTED["losses"], abs=ROUNDING)
    theirs = AutoModelForCausalLM.from_pretrained(stopped / "model")
    assert is_the_trained_model(theirs(IDS).logits, ROUNDING)


def test_it_goes_on_for_longer_and_its_merged_model_is_kept(cli):
    assert cli(*AGAIN, "steps=12", "--out", "run").code == 0
    assert is_the_trained_model(load_model("run/earlier/step-000008")(IDS))
    assert not is_the_trained_model(load_model("run")(IDS), ROUNDING)
    assert not Path("run/model/model.safetensors").exists()
