"""What may happen to a folder that already holds something."""

import shutil
import signal

import pytest

from companion.errors import CompanionError
from companion.files import read_json, write_json
from companion.run import RunFolder
from tests.helpers import assert_close, losses, train, weights


@pytest.fixture
def finished(tmp_path, text_file):
    train(tmp_path / "run", text_file)
    return tmp_path / "run"


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


@pytest.mark.parametrize("change", ["lr=0.1", "model.dim=64", "seed=1", "steps=5", "batch_size=2"])
def test_a_recipe_that_conflicts_is_refused_and_nothing_is_touched(finished, text_file, change):
    before = snapshot(finished)
    key, value = change.split("=")
    with pytest.raises(CompanionError, match=f"{key} was .* and is now {value}"):
        train(finished, text_file, change)
    assert snapshot(finished) == before


def test_data_may_move_but_not_change(finished, text_file, tmp_path, capsys):
    before, moved = snapshot(finished), shutil.copy(text_file, tmp_path / "moved.txt")
    train(finished, moved, "micro_batch_size=1", "log_every=3")
    assert "already finished" in capsys.readouterr().err
    moved.write_text(text_file.read_text() + " More.")
    with pytest.raises(CompanionError, match=r"content of data\.train has changed"):
        train(finished, moved)
    assert snapshot(finished) == before


def test_a_run_with_a_fixed_schedule_can_grow_after_moving_and_losing_its_cache(
    tmp_path, text_file, monkeypatch
):
    whole = train(tmp_path / "whole", text_file, "decay_steps=8", "steps=10")
    train(tmp_path / "part", text_file, "decay_steps=8", "steps=5")
    moved = (tmp_path / "part").rename(tmp_path / "moved")
    monkeypatch.setenv("COMPANION_CACHE", str(tmp_path / "empty cache"))
    assert losses(train(moved, text_file, "decay_steps=8", "steps=10")) == losses(whole)
    assert_close(weights(moved), weights(tmp_path / "whole"), 0)


def test_a_recipe_that_never_ran_can_be_corrected(tmp_path, text_file):
    with pytest.raises(CompanionError, match="lower seq_len"):
        train(tmp_path, text_file, "seq_len=99999")
    assert len(train(tmp_path, text_file)) == 6


@pytest.mark.parametrize("name", ["model", "recipe.yaml", "status.json"])
def test_somebody_elses_files_are_not_overwritten(tmp_path, text_file, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(CompanionError, match="is not a run"):
        train(tmp_path, text_file)
    assert snapshot(tmp_path) == {tmp_path / name: b"{}"}


def test_a_newer_format_is_refused(finished, text_file):
    write_json(
        finished / "status.json", read_json(finished / "status.json") | {"format_version": 99}
    )
    with pytest.raises(CompanionError, match="run format 99"):
        train(finished, text_file)


def test_a_run_that_failed_with_nothing_saved_can_take_a_lower_rate(tmp_path, text_file):
    with pytest.raises(CompanionError, match="Try a lower lr"):
        train(tmp_path, text_file, "lr=1e12", "steps=20")
    assert [record["step"] for record in train(tmp_path, text_file)] == [1, 2, 3, 4, 5, 6]


def test_a_fine_tune_of_other_weights_is_not_called_finished(finished, tmp_path, text_file):
    train(tmp_path / "tuned", text_file, f"init_from={finished}")
    shutil.rmtree(finished)
    train(finished, text_file, "seed=1")
    with pytest.raises(CompanionError, match="weights in init_from have changed"):
        train(tmp_path / "tuned", text_file, f"init_from={finished}")


def test_a_run_inside_its_data_folder_is_not_data(tmp_path, text_file):
    shutil.copy(text_file, tmp_path)
    assert train(tmp_path / "run", tmp_path) == train(tmp_path / "run", tmp_path)


def test_a_sigterm_as_a_run_fails_does_not_lose_the_reason(tmp_path, text_file, monkeypatch):
    write_status = RunFolder.write_status

    def terminated_first(run, **changes):
        if changes.get("state") == "failed":
            signal.raise_signal(signal.SIGTERM)
        write_status(run, **changes)

    monkeypatch.setattr(RunFolder, "write_status", terminated_first)
    usual = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("It would have been killed."))
    try:
        with pytest.raises(CompanionError, match="Try a lower lr"):
            train(tmp_path, text_file, "lr=1e12", "steps=20")
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert "Try a lower lr" in read_json(tmp_path / "status.json")["error"]
