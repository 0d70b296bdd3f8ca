"""A held-out figure comes from records that nothing has learned from."""

import json
import random
import re
from collections import Counter

import pytest

from companion.recipe import load_recipe
from companion.run import RunFolder
from companion.tokenizer import load_tokenizer
from companion.train.rank import load_rows
from tests.helpers import exchange, metrics, story_texts, train, train_arguments, write_jsonl

NAME = re.compile(r"N\d{4}x")


def records(count, kind="chat"):
    """Each carries a name of its own, several times."""
    texts = [" ".join([f"N{i:04}x"] * 3) for i in range(count)]
    return [{"messages": exchange(t, t)} if kind == "chat" else {"text": t} for t in texts]


def sides(out):
    """The text of a run's training rows, and that of its held-out rows."""
    run = RunFolder(out)
    tokenizer = load_tokenizer(run.tokenizer)
    return [
        tokenizer.decode([t for i in range(len(rows)) for t in rows.row(i)[0].tolist()])
        for rows in load_rows(run, load_recipe(run.recipe))
    ]


def names(out):
    return [set(NAME.findall(text)) for text in sides(out)]


@pytest.mark.parametrize("split", [[], ["data.split=19,1"]], ids=["by default", "data.split"])
@pytest.mark.parametrize(("kind", "objective"), [("chat", "sft"), ("text", "pretrain")])
def test_no_copy_of_a_held_out_row_is_trained(tmp_path, kind, objective, split):
    """Fault 40."""
    file = write_jsonl(tmp_path / "a.jsonl", records(100, kind) * 5)
    train(tmp_path / "run", file, f"objective={objective}", "seq_len=64", "steps=1", *split)
    trained, held = names(tmp_path / "run")
    assert held and len(trained) > 70
    assert len(trained & held) <= bool(split and kind == "text")  # one lies across the cut


def test_quickstarts_held_out_records_are_new_to_every_stage(cli, tmp_path):
    """Fault 49."""
    chance = random.Random(0)
    words = ["".join(chance.choices("bcdfghjklm", k=12)) for _ in range(300)]
    rows = [{"instruction": f"N{i:04}x", "output": f" {w}" * 6} for i, w in enumerate(words)]
    file, out = write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out"
    brief = ["steps=1", "batch_size=2", "seq_len=128", "model.vocab_size=4000"]
    assert cli("quickstart", "--data", file, "--out", out, *brief).code == 0

    (pretrained, _), (tuned, held) = names(out / "pretrain"), names(out / "sft")
    assert 5 <= len(held) <= 30 and not held & (pretrained | tuned)
    tokenizer = load_tokenizer(out / "model")
    learned = {f"N{i:04}x" for i, w in enumerate(words) if len(tokenizer.encode(f" {w}")) == 1}
    assert len(learned) > 200 and not learned & held


@pytest.mark.parametrize("separator", [" ", "<|endoftext|>"], ids=["long texts", "documents"])
def test_each_file_is_held_out_in_proportion(tmp_path, separator):
    """Fault 50."""
    for word, count in (("apple", 1000), ("berry", 3000)):
        lines = (f"{word} {i} {word} {i}." for i in range(count))
        (tmp_path / f"{word}.txt").write_text(separator.join(lines))
    train(tmp_path / "run", f"[{tmp_path}/apple.txt,{tmp_path}/berry.txt]", "steps=1")
    held = Counter(sides(tmp_path / "run")[1].replace("<|endoftext|>", " ").split())
    assert held["apple"] == pytest.approx(100, rel=0.35)
    assert held["berry"] == pytest.approx(300, rel=0.35)


def test_the_training_data_is_never_reported_as_held_out(cli, tmp_path):
    """Fault 50."""
    file = write_jsonl(tmp_path / "a.jsonl", records(100, "text"))
    outcome = cli(*train_arguments(tmp_path / "run", file, f"data.val={file}", "steps=1"))
    assert "data.val is data.train" in outcome.err
    trained, held = names(tmp_path / "run")
    assert held and not trained & held


@pytest.mark.parametrize(("kind", "objective"), [("chat", "sft"), ("text", "pretrain")])
def test_validation_data_inside_the_training_folder_is_not_trained(cli, tmp_path, kind, objective):
    (data := tmp_path / "data").mkdir()
    write_jsonl(data / "train.jsonl", records(60, kind)[:50])
    val = write_jsonl(data / "val.jsonl", records(60, kind)[50:])
    settings = [f"data.val={val}", f"objective={objective}", "seq_len=64", "steps=1"]
    outcome = cli(*train_arguments(tmp_path / "run", data, *settings))
    assert "10 records of data.train are in data.val too" in outcome.err
    trained, held = names(tmp_path / "run")
    assert len(held) > 5 and len(trained) > 45 and not trained & held


def test_quickstart_goes_on_from_the_best_checkpoint(cli, tmp_path):
    """Fault 51."""
    (file := tmp_path / "few.txt").write_text("<|endoftext|>".join(story_texts(6)))
    small = ["model.dim=64", "model.n_layers=1", "seq_len=32", "steps=120", "eval_every=10"]
    outcome = cli("quickstart", "--data", file, "--out", tmp_path / "out", "--json", *small)

    run = RunFolder(tmp_path / "out" / "pretrain")
    curve = {m["step"]: m["val_loss"] for m in metrics(run.path) if "val_loss" in m}
    best = min(curve, key=curve.get)
    assert best < 100 and f"lowest at step {best}" in outcome.err
    assert json.loads(outcome.out)["val_loss"]["pretrain"] == curve[best]
    kept = (tmp_path / "out" / "model" / "model.safetensors").read_bytes()
    assert kept == (run.checkpoint(best) / "model.safetensors").read_bytes()
