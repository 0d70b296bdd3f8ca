"""The report on reward, DPO and GRPO runs: on curves whose truth is known, and on real runs."""

import numpy as np
import pytest

from companion.recipe import load_recipe
from companion.recipe.reading import recipe_as_yaml
from companion.run import RunFolder
from companion.workflows.health import health
from tests.helpers import story_texts, train, write_jsonl

pytestmark = pytest.mark.usefixtures("steady_clock")


@pytest.fixture
def kinds_of(tmp_path):
    run = RunFolder(tmp_path)

    def kinds(recipe, steps=None, **curves):
        rows = zip(*curves.values(), strict=True)
        lines = [dict(zip(curves, map(float, row), strict=True), lr=1e-4) for row in rows]
        write_jsonl(run.metrics, [line | {"step": 5 * i + 1} for i, line in enumerate(lines)])
        run.recipe.write_text(recipe_as_yaml(load_recipe(recipe, ["init_from=a/model"])))
        run.write_status(state="finished", steps=steps or 5 * len(lines))
        return [finding.kind for finding in health(run.path).findings]

    return kinds


def pairs(rng, lead):
    """Batches of eight. A margin with a variance of twice its mean is a calibrated one."""
    margins = rng.normal(lead[:, None], np.sqrt(2 * np.abs(lead[:, None]) + 1e-4), (len(lead), 8))
    return {
        "loss": np.logaddexp(0, -margins).mean(axis=1),
        "accuracy": (margins > 0).mean(axis=1),
        "margin": margins.mean(axis=1),
        "grad_norm": (0.3 + 8 * np.abs(lead)) * rng.lognormal(0, 0.5, len(lead)),
    }


def groups(rng, chance):
    """Eight prompts with eight replies each, which are right by this chance."""
    right = rng.random((len(chance), 8, 8)) < chance[:, None, None]
    return {
        "loss": rng.normal(0, 0.05, len(chance)),
        "reward": right.mean(axis=(1, 2)),
        "no_signal": (right == right[:, :, :1]).all(axis=2).mean(axis=1),
        "grad_norm": right.std(axis=2).mean(axis=1),
    }


def test_healthy_runs_raise_no_alarm(kinds_of):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        done = np.linspace(0, 1, rng.integers(1, 200))
        rise = np.clip((done - rng.uniform(0, 0.5)) * rng.uniform(2, 6), 0, 1)
        assert kinds_of("tiny-reward", **pairs(rng, rng.uniform(1, 5) * rise)) == [], seed
        start = rng.uniform(0.1, 0.6)
        assert kinds_of("tiny-grpo", **groups(rng, start + (1 - start) * rise)) == [], seed


def test_sick_runs_on_pairs_are_named(kinds_of):
    rng, done = np.random.default_rng(0), np.linspace(0, 1, 60)
    assert kinds_of("tiny-reward", **pairs(rng, 0 * done)) == ["stalled"]
    assert kinds_of("tiny-reward", steps=1000, **pairs(rng, 0 * done)) == []  # it may yet jump
    assert "diverged" in kinds_of("tiny-dpo", **pairs(rng, -5 * done))
    assert kinds_of("tiny-dpo", **pairs(rng, 3 * done), chosen_reward=-done) == []
    assert kinds_of("tiny-dpo", **pairs(rng, 3 * done), chosen_reward=-9 * done) == ["drifted"]


def test_sick_grpo_runs_are_named(kinds_of):
    rng, done = np.random.default_rng(0), np.linspace(0, 1, 60)
    for chance in (0.002, 1):
        assert kinds_of("tiny-grpo", **groups(rng, chance + 0 * done)) == ["no_signal"]
    collapse = np.where(done < 0.7, 0.3 + done / 2, 0.1)
    assert kinds_of("tiny-grpo", **groups(rng, collapse)) == ["reward_fell"]
    longer = np.minimum(10, 4 + 9 * done)
    assert kinds_of("tiny-grpo", **groups(rng, 0.3 + done / 2), length=longer) == ["rambling"]


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ("objective=dpo", "nothing_to_learn"),
        ("objective=reward", "nothing_to_learn"),
        ("objective=grpo grpo.reward=answer grpo.max_new_tokens=2", "no_signal"),
    ],
)
def test_real_runs_that_cannot_learn(tmp_path, changes, kind):
    """The two replies are the same until seq_len cuts them off, and no model can guess them."""
    rows = [
        {"prompt": "Go on.", "chosen": f"{text} Yes.", "rejected": f"{text} No."}
        for text in story_texts(12)
    ]
    data = write_jsonl(tmp_path / "pairs.jsonl", rows)
    train(tmp_path / "run", data, *changes.split())
    report = health(tmp_path / "run")
    assert [finding.kind for finding in report.findings] == [kind]
    assert ("reward" if "grpo" in changes else "accuracy") in report._repr_html_()
