"""A run that holds data out by its content resumes on the same rows."""

import shutil
from pathlib import Path

import pytest

from companion.files import read_json
from tests.helpers import losses, metrics

STORED = Path(__file__).parent / "version-2"
ROUNDING = 1e-3  # between CPUs


@pytest.mark.parametrize("cached", [True, False])
def test_the_run_resumes_to_the_losses_of_an_unbroken_one(cli, tmp_path, monkeypatch, cached):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COMPANION_CACHE", str(tmp_path / ("cache" if cached else "empty")))
    outcome = cli("train", "recipe.yaml", "--out", "run")
    assert outcome.code == 0 and "Resuming from step 4" in outcome.err, outcome.err
    records, expected = metrics(Path("run")), read_json(STORED / "expected.json")
    assert losses(records) == pytest.approx(expected["losses"], abs=ROUNDING)
    assert records[-1]["val_loss"] == pytest.approx(expected["last_val_loss"], abs=ROUNDING)
