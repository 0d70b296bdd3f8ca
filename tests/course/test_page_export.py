"""`companion export --format html`: what it offers, and what it refuses."""

import html
import json
import re
import shutil

import pytest

from companion.course import live
from companion.course.page.packing import count_parameters
from companion.errors import CompanionError
from companion.files import read_json, write_json
from companion.model import save_model
from companion.model.config import OWN_TYPE
from companion.tokenizer.chat import CHATML
from tests.course.page import save
from tests.helpers import fine_tune, random_llama


def views_in(file):
    settings = re.search('data-settings="([^"]*)"', file.read_text(encoding="utf-8"))[1]
    return [view["name"] for view in json.loads(html.unescape(settings))["views"]]


@pytest.fixture
def without_weights(model_folder, tmp_path):
    """So a refusal that came only after loading them would be another one."""
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(model_folder, tmp_path / "model", ignore=ignore)


def test_a_page_offers_what_its_model_learned(cli, model_folder, text_file, chat_file, tmp_path):
    fine_tune(tmp_path / "base", model_folder, text_file, "steps=1", recipe="tiny")
    fine_tune(tmp_path / "sft", model_folder, chat_file, "steps=1")
    offers = {tmp_path / "base": ["write"], tmp_path / "sft": ["chat"]}
    for model, views in (offers | {model_folder: ["write", "chat"]}).items():
        file = tmp_path / "pages" / f"{model.name} <é>.HTML"
        assert cli("export", model, "--out", file)[:2] == (0, f"{file}\n")
        assert views_in(file) == views
        page = file.read_text(encoding="utf-8")
        assert f"<title>{model.name} &lt;é&gt;</title>" in page
        assert str(tmp_path.parent) not in page and "made-up stories" not in page


@pytest.mark.parametrize(
    ("file", "changes", "reason"),
    [
        ("config.json", {"num_hidden_layers": 5000}, "too large for a page"),
        ("config.json", {"model_type": "qwen2"}, "is a qwen2 model"),
        ("config.json", {"model_type": OWN_TYPE}, "cannot run its code"),
        ("config.json", {"attention_bias": True}, "attention_bias"),
        ("config.json", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "RoPE scaling"),
        ("config.json", {"architectures": ["LlamaForSequenceClassification"]}, "reward model"),
        ("tokenizer.json", {"normalizer": {"type": "NFC"}}, "normalizer (NFC)"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "in another way"),
    ],
)
def test_what_a_page_cannot_compute_is_refused(cli, without_weights, file, changes, reason):
    write_json(without_weights / file, read_json(without_weights / file) | changes)
    outcome = cli("export", without_weights, "--out", without_weights / "page.html")
    assert outcome.code == 2 and reason in " ".join(outcome.err.split())
    assert not (without_weights / "page.html").exists()


def test_another_chat_template_is_refused(cli, without_weights, tmp_path):
    (without_weights / "chat_template.jinja").write_text(CHATML)
    outcome = cli("export", without_weights, "--out", tmp_path / "page.html")
    assert outcome.code == 2 and "chat template of its own" in outcome.err


def test_weights_that_diverged_are_refused(cli, tokenizer, tmp_path):
    model = random_llama(vocab_size=tokenizer.vocab_size)
    model.model.norm.weight.data[3] = float("nan")
    outcome = cli("export", save(tmp_path, tokenizer, model), "--out", tmp_path / "page.html")
    assert outcome.code == 2 and "model.norm.weight holds NaN" in outcome.err


@pytest.mark.parametrize(
    ("out", "options", "reason"),
    [
        ("mine.html", [], "already exists"),
        ("new", ["--format=html"], "new.html"),
        ("new.html", ["--dtype=float16"], "float32"),
        ("new.html", ["--quantize=q8_0"], "belongs to --format gguf"),
        ("new.html", ["--push=a/b"], "--push belongs to"),
    ],
)
def test_a_wrong_request_writes_nothing(cli, model_folder, tmp_path, out, options, reason):
    (tmp_path / "mine.html").write_text("mine")
    outcome = cli("export", model_folder, "--out", tmp_path / out, *options)
    assert outcome.code == 2 and reason in outcome.err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("changes", [{}, {"tie_embeddings": False, "head_dim": 20}])
def test_the_count_from_the_config_is_the_models(tmp_path, changes):
    model = random_llama(**changes)
    save_model(model, tmp_path)
    assert count_parameters(tmp_path, 10**9) == sum(p.numel() for p in model.parameters())


def test_an_output_holds_the_weights_once_or_not_at_all(model_folder):
    weights = (model_folder / "model.safetensors").stat().st_size
    none, one, three = (
        len(live(view, model=model_folder).html)
        for view in ["tokens", "next", ["next", "write", "layers"]]
    )
    assert one - none > weights and three - one < 1000
    with pytest.raises(CompanionError, match=r"no view `atention`.*attention"):
        live("atention", model=model_folder)
