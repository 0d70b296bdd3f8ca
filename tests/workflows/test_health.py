"""The report on runs that were really trained, sick and healthy."""

import json
import random
import shutil
from contextlib import suppress

import pytest
from safetensors.torch import load_file, save_file

from companion import Run
from companion.errors import TrainingFailed
from companion.recipe import load_recipe
from companion.run import RunFolder
from companion.tokenizer import save_tokenizer
from companion.workflows.health import health
from tests.helpers import (
    running,
    steps_taken,
    story_texts,
    train,
    train_arguments,
    wait_until,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("steady_clock")
LONG_ENOUGH = ["steps=120", "batch_size=8", "eval_every=60", "lr=0.01", "model.n_layers=1"]


def kinds(run):
    return [finding.kind for finding in health(run).findings]


@pytest.fixture(scope="module")
def texts(tmp_path_factory, tokenizer):
    folder, stories = tmp_path_factory.mktemp("texts"), story_texts(400)
    whole = "\n<|endoftext|>\n".join(stories)
    contents = {
        "stories": whole,
        "few": "\n<|endoftext|>\n".join(stories[:3]),
        "noise": "".join(random.Random(0).choices("abcdefghij0123456789", k=40_000)),
        "one line": "All work and no play. " * 3000,
    }
    for name, content in contents.items():
        (folder / name).write_text(content, encoding="utf-8")
    save_tokenizer(tokenizer, folder / "tokenizer")
    return folder


@pytest.fixture
def trained(tmp_path, texts):
    def make(*overrides, data="stories", name="run"):
        tokenizer = [f"tokenizer={texts / 'tokenizer'}", "model.vocab_size=null"]
        with suppress(TrainingFailed):
            train(tmp_path / name, texts / data, *tokenizer, *LONG_ENOUGH, *overrides)
        return tmp_path / name

    return make


def from_model(folder):
    return [f"init_from={folder}", "tokenizer=null"]


@pytest.fixture(scope="module")
def short_run(tmp_path_factory, text_file, steady_clock):
    out = tmp_path_factory.mktemp("short") / "run"
    train(out, text_file)
    return out


@pytest.fixture
def copy(short_run, tmp_path):
    return RunFolder(shutil.copytree(short_run, tmp_path / "copy"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_healthy_run_gets_no_finding_at_any_moment(trained, seed):
    run = trained(f"seed={seed}")
    assert health(run).notes == []
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    for length in [*range(12), *range(12, len(lines), 6), len(lines)]:
        (run / "metrics.jsonl").write_text("".join(lines[:length]))
        assert kinds(run) == [], length


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "data", "expected", "cure"),
    [
        (["lr=100"], "stories", ["diverged", "exploding_gradients"], "in place of 100"),
        (["lr=0.5", "model.embedding_scale=1"], "stories", ["high_lr"], "with lr="),
        (["lr=0"], "stories", ["zero_lr"], "Set lr="),
        (["decay_steps=60"], "stories", ["zero_lr"], "decay_steps"),
        (["lr=1e-6"], "stories", ["stalled"], "very low"),
        (["weight_decay=100"], "stories", ["stalled"], "weight_decay=0.1"),
        (["model.embedding_scale=1e5"], "stories", ["exploding_gradients"], "embedding_scale=1 "),
        (["grad_clip=1e-12"], "stories", ["vanishing_gradients"], "grad_clip=1."),
        (["steps=180", "eval_every=30"], "few", ["overfitting"], "Add data"),
        ([], "noise", ["nothing_to_learn"], "shuffled or encoded"),
        (["steps=240", "lr=0.03"], "one line", ["nothing_to_learn"], "repeats itself"),
    ],
)
def test_a_sick_run_gets_its_own_finding_and_no_other(trained, overrides, data, expected, cure):
    findings = health(trained(*overrides, data=data)).findings
    assert [finding.kind for finding in findings] == expected
    assert cure in findings[0].cure


@pytest.mark.slow
def test_weights_that_are_all_zero_pass_no_gradient(trained):
    model = trained("steps=1", name="start") / "model"
    zeros = {name: 0 * weight for name, weight in load_file(model / "model.safetensors").items()}
    save_file(zeros, model / "model.safetensors")
    assert kinds(trained(*from_model(model), "steps=10")) == ["vanishing_gradients"]


@pytest.mark.slow
def test_more_training_is_judged_from_where_the_model_starts(trained):
    start = from_model(trained("steps=200", "eval_every=0", name="start"))
    assert kinds(trained(*start, "lr=1e-4", name="gentle")) == []
    assert kinds(trained(*start, "lr=1e-9", name="frozen")) == ["stalled"]
    assert kinds(trained(*start, "lr=0.5", name="wrecked"))[0] in ("high_lr", "diverged")


def test_slow_reads_starve_the_device(trained, steady_clock, monkeypatch):
    monkeypatch.setattr(steady_clock, "seconds_to_read", 0.4)
    assert kinds(trained("steps=7", "eval_every=0")) == ["starved"]


@pytest.mark.parametrize(("steps", "starved"), [(7, False), (500, True)])
def test_short_waits_count_only_if_they_go_on(copy, steps, starved):
    recipe = load_recipe(copy.recipe)
    speed = recipe.batch_size * recipe.seq_len / 0.016
    line = {"loss": 5.0, "lr": 0.01, "grad_norm": 0.1, "tokens_per_s": speed, "data_wait": 0.5}
    write_jsonl(copy.metrics, [line | {"step": step + 1} for step in range(steps)])
    assert ("starved" in kinds(copy.path)) == starved


@pytest.mark.slow
def test_a_live_run_and_then_a_killed_one(tmp_path, text_file):
    out = tmp_path / "run"
    with running(train_arguments(out, text_file, "steps=1000000")):
        wait_until(lambda: steps_taken(out) > 3)
        report = health(out)
    # This process has the real clock, and a busy machine can really starve it.
    assert report.state == "running" and {f.kind for f in report.findings} <= {"starved"}
    assert set(kinds(out)) - {"starved"} == {"killed"}


def test_a_short_run_says_what_could_not_be_checked(cli, short_run):
    report = json.loads(cli("health", short_run, "--json").out)
    assert (report["state"], report["step"], report["findings"]) == ("finished", 6, [])
    assert report == health(Run(short_run)).as_dict()
    code, out, _ = cli("health", short_run)
    assert code == 0 and "too early" in out and "Overfitting was not checked" in out


def test_a_run_is_read_without_its_cache_and_with_half_a_last_line(copy):
    copy.data.write_text(json.dumps({"train": {"packed": str(copy.path / "gone")}}))
    with copy.metrics.open("a") as file:
        file.write('{"step": 7, "lo')
    report = health(copy.path)
    assert report.step == 6 and "packed data could not be read" in report.notes[-1]


def test_an_error_before_the_first_step_is_shown_as_text(copy):
    copy.metrics.unlink()
    copy.recipe.unlink()
    copy.write_status(state="failed", error="<script>[bold]\x1b[2J")
    report = health(copy.path)
    assert kinds(copy.path) == ["failed"]
    assert "<script>[bold]" in str(report) and "\x1b" not in str(report)
    assert "&lt;script&gt;" in report._repr_html_() and "<script>" not in report._repr_html_()


def test_what_is_not_a_run_is_refused(cli, copy):
    copy.metrics.write_text("[1, 2]\n")
    for path, cause in [
        (copy.path, "is damaged"),
        (copy.path.parent, "Name one inside it: copy"),
        (copy.path / "nowhere", "There is no run"),
        (copy.recipe, "There is no run"),
    ]:
        code, out, err = cli("health", path)
        assert (code, out) == (2, "") and cause in err
