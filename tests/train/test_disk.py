"""What a run leaves on the disk: no copy of a base model, and nothing at all if it is refused."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from companion import CompanionError, launch
from companion.files import read_json
from companion.model import load_model
from companion.model.folder import load_reward_model
from companion.run import RunFolder
from tests.helpers import (
    SMALL,
    assert_close,
    fine_tune,
    losses,
    rewound,
    save_base,
    train,
    train_arguments,
    write_jsonl,
)

TOKENS = torch.arange(40).view(2, 20)
LORA = ["lora.rank=2", "save_every=3", "lr=0.05"]
SMOL = "HuggingFaceTB/SmolLM2-135M"


def own_bytes(folder):
    """What the disk would gain if the folder were deleted."""
    sizes = [path.lstat() for path in folder.rglob("*") if not path.is_dir()]
    return sum(size.st_size for size in sizes if size.st_nlink == 1)


@pytest.fixture
def hub(tmp_path, model_folder, monkeypatch):
    """A hub whose `owner/model` is at commit `first` until a test moves it."""
    commits = {"main": "first"}

    def download(name, weights):
        commit = name.partition("@")[2] or commits["main"]
        snapshot = tmp_path / "hub cache" / commit
        if not snapshot.exists():
            assert commit == "first", "the run has asked for another commit than it began with"
            shutil.copytree(model_folder, snapshot)
        return snapshot

    monkeypatch.setattr("companion.hub._download", download)
    return commits


@pytest.mark.parametrize("trainer", ["companion", "transformers"])
def test_a_run_holds_no_copy_of_a_hub_model_and_fetches_the_same_commit_again(
    tmp_path, chat_file, hub, trainer
):
    run, settings = RunFolder(tmp_path / "run"), [*LORA, f"trainer={trainer}"]
    whole = fine_tune(run.path, "owner/model", chat_file, *settings)
    assert (run.base / "model.safetensors").is_symlink()
    assert not (run.model / "model.safetensors").exists()
    config = read_json(run.adapter / "adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", "first")

    logits, sent = load_model(run.path)(TOKENS), shutil.copytree(run.adapter, tmp_path / "sent")
    stopped = rewound(run.path, tmp_path / "stopped", 3)
    (stopped / "base/model.safetensors").unlink()  # as a copy that leaves links out
    hub["main"] = "second"
    shutil.rmtree(tmp_path / "hub cache")
    for folder in (run.path, sent):
        assert_close(load_model(folder)(TOKENS), logits, 0)
    assert losses(fine_tune(stopped, "owner/model", chat_file, *settings)) == losses(whole)


def test_a_folder_is_linked_and_one_that_is_written_over_is_refused(tmp_path, tokenizer, chat_file):
    start = save_base(tmp_path / "start", tokenizer)
    fine_tune(tmp_path / "run", start, chat_file, *LORA)
    assert (tmp_path / "run/base/model.safetensors").samefile(start / "model.safetensors")
    with (start / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\0\0\x80?")
    with pytest.raises(CompanionError, match="written over"):
        load_model(tmp_path / "run")


def test_where_links_are_not_allowed_it_copies(tmp_path, model_folder, chat_file, monkeypatch):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr("os.link", refuse)
    fine_tune(tmp_path, model_folder, chat_file, *LORA)
    assert (tmp_path / "base/model.safetensors").stat().st_nlink == 1
    load_model(tmp_path)


@pytest.mark.parametrize("tied", [True, False])
def test_transformers_loads_the_model_folder_with_its_trained_rows_and_its_stop(
    tmp_path, tokenizer, chat_file, tied
):
    start = save_base(tmp_path / "start", tokenizer, tied)
    (start / "generation_config.json").write_text('{"eos_token_id": 0}')
    fine_tune(tmp_path / "run", start, chat_file, *LORA)
    assert read_json(tmp_path / "run/status.json")["token_rows"]
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert_close(theirs(TOKENS).logits, load_model(tmp_path / "run")(TOKENS), 1e-4)
    end = AutoTokenizer.from_pretrained(tmp_path / "run/model").convert_tokens_to_ids("<|end|>")
    assert end in theirs.generation_config.eos_token_id


@pytest.mark.hub
@pytest.mark.slow
def test_lora_on_smollm2_takes_a_few_adapters_of_room(tmp_path, from_hub, chat_file):
    from_hub(SMOL)
    settings = ["steps=4", "batch_size=1", "eval_every=0", "devices=cpu"]
    fine_tune(tmp_path, SMOL, chat_file, *settings, recipe="lora-sft", small=False)
    adapter = (tmp_path / "adapter/adapter_model.safetensors").stat().st_size
    print(f"{own_bytes(tmp_path) / 1e6:.0f} MB for an adapter of {adapter / 1e6:.0f} MB")
    assert own_bytes(tmp_path) < 7 * adapter  # it is there three times, with two moments
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_close(theirs(TOKENS).logits, load_model(tmp_path)(TOKENS), 1e-3)


@pytest.mark.parametrize("mistake", ["seq_len=99999", "objective=sft", "data.val=nowhere.txt"])
def test_a_refused_command_leaves_no_folder(tmp_path, text_file, cli, mistake):
    assert cli(*train_arguments(tmp_path / "new", text_file, mistake)).code == 2
    assert cli(*train_arguments(tmp_path, text_file, mistake)).code == 2
    assert list(tmp_path.iterdir()) == []


def test_nor_does_one_that_is_refused_as_its_base_is_saved(tmp_path, tokenizer, chat_file):
    start = save_base(tmp_path / "start", tokenizer)
    save_file({"stray": torch.ones(1)}, start / "model.safetensors")
    with pytest.raises(CompanionError, match="do not fit"):
        fine_tune(tmp_path / "run", start, chat_file, *LORA, "lora.quantize=nf4")
    assert not (tmp_path / "run").exists()


def test_a_refusal_takes_nothing_from_a_run_that_has_trained(tmp_path, text_file, cli):
    train(tmp_path, text_file)
    (tmp_path / "recipe.yaml").unlink()
    before = set(tmp_path.rglob("*"))
    assert cli(*train_arguments(tmp_path, text_file)).code == 2
    assert before <= set(tmp_path.rglob("*")) | {tmp_path / ".lock"}


@pytest.mark.parametrize("mistake", ["seq_len=99999", "data.val=nowhere.txt"])
def test_nor_does_a_refused_launch(tmp_path, text_file, mistake):
    with pytest.raises(CompanionError, match=r"lower seq_len|no data at"):
        launch("tiny", *SMALL, mistake, data={"train": text_file}, out=tmp_path / "run").follow()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "command",
    [
        "train lora-sft data.train={} --out run",
        "prepare lora-sft data.train={}",
        "eval owner/model --text {}",
        "tokenizer extend owner/model {} --new-tokens 9 --out new",
    ],
)
def test_data_is_checked_before_any_download(tmp_path, cli, monkeypatch, chat_file, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("companion.hub._download", lambda *_, **__: pytest.fail("It downloads."))
    (tmp_path / "cut.jsonl").write_text(chat_file.read_text() + '{"messages": [{"ro')
    outcome = cli(*command.format("cut.jsonl").split())
    assert outcome.code == 2 and "line 41" in outcome.err


def test_so_is_its_kind(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("companion.hub._download", lambda *_, **__: pytest.fail("It downloads."))
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": "No conversation."}])
    outcome = cli("train", "lora-sft", f"data.train={data}", "--out", tmp_path / "run")
    assert "holds no conversations" in outcome.err


def test_transformers_loads_a_reward_model_that_lora_trained(tmp_path, model_folder, pair_file):
    fine_tune(tmp_path, model_folder, pair_file, *LORA, "objective=reward")
    theirs = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    scores = load_reward_model(tmp_path)(TOKENS + 50)
    assert scores.abs().min() > 0.01
    assert_close(theirs(TOKENS + 50).logits[:, 0], scores, 1e-4)
