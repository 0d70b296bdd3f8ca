import os
import shutil
import socket
import subprocess

import pytest
import torch
import yaml
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

from companion.data.sources import Source
from companion.files import read_json, write_json
from companion.inference import Sampling, generate, load
from companion.model import load_model, save_model
from companion.model.reward import RewardModel
from companion.tokenizer import Tokenizer, save_tokenizer
from companion.tokenizer.chat import CHATML
from companion.workflows.export import export_gguf
from tests.helpers import (
    assert_close,
    exchange,
    free_port,
    metrics,
    random_llama,
    train,
    weights,
    write_jsonl,
)
from tests.inference.llama_cpp import program, serving
from tests.workflows.upload_hub import NAME, TOKEN, upload_hub

gguf = pytest.importorskip("gguf")


@pytest.fixture(scope="module")
def run(tmp_path_factory, text_file):
    out = tmp_path_factory.mktemp("secret-place") / "run"
    train(out, text_file, "save_every=3", "eval_every=3")
    return out


@pytest.fixture
def hub(monkeypatch):
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1", f"The test tried to reach {host}."
        return resolve(host, *arguments, **options)

    with upload_hub() as mock:
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setattr(constants, "ENDPOINT", mock.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")  # as on the hub itself
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        yield mock


def card_of(cli, model, out):
    assert cli("export", model, "--out", out).code == 0
    text = (out / "README.md").read_text(encoding="utf-8")
    return ModelCard(text).data.to_dict(), text


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


def types_in(file):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def test_a_gguf_goes_to_a_file_or_into_a_folder(cli, run, tmp_path):
    file = tmp_path / "new folder" / "my llama.gguf"
    assert cli("export", run, "--out", file, "--quantize", "q8_0")[:2] == (0, f"{file}\n")
    assert names_in(file.parent) == ["my llama.Modelfile", "my llama.gguf"]
    assert file.with_suffix(".Modelfile").read_text().startswith('FROM "./my llama.gguf"\n')
    assert types_in(file) == {"Q8_0", "F32"}

    assert cli("export", run, "--format", "gguf", "--out", tmp_path / "both").code == 0
    assert names_in(tmp_path / "both") == ["Modelfile", "model.gguf"]
    assert types_in(tmp_path / "both/model.gguf") == {"F16", "F32"}
    assert b"secret-place" not in file.read_bytes()


@pytest.mark.parametrize("taken", ["a.gguf", "a.Modelfile"])
def test_nothing_is_overwritten(cli, run, tmp_path, taken):
    (tmp_path / taken).write_text("mine")
    outcome = cli("export", run, "--out", tmp_path / "a.gguf")
    assert (outcome.code, f"{taken} already exists" in outcome.err) == (2, True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--quantize", "q8_0"], "belongs to --format gguf"),
        (["--format", "gguf", "--quantize", "q8_0", "--dtype", "float32"], "either"),
        (["--public"], "belongs to --push"),
        (["--push", "llama"], "owner/name"),
    ],
)
def test_options_that_do_not_fit_are_refused(cli, run, tmp_path, hub, options, message):
    outcome = cli("export", run, "--out", tmp_path / "out", *options)
    assert (outcome.code, message in outcome.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(("value", "message"), [(1e5, "--dtype bfloat16"), (float("nan"), "NaN")])
@pytest.mark.parametrize("out", ["a.gguf", "hf"])
def test_weights_that_float16_cannot_hold_leave_no_file(cli, run, tmp_path, value, message, out):
    shutil.copytree(run / "model", tmp_path / "model")
    model = load_model(run)
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = value
    save_model(model, tmp_path / "model")
    outcome = cli("export", tmp_path / "model", "--out", tmp_path / out, "--dtype", "float16")
    assert (outcome.code, message in outcome.err, names_in(tmp_path)) == (2, True, ["model"])


@pytest.mark.parametrize("name", ["a.gguf", "hf"])
def test_a_tilde_is_the_home_folder(cli, run, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    outcome = cli("export", run, f"--out=~/{name}", "--dtype", "float16")
    assert outcome[:2] == (0, f"{tmp_path / 'home' / name}\n")
    assert names_in(tmp_path) == ["home"] and (tmp_path / "home" / name).exists()


def test_an_adapter_is_merged_in_both_formats(cli, run, text_file, tmp_path):
    lora = tmp_path / "lora"
    train(lora, text_file, f"init_from={run}", "lora.rank=2", "lr=0.05")
    assert "Rank 2" in card_of(cli, lora / "adapter", tmp_path / "hf")[1]
    file = export_gguf(lora / "adapter", tmp_path / "a.gguf", "float32")
    name, stored = "model.layers.0.mlp.up_proj.weight", gguf.GGUFReader(file).tensors
    in_gguf = torch.tensor(next(t.data for t in stored if t.name == "blk.0.ffn_up.weight"))
    assert_close(in_gguf, weights(lora)[name], 1e-6)
    assert_close(load_model(tmp_path / "hf").state_dict()[name], weights(lora)[name], 1e-6)
    assert (in_gguf - weights(run)[name]).abs().max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("scores", [True, False], ids=["reward model", "language model"])
def test_the_code_on_a_card_runs_in_transformers(cli, run, tmp_path, scores):
    pytest.importorskip("transformers")
    model, tokenizer = load(run, "cpu")
    if scores:
        model = RewardModel(model, tokenizer.pad_id)
        model.score.weight.data = torch.linspace(-1, 1, model.config.dim)[None]
    save_model(model, tmp_path / "model")
    save_tokenizer(tokenizer, tmp_path / "model")
    text, printed = card_of(cli, tmp_path / "model", tmp_path / "hf")[1], []
    code = text.split("```")[1].removeprefix("python")
    exec(
        code.replace('"FOLDER_OR_HUB_NAME"', repr(str(tmp_path / "hf"))), {"print": printed.extend}
    )
    if scores:
        ours = model(torch.tensor([tokenizer.encode_chat(exchange("Hi", "Hello."))[0]]))
        assert printed[0]["score"] == pytest.approx(ours.item(), abs=1e-4)
        outcome = cli("export", tmp_path / "model", "--out", tmp_path / "a.gguf")
        assert (outcome.code, "is a reward model" in outcome.err) == (2, True)
    else:
        assert printed[0]["generated_text"].removeprefix("One day")


def test_a_card_tells_of_its_own_step_and_of_nothing_local(cli, run, text_file, tmp_path):
    logged = {record["step"]: record for record in metrics(run)}
    for step, model in ((3, run / "checkpoints/step-000003"), (6, run)):
        front, text = card_of(cli, model, tmp_path / str(step))
        assert front.keys() == {"library_name", "pipeline_tag", "tags"}
        assert f"| Steps | {step} of 6 |" in text
        assert f"| Validation loss | {logged[step]['val_loss']:.4f} at step {step} |" in text
        assert f"{read_json(run / 'env.json')['parameters']:,} parameters" in text
        for private in ("secret-place", text_file.name, text_file.parent.name):
            assert private not in text


def rewritten(run, out, status=(), **settings):
    shutil.copytree(run, out)
    recipe = yaml.safe_load((out / "recipe.yaml").read_text()) | settings
    (out / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    write_json(out / "status.json", read_json(out / "status.json") | dict(status))
    return out


def test_a_card_tells_hub_names_from_paths_that_look_like_them(cli, run, tmp_path):
    names = {"init_from": "my_/_base", "data": {"train": ["acme/tales:train", "stories"]}}
    status = {"starting_weights": "a fingerprint", "host": "secret-host"}
    front, text = card_of(cli, rewritten(run, tmp_path / "a", status, **names), tmp_path / "b")
    assert not {"base_model", "datasets"} & front.keys()
    assert "acme" not in text and "_base" not in text and "secret-host" not in text

    from_hub = rewritten(run, tmp_path / "c", **names)
    data = {"train": {"fingerprint": Source(names["data"]["train"]).fingerprint}}
    write_json(from_hub / "data.json", data)
    devices = ["<b>*A*</b> | [GPU](x)\n# two"]
    write_json(from_hub / "env.json", read_json(run / "env.json") | {"devices": devices})
    front, text = card_of(cli, from_hub, tmp_path / "d")
    assert (front["base_model"], front["datasets"]) == ("my_/_base", ["acme/tales"])
    page = MarkdownIt().enable("table").render(text)
    assert "<td>my_/_base</td>" in page and "synthetic" in page
    assert "<td>&lt;b&gt;*A*&lt;/b&gt; | [GPU](x) # two;" in page


def test_a_card_finds_quickstarts_run_and_invents_none(cli, run, model_folder, tmp_path):
    shutil.copytree(run, tmp_path / "quick/pretrain")
    shutil.copytree(run / "model", tmp_path / "quick/model")
    assert "| Steps | 6 of 6 |" in card_of(cli, tmp_path / "quick", tmp_path / "a")[1]
    shutil.copytree(model_folder, tmp_path / "quick/other")
    assert "No record" in card_of(cli, tmp_path / "quick/other", tmp_path / "b")[1]
    (tmp_path / "quick/pretrain/recipe.yaml").write_text("[")
    assert "No record" in card_of(cli, tmp_path / "quick", tmp_path / "c")[1]


@pytest.mark.parametrize(
    ("line", "shown"),
    [('{"step": 6, "val_loss": null}', "| Validation loss |"), ("[6]", "No record")],
)
def test_damaged_metrics_stop_no_export(cli, run, tmp_path, line, shown):
    with (rewritten(run, tmp_path / "a") / "metrics.jsonl").open("a") as file:
        file.write(line + "\n")
    assert shown in card_of(cli, tmp_path / "a", tmp_path / "b")[1]


@pytest.mark.parametrize("name", ["model.safetensors", "old/4-bit.gguf", "README.md", "LICENSE"])
def test_a_push_replaces_no_file_and_joins_no_other_model(cli, run, tmp_path, hub, name):
    hub.private, hub.files = True, {name: b"mine"}
    outcome = cli("export", run, "--out", tmp_path, "--push", NAME)
    assert hub.files[name] == b"mine" and (tmp_path / "model.safetensors").exists()
    if name == "LICENSE":
        assert (outcome.code, "model.safetensors" in hub.files) == (0, True)
    else:
        assert (outcome.code, name in outcome.err, len(hub.files)) == (2, True, 1)


@pytest.mark.parametrize("options", [[], ["--public"], ["--format", "gguf"]])
def test_a_push_is_private_unless_asked(cli, run, tmp_path, hub, options):
    outcome = cli("export", run, "--out", tmp_path, "--push", NAME, *options)
    assert (outcome.code, outcome.out.splitlines()[-1]) == (0, f"{hub.address}/{NAME}")
    assert hub.private == (options != ["--public"])
    assert hub.files == {file.name: file.read_bytes() for file in tmp_path.iterdir()}


def test_a_push_of_one_file_leaves_its_neighbours_at_home(cli, run, tmp_path, hub):
    (tmp_path / "diary.txt").write_text("mine")
    assert cli("export", run, "--out", tmp_path / "a.gguf", "--push", NAME).code == 0
    assert hub.files.keys() == {"a.gguf", "a.Modelfile"}


def test_a_push_does_not_give_a_mirror_the_token_unasked(
    cli, model_folder, tmp_path, hub, monkeypatch
):
    """Fault 48."""
    monkeypatch.delenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")
    outcome = cli("export", model_folder, "--out", tmp_path / "out", "--push", "me/llama")
    assert outcome.code == 2 and "not sent to the mirror" in outcome.err


def test_a_push_that_is_refused_keeps_the_export(cli, run, tmp_path, hub, monkeypatch):
    hub.private = False
    outcome = cli("export", run, "--out", tmp_path / "a", "--push", NAME)
    assert (outcome.code, "is public" in outcome.err, hub.files) == (2, True, {})

    monkeypatch.setenv("HF_TOKEN", "another")
    outcome = cli("export", run, "--out", tmp_path / "b", "--push", NAME, "--public")
    assert (outcome.code, "hf upload" in outcome.err, hub.files) == (2, True, {})
    assert (tmp_path / "b/model.safetensors").exists()


def with_template(tokenizer, template, folder):
    tokenizer = Tokenizer(tokenizer._definition, tokenizer._settings | {"chat_template": template})
    save_model(random_llama(vocab_size=tokenizer.vocab_size, max_seq_len=512), folder)
    save_tokenizer(tokenizer, folder)
    return tokenizer


def test_a_template_that_is_not_turn_by_turn_is_left_to_ollama(cli, tokenizer, tmp_path):
    numbered = "{% for m in messages %}{{ loop.index }}: {{ m.content }}<|end|>{% endfor %}"
    with_template(tokenizer, numbered, tmp_path / "model")
    outcome = cli("export", tmp_path / "model", "--out", tmp_path / "a.gguf")
    assert (outcome.code, "no TEMPLATE" in outcome.err) == (0, True)
    assert "TEMPLATE" not in (tmp_path / "a.Modelfile").read_text()


@pytest.mark.slow
def test_ollama_lays_out_a_conversation_and_answers_as_we_do(tokenizer, tmp_path):
    ollama, port = program("ollama", "Ollama is not on PATH: conda-forge has it"), free_port()
    rows = write_jsonl(tmp_path / "chats.jsonl", [{"messages": exchange("hi", "hello there")}] * 8)
    train(tmp_path / "ours", rows, "objective=sft", "steps=60", "lr=0.01")
    default = (
        """{% if messages[0].role != 'system' %}{{ 'Say \"\"\"{{ .x }}\\\\" é\\n' }}{% endif %}"""
    )
    other = with_template(tokenizer, default + CHATML, tmp_path / "other")
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    own |= dict.fromkeys(["HOME", "USERPROFILE", "OLLAMA_MODELS"], str(tmp_path))

    with serving([ollama, "serve"], port, "/", tmp_path / "log", **own) as post:

        def chat(name, messages, **more):
            options = {"temperature": 0, "num_thread": 1}
            more |= {"messages": messages, "options": options, "stream": False}
            return post("/api/chat", model=name, **more)

        for name in ("ours", "other"):
            file = export_gguf(tmp_path / name, tmp_path / f"{name} 1.gguf")
            create = [ollama, "create", name, "--file", file.with_suffix(".Modelfile")]
            subprocess.run(create, env=os.environ | own, check=True, capture_output=True)

        question = exchange("hi", "")[:1]
        reply = chat("ours", question)
        ours = generate(*load(tmp_path / "ours"), question, Sampling(temperature=0))
        assert reply["message"]["content"] == ours.text == "hello there"
        assert reply["done_reason"] == "stop"

        turns = [*exchange("a {{ .b }}", " c\n"), {"role": "tool", "content": "d"}]
        for messages in (turns, [{"role": "system", "content": "e"}, *turns]):
            theirs = chat("other", messages, _debug_render_only=True)["_debug_info"]
            assert theirs["rendered_template"] == other._chat.template.render(messages, True)
