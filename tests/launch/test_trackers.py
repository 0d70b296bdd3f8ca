"""`report_to`. The real trackers run offline, and are read back from their own files."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from companion import Run
from companion.errors import TrainingFailed
from companion.launch import trackers
from tests.helpers import (
    has_ended,
    metrics,
    planted,
    running,
    steps_taken,
    train,
    train_arguments,
    wait_until,
)

ALL = ("tensorboard", "wandb", "swanlab")


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "SWANLAB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("SWANLAB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "SWANLAB_ROOT"):
        monkeypatch.setenv(name, str(tmp_path / "settings"))
    monkeypatch.setattr(trackers, "SECONDS_TO_FINISH", 180)


def tensorboard_losses(out):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(out / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    found = events.Scalars("loss") if "loss" in events.Tags()["scalars"] else []
    return [(event.step, event.value) for event in found]


def wandb_losses(out):
    from swanlab.converter.wb.wbdatastore import WBDataStoreReader  # wandb ships no reader
    from wandb.proto.wandb_internal_pb2 import Record

    found = []
    for file in sorted(out.glob("wandb/offline-run-*/*.wandb")):
        with WBDataStoreReader() as reader:
            reader.open(file)
            for record in map(Record.FromString, iter(reader.scan, None)):
                row = {i.key or i.nested_key[0]: i.value_json for i in record.history.item}
                if "loss" in row:
                    found.append((int(row["_step"]), json.loads(row["loss"])))
    return found


def swanlab_losses(out):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    found = []
    for file in sorted(out.glob("swanlab/run-*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(file)
        scalars = [Record.FromString(data).scalar for data in reader]
        reader.close()
        found += [(s.step, s.value.number) for s in scalars if s.key == "loss"]
    return found


def assert_holds_the_losses(read, out):
    logged = [(m["step"], pytest.approx(m["loss"], rel=1e-6)) for m in metrics(out) if "loss" in m]
    assert logged and read(out) == logged


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Put a module of our own in the place of `wandb`."""

    def write(source):
        (tmp_path / "modules").mkdir()
        (tmp_path / "modules" / "wandb.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "modules")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "modules"), prepend=os.pathsep)

    return write


@pytest.fixture
def swanlab(tmp_path, monkeypatch):
    """In a folder of its own, beside our protobuf and not the older one that it asks for."""
    folder = tmp_path / "libraries"
    (tmp_path / "ours.txt").write_text(f"protobuf=={version('protobuf')}")
    shutil.copy(Path(__file__).parents[2] / "constraints.txt", tmp_path)
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", folder]
    install += ["--python", sys.executable, "--constraint=constraints.txt", "--override=ours.txt"]
    subprocess.run([*install, "swanlab==0.10.7"], cwd=tmp_path, check=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    last = f"import sys; sys.path.append({str(folder)!r})"
    for name, value in planted(tmp_path, last).items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
@pytest.mark.usefixtures("swanlab")
def test_every_tracker_gets_each_step_once_through_a_stop_a_kill_and_a_resume(tmp_path, text_file):
    for name in ALL:
        pytest.importorskip(name)
    out = tmp_path / "a run"
    settings = [f"report_to={','.join(ALL)}", "decay_steps=4", "min_lr=1e-3", "save_every=0"]
    train(out, text_file, *settings)

    with running(train_arguments(out, text_file, *settings, "steps=1000000")) as owner:
        parts = ("wandb/offline-run-*/*.wandb", "swanlab/run-*/*.swanlab")
        wait_until(lambda: all(len(list(out.glob(part))) == 2 for part in parts))
        wait_until(lambda: len(tensorboard_losses(out)) > 10)  # it is fed while the run goes on
        family = owner.children(recursive=True)
        owner.kill()
        assert len(family) >= 3
        wait_until(lambda: all(map(has_ended, family)))

    # Only `steps` may not shrink, so this asks for what the folder held before the kill.
    recipe = out / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("steps: 1000000", "steps: 6"))
    train(out, text_file, *settings, "steps=12")
    assert steps_taken(out) == 12
    for read in (tensorboard_losses, wandb_losses, swanlab_losses):
        assert_holds_the_losses(read, out)
    for part in parts:  # both parts belong to one tracker run
        names = [file.name for file in out.glob(part)]
        assert len(names) == 2 and len(set(names)) == 1


@pytest.mark.slow
def test_a_failed_run_is_reported_and_so_is_the_one_that_replaces_it(tmp_path, text_file):
    pytest.importorskip("tensorboard")
    with pytest.raises(TrainingFailed):
        train(tmp_path, text_file, "report_to=tensorboard", "lr=1000", "steps=50")
    assert_holds_the_losses(tensorboard_losses, tmp_path)
    train(tmp_path, text_file, "report_to=tensorboard")
    assert_holds_the_losses(tensorboard_losses, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ConnectionError('no route')", "ConnectionError: no route"),
        ("input('Paste your key: ')", "EOFError"),
        ("import os; os._exit(9)", "the process ended with status 9"),
    ],
)
def test_a_tracker_that_fails_leaves_the_run_and_the_others_alone(
    tmp_path, text_file, stand_in, capsys, source, cause
):
    pytest.importorskip("tensorboard")
    stand_in(source)
    train(tmp_path / "run", text_file, "report_to=wandb,tensorboard")
    assert Run(tmp_path / "run").state == "finished"
    assert f"Warning: wandb failed ({cause}" in capsys.readouterr().err
    assert_holds_the_losses(tensorboard_losses, tmp_path / "run")


@pytest.mark.slow
def test_a_tracker_that_hangs_is_ended_with_its_helpers(
    tmp_path, text_file, stand_in, capsys, monkeypatch
):
    stand_in(
        "import pathlib, subprocess, sys\n"
        "helper = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(3600)'])\n"
        f"pathlib.Path({str(tmp_path / 'hanging')!r}).touch()\n"
        "helper.wait()\n"
    )
    family, before, finish = [], set(psutil.Process().children(recursive=True)), trackers._finish

    def once_it_hangs(*arguments):
        wait_until((tmp_path / "hanging").exists)
        family.extend(set(psutil.Process().children(recursive=True)) - before)
        finish(*arguments)

    monkeypatch.setattr(trackers, "_finish", once_it_hangs)
    monkeypatch.setattr(trackers, "SECONDS_TO_FINISH", 0.2)
    train(tmp_path / "run", text_file, "report_to=wandb")
    assert Run(tmp_path / "run").state == "finished"
    assert "Warning: wandb had not finished" in capsys.readouterr().err
    assert len(family) >= 2
    wait_until(lambda: all(map(has_ended, family)))


def test_a_tracker_whose_folder_is_taken_costs_only_a_warning(
    tmp_path, text_file, stand_in, capsys
):
    stand_in("")
    (tmp_path / "wandb").write_text("mine")
    train(tmp_path, text_file, "report_to=wandb")
    assert "Warning: wandb could not start" in capsys.readouterr().err
    assert (Run(tmp_path).state, (tmp_path / "wandb").read_text()) == ("finished", "mine")


def test_a_missing_library_is_refused_before_anything_starts(cli, tmp_path, text_file, monkeypatch):
    (tmp_path / "swanlab").mkdir()  # a folder of logs in the working folder is not the library
    monkeypatch.delitem(sys.modules, "swanlab", raising=False)
    with monkeypatch.context() as patch:
        elsewhere = [path for path in sys.path if "-packages" not in path]
        patch.setattr(sys, "path", [str(tmp_path), *elsewhere])
        code, _, err = cli(*train_arguments(tmp_path / "run", text_file, "report_to=swanlab"))
    assert code == 2 and "pip install swanlab" in err
    assert not (tmp_path / "run").exists()
