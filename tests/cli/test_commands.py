import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from companion.inference import Sampling, generate, load
from companion.tokenizer import load_tokenizer
from tests.helpers import (
    COMPANION,
    SMALL,
    exchange,
    story_texts,
    train,
    train_arguments,
    write_jsonl,
)

EXPORT_ALONE = """
import sys
sys.modules["companion"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
turn = [{"role": "user", "content": "hi"}]
prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=25)[0]))
"""


@pytest.fixture(scope="module")
def greeter(tmp_path_factory):
    """A run that has learned one answer."""
    folder = tmp_path_factory.mktemp("greeter")
    data = write_jsonl(folder / "hi.jsonl", [{"messages": exchange("hi", " hello there\n")}])
    train(folder / "run", data, "steps=60", "lr=0.01", recipe="tiny-sft")
    return folder / "run"


def test_generate_prints_the_new_text_unstripped(cli, greeter):
    arguments = ["--prompt", "hi", "--chat", "--temperature", "0"]
    assert cli("generate", greeter, *arguments).out == " hello there\n\n"
    for model in (greeter / "model", greeter / "checkpoints/step-000060"):
        result = json.loads(cli("generate", model, *arguments, "--json").out)
        assert result["text"] == " hello there\n"
        assert load_tokenizer(model).decode(result["token_ids"]) == " hello there\n<|end|>"


def test_an_export_stops_by_itself_in_transformers_alone(cli, greeter, tmp_path):
    """Fault 16."""
    assert (
        cli("export", greeter / "checkpoints/step-000060", "--format", "hf", "--out", tmp_path).code
        == 0
    )
    assert not list(tmp_path.glob("*.pt"))
    printed = subprocess.check_output([sys.executable, "-c", EXPORT_ALONE, tmp_path], text=True)
    assert printed == "<|user|>hi<|end|><|assistant|> hello there\n<|end|>\n"

    again = cli("export", greeter, "--out", tmp_path)
    assert (again.code, "already exists" in again.err) == (2, True)


def test_an_export_keeps_or_changes_the_precision(cli, greeter, tmp_path):
    cli("export", greeter, "--out", tmp_path / "a", "--dtype", "bfloat16")
    cli("export", tmp_path / "a", "--out", tmp_path / "b")
    assert {w.dtype for w in load_file(tmp_path / "b/model.safetensors").values()} == {
        torch.bfloat16
    }


def test_chat_answers_each_line_and_survives_one_that_is_too_long(cli, greeter, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"hi\n/reset\n{'long ' * 99}\n\nhi\n/exit\nhi\n"))
    outcome = cli("chat", greeter, "--temperature", "0")
    assert (outcome.code, outcome.out) == (0, " hello there\n\n" * 2)
    assert "context is 32" in outcome.err


def test_eval_prints_one_json_object(cli, model_folder, text_file):
    scores = json.loads(cli("eval", model_folder, "--text", text_file, "--json").out)
    assert f"{scores['bits_per_byte']:.4f}" in cli("eval", model_folder, "--text", text_file).out
    assert {"loss", "perplexity"} < set(scores)


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece", "char"])
def test_a_tokenizer_trained_on_jsonl_learns_the_text(cli, tmp_path, kind):
    """Fault 9."""
    rows = [{"text": f"{text}\n你好", "source_id": 1} for text in story_texts(50)]
    data = write_jsonl(tmp_path / "a.jsonl", rows)
    assert (
        cli(
            "tokenizer",
            "train",
            data,
            "--vocab-size",
            900,
            "--kind",
            kind,
            "--out",
            tmp_path / "out",
        ).code
        == 0
    )
    tokenizer = load_tokenizer(tmp_path / "out")
    learned = b"|".join(tokenizer.token_bytes(token) for token in range(263, tokenizer.vocab_size))
    assert "你".encode() in learned
    assert not any(part in learned for part in (b"{", b"\\", b'":', b"source"))


def test_prepare_leaves_training_nothing_to_pack(cli, tmp_path, text_file, monkeypatch):
    monkeypatch.setenv("COMPANION_CACHE", str(tmp_path / "cache"))
    prepared = cli("prepare", "tiny", *SMALL, f"data.train={text_file}")
    trained = cli(*train_arguments(tmp_path / "run", text_file))
    assert "Training a bpe tokenizer" in prepared.err
    assert "tokenizer" not in trained.err
    assert [str(path) for path in (tmp_path / "cache/packed").iterdir()] == [prepared.out.strip()]
    assert trained.out == f"{tmp_path / 'run/model'}\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train tinny --out run", "Did you mean tiny"),
        ("train tiny stpes=1 --out run", "Did you mean steps"),
        ("train tiny model.n_heads=5 --out run", "multiple of n_heads"),
        ("train tiny data.train=none.txt --out run", "no data at none.txt"),
        ("train tiny batch_size=1 devices=cpu --nproc 2 --out run", "some would have none"),
        ("train tiny-sft init_from=nowhere --out run", "nowhere does not exist"),
        ("generate . --prompt a", "not a model or a run"),
        ("generate . --prompt a --top-p 2", "top_p must be"),
        ("tokenizer train stories --vocab-size 10 --out t", "too small"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_leaves_nothing(
    cli, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    outcome = cli(*command.split())
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("sentencepiece", "sentencepiece", ["stories", "--kind", "sentencepiece"]),
        ("datasets", "hub", ["an/example"]),
    ],
)
def test_a_missing_library_names_its_extra(cli, tmp_path, monkeypatch, module, extra, arguments):
    monkeypatch.setitem(sys.modules, module, None)
    outcome = cli("tokenizer", "train", *arguments, "--vocab-size", 300, "--out", tmp_path)
    assert outcome.code == 2
    assert f'pip install -e ".[{extra}]"' in outcome.err


def test_text_goes_in_and_out_as_utf8_under_an_ascii_locale(model_folder):
    """Fault 30."""
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*COMPANION, "generate", model_folder, "--prompt", "你好", "--seed", "1"]
    printed = subprocess.check_output(command, env=environment).decode()
    expected = generate(*load(model_folder), "你好", Sampling(seed=1)).text
    assert not expected.isascii()
    assert printed.replace(os.linesep, "\n") == expected + "\n"


def test_training_and_generation_import_only_what_they_use(tmp_path, text_file):
    script = f"""
import sys
from companion.cli import app
assert "torch" not in sys.modules
app({train_arguments(tmp_path, text_file)}, standalone_mode=False)
app(["generate", {str(tmp_path)!r}], standalone_mode=False)
heavy = {{"transformers", "datasets", "deepspeed", "matplotlib", "IPython", "ipywidgets"}}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert result.returncode == 0, result.stderr


def test_an_export_fills_the_working_folder_with_files_that_others_may_read(
    cli, greeter, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert cli("export", greeter, "--out", ".").code == 0
    assert Path("model.safetensors").stat().st_mode == Path("config.json").stat().st_mode
    assert all(path.is_file() for path in Path().iterdir())
