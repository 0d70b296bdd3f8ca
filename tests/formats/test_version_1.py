"""Files that a release wrote still open and resume, and files from a later one are refused."""

import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from companion import CompanionError, Run, launch
from companion.data.pack import pack
from companion.data.packed import Packed
from companion.data.sources import Source
from companion.files import read_json, write_json
from companion.inference import load
from companion.launch.slurm import submit
from companion.recipe import load_recipe
from companion.tokenizer import load_tokenizer
from tests.helpers import losses, metrics

STORED = Path(__file__).parent / "version-1"
EXPECTED = read_json(STORED / "expected.json")
CHECKPOINT = Path("run/checkpoints/step-000004")
STATE = CHECKPOINT / "trainer_state-00001-of-00001.safetensors"
ROUNDING = 1e-3  # between CPUs. Losing the optimizer's state moves the losses far more


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COMPANION_CACHE", str(tmp_path / "cache"))


def snapshot(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def write_state_as_one_process_does(keep=True):
    states = defaultdict(dict)
    for key, tensor in load_file(STATE).items():
        name, kind = key.split("/")
        states[name][kind] = tensor.clone()
    optimizers = [
        {i: states[name] for i, name in enumerate(names) if keep}
        for names in EXPECTED["optimizers"]
    ]
    torch.save({"optimizers": optimizers, "scaler": {}}, CHECKPOINT / "trainer_state.pt")
    STATE.unlink()


def test_the_recipe_means_what_it_meant():
    """The run's copy has that release's defaults written out."""
    now, then = (load_recipe(path).settings() for path in ("recipe.yaml", "run/recipe.yaml"))
    assert {key for key in now if now[key] != then[key]} == {"data.train"}


@pytest.mark.parametrize("name", ["run", CHECKPOINT])
def test_the_model_and_its_tokenizer_give_what_they_gave(name):
    model, tokenizer = load(name, "cpu")
    assert tokenizer.encode(EXPECTED["text"]) == EXPECTED["ids"]
    assert tokenizer.decode(EXPECTED["ids"]) == EXPECTED["text"]
    logits = model(torch.tensor([EXPECTED["ids"]]))[0, -1, :6]
    assert logits.tolist() == pytest.approx(EXPECTED["last_logits"], abs=1e-5)


def test_packed_data_opens_whole():
    tokenizer = load_tokenizer("run/tokenizer")
    text, chats = sorted(map(Packed, Path("cache/packed").iterdir()), key=lambda p: p.index["chat"])

    stories = Path("text.txt").read_text(encoding="utf-8").split("<|endoftext|>")
    read = tokenizer.decode(text.tokens(0, len(text)).tolist())
    assert [story.strip() in read for story in stories] == [True] * 4
    trained = chats.tokens(0, len(chats))[chats.mask(0, len(chats))]
    assert tokenizer.decode(trained.tolist()) == "Mia has it.<|end|>Tom.<|end|>"


def test_the_run_can_be_watched_and_examined(cli):
    assert Run("run").state == "stopped"
    assert losses(Run("run").metrics()) == EXPECTED["losses"][:4]
    assert cli("health", "run").code == 0


@pytest.mark.parametrize(("sharded", "cached"), [(True, True), (False, True), (True, False)])
def test_the_run_resumes_to_the_losses_of_an_unbroken_one(cli, sharded, cached):
    if not sharded:
        write_state_as_one_process_does()
    if not cached:
        shutil.rmtree("cache")
    earlier, cache = Path("run/metrics.jsonl").read_bytes(), snapshot("cache/packed")
    outcome = cli("train", "recipe.yaml", "--out", "run")
    assert outcome.code == 0 and "Resuming from step 4" in outcome.err, outcome.err
    assert (snapshot("cache/packed") == cache) == cached  # its data is found, if it is there
    assert Path("run/metrics.jsonl").read_bytes().startswith(earlier)
    records = metrics(Path("run"))
    assert losses(records) == pytest.approx(EXPECTED["losses"], abs=ROUNDING)
    assert records[-1]["val_loss"] == pytest.approx(EXPECTED["last_val_loss"], abs=ROUNDING)


def test_those_losses_do_depend_on_the_stored_state(cli):
    write_state_as_one_process_does(keep=False)
    assert cli("train", "recipe.yaml", "--out", "run").code == 0
    assert losses(metrics(Path("run"))) != pytest.approx(EXPECTED["losses"], abs=5 * ROUNDING)


def restamp(file, version=99):
    write_json(Path(file), read_json(Path(file)) | {"format_version": version})
    return snapshot()


@pytest.mark.parametrize(
    "command",
    [
        "train recipe.yaml --out run",
        "train tiny init_from=run data.train=text.txt steps=1 --out other",
        "slurm recipe.yaml --nodes 1 --out run",
        "health run",
        "generate run",
        "eval run --text text.txt",
        "export run --out exported",
        "data pack text.txt --tokenizer run",
        "tokenizer extend run text.txt --new-tokens 4 --out extended",
    ],
)
def test_every_command_refuses_a_newer_run_and_changes_nothing(cli, command):
    before = restamp("run/status.json")
    outcome = cli(*command.split())
    assert outcome.code == 2
    assert "run format 99" in outcome.err and "Update companion" in outcome.err
    assert snapshot() == before


@pytest.mark.parametrize(
    "use",
    [lambda: Run("run"), lambda: launch("recipe.yaml", out="run"), lambda: submit("run/job.sh")],
    ids=["Run", "launch", "submit"],
)
def test_so_does_python(use):
    Path("run/job.sh").touch()
    before = restamp("run/status.json")
    with pytest.raises(CompanionError, match="run format 99"):
        use()
    assert snapshot() == before


@pytest.mark.parametrize("complete", [True, False])
def test_newer_packed_data_is_neither_read_nor_added_to(complete):
    source, tokenizer = Source(["text.txt"]), load_tokenizer("run")
    folder = pack(source, tokenizer).folder
    write_json(folder / "index.json", read_json(folder / "index.json") | {"complete": complete})
    before = restamp(folder / "index.json")
    for use in (lambda: Packed(folder), lambda: pack(source, tokenizer)):
        with pytest.raises(CompanionError, match="data format 99"):
            use()
    assert snapshot() == before


@pytest.mark.parametrize("version", ["1.1", None, [2]])
def test_a_version_that_is_no_number_is_refused_too(version):
    restamp("run/status.json", version)
    with pytest.raises(CompanionError, match="Update companion"):
        Run("run")
