"""Whatever a user keeps beside a run is left alone, and nothing of theirs is skipped in silence."""

import json
import tarfile

import pytest

from companion.data.sources import Source
from companion.errors import CompanionError
from companion.recipe import load_recipe
from companion.run import RunFolder
from tests.helpers import assert_close, rewound, train, train_arguments, weights

BRIEF = ["steps=2", "batch_size=2", "seq_len=64"]
GROWING = ["decay_steps=4", "min_lr=1e-3", "save_every=2", "keep_checkpoints=1"]


def put_things_in(folder):
    (folder / "notes").mkdir()
    things = {folder / "model.gguf": b"GGUF", folder / "notes" / "ideas.txt": b"mine"}
    for path, content in things.items():
        path.write_bytes(content)
    return things


def are_there(things):
    return all(path.exists() and path.read_bytes() == content for path, content in things.items())


def test_quickstart_again_keeps_what_was_put_beside_the_model(cli, tmp_path, text_file):
    """Fault 52."""
    command = ["quickstart", "--data", text_file, "--out", tmp_path, *BRIEF]
    cli(*command)
    things = put_things_in(tmp_path / "model")
    assert cli(*command).code == 0 and are_there(things)


@pytest.mark.parametrize("listed", [True, False], ids=["ours", "an earlier release's"])
def test_more_steps_keep_what_was_put_in_the_model_and_a_checkpoint(tmp_path, text_file, listed):
    """Fault 52."""
    run = RunFolder(tmp_path)
    train(tmp_path, text_file, *GROWING)
    for listing in [] if listed else tmp_path.rglob(".files.json"):
        listing.unlink()
    things = put_things_in(run.model) | put_things_in(run.checkpoint(6))
    before = weights(tmp_path)["model.norm.weight"].clone()
    train(tmp_path, text_file, *GROWING, "steps=12")
    assert are_there(things) and run.checkpoint_steps() == [6, 12]
    assert not before.equal(weights(tmp_path)["model.norm.weight"])


def test_a_file_of_ours_that_the_user_has_edited_is_kept_too(tmp_path, text_file, capsys):
    train(tmp_path, text_file, *GROWING)
    (tmp_path / "model" / "chat_template.jinja").write_text("mine")
    train(tmp_path, text_file, *GROWING, "steps=8")
    assert (tmp_path / "model" / "chat_template.jinja.yours").read_text() == "mine"
    assert "kept as chat_template.jinja.yours" in capsys.readouterr().err


def test_a_crash_while_the_model_is_replaced_loses_nothing(tmp_path, text_file):
    train(tmp_path, text_file, *GROWING)
    things = put_things_in(tmp_path / "model")
    (tmp_path / "model").rename(tmp_path / ".model.old")
    train(tmp_path, text_file, *GROWING, "steps=8")
    assert are_there(things)


def texts(*names):
    return [text.text for text in Source(list(map(str, names))).texts()]


def test_a_folder_with_the_name_of_our_corpus_is_a_clash_that_is_named(tmp_path, monkeypatch):
    """Fault 53."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stories").mkdir()
    (tmp_path / "stories" / "mine.txt").write_text("My story.")
    with pytest.raises(CompanionError, match=r"\./stories for yours"):
        Source(load_recipe("tiny", ["data.train=stories"]).data.train)
    assert texts(*load_recipe("tiny", ["data.train=./stories"]).data.train) == ["My story."]
    assert "My story." not in next(Source(load_recipe("tiny").data.train).texts()).text


def test_somebody_elses_status_file_does_not_hide_a_folder(tmp_path):
    """Fault 53."""
    (tmp_path / "crawl").mkdir()
    (tmp_path / "a.txt").write_text("One.")
    (tmp_path / "crawl" / "b.txt").write_text("Two.")
    (tmp_path / "crawl" / "status.json").write_text(json.dumps({"text": "Done."}))
    assert texts(tmp_path) == ["One.", "Two.", "Done."]


@pytest.mark.parametrize("pattern", ["", "/**/*"])
def test_a_run_inside_the_data_is_left_out_with_a_word(cli, tmp_path, text_file, pattern):
    """Fault 53."""
    (tmp_path / "a.txt").write_bytes(text_file.read_bytes())
    command = ["quickstart", "--data", f"{tmp_path}{pattern}", "--out", tmp_path / "out", *BRIEF]
    first, again = cli(*command), cli(*command)
    assert (again.code, again.out) == (0, first.out)
    assert f"Leaving out {tmp_path / 'out' / 'model'}" in again.err


def test_the_data_folder_cannot_be_the_run(cli, tmp_path, text_file):
    (tmp_path / "a.txt").write_bytes(text_file.read_bytes())
    outcome = cli(*train_arguments(tmp_path, tmp_path))
    assert outcome.code == 2 and "both the data and the run's folder" in outcome.err


def test_hidden_files_are_left_out_with_a_word(cli, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in ("a.txt", ".b.txt"):
        (data / name).write_text(name)
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.add(data, "data")
    for source in (data, tmp_path / "data.tar"):
        outcome = cli("data", "convert", source)
        assert outcome.out == '{"text": "a.txt"}\n'
        assert "left out: 1, such as" in outcome.err and ".b.txt" in outcome.err


WIDE = ["model.dim=128", "save_every=2"]  # so that its files are larger than the damage


@pytest.fixture(scope="module")
def whole(tmp_path_factory, text_file):
    out = tmp_path_factory.mktemp("whole")
    train(out, text_file, *WIDE)
    return out


@pytest.mark.parametrize("name", ["model.safetensors", "trainer_state-00001-of-00001.safetensors"])
@pytest.mark.parametrize("damage", ["zeros", "cut short"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    whole, tmp_path, text_file, capsys, name, damage
):
    """Fault 54."""
    out = rewound(whole, tmp_path / "run", step=4)
    file = RunFolder(out).checkpoint(4) / name
    start, rest = file.read_bytes()[:100_000], file.read_bytes()[100_000 + 2**18 :]
    file.write_bytes(start + bytes(2**18) + rest if damage == "zeros" else start)
    train(out, text_file, *WIDE)
    assert (
        f"{name} is missing or damaged, so the run goes on from step 2" in capsys.readouterr().err
    )
    assert_close(weights(out), weights(whole), 0)
    assert (out / "checkpoints" / "step-000004.damaged" / name).exists()


def test_with_no_whole_checkpoint_nothing_is_changed(whole, tmp_path, text_file):
    out = rewound(whole, tmp_path / "run", step=2)
    (RunFolder(out).checkpoint(2) / "trainer_state-00001-of-00001.safetensors").write_bytes(b"")
    before = (out / "metrics.jsonl").read_bytes()
    with pytest.raises(CompanionError, match="no whole checkpoint before it"):
        train(out, text_file, *WIDE)
    assert (out / "metrics.jsonl").read_bytes() == before and RunFolder(out).checkpoint_steps() == [
        2
    ]
