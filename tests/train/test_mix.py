"""`data.weights`: each corpus gives its share of the trained tokens."""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from companion.data.batches import IGNORE, Mix, shuffled_rows
from companion.data.packed import Packed
from companion.errors import CompanionError
from companion.files import read_json
from companion.recipe import load_recipe
from companion.run import RunFolder
from companion.tokenizer import load_tokenizer
from companion.train.rank import load_rows
from companion.workflows.health import health
from companion.workflows.plan import plan
from tests.helpers import (
    SMALL,
    assert_close,
    exchange,
    fine_tune,
    losses,
    repeatable,
    rewound,
    story_texts,
    train,
    weights,
    write_jsonl,
)

MIX = ["data.weights=[0.8,0.2]", "steps=20", "eval_every=10", "save_every=7"]


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """The corpus that is to give the most is much the smaller. It alone has digits."""
    folder = tmp_path_factory.mktemp("corpora")
    sums = [" ".join(f"{i}+{j}={i + j}" for j in range(8)) for i in range(60)]
    write_jsonl(folder / "sums.jsonl", [{"text": text} for text in sums])
    write_jsonl(folder / "tales.jsonl", [{"text": text} for text in story_texts(200)])
    return f"[{folder / 'sums.jsonl'},{folder / 'tales.jsonl'}]"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, corpora):
    out = tmp_path_factory.mktemp("mix") / "run"
    return out, train(out, corpora, *MIX)


def rows_of(out):
    return load_rows(RunFolder(out), load_recipe(out / "recipe.yaml"))[0]


def test_an_80_20_mix_is_within_a_point_in_trained_tokens(mixed):
    out, history = mixed
    tokenizer, tokens = load_tokenizer(out), Counter()
    for _, targets in shuffled_rows(rows_of(out), 0, range(20 * 4)):
        tokens["=" in tokenizer.decode(targets.tolist())] += len(targets)
    assert tokens.total() == history[-1]["tokens"]
    assert tokens[True] / tokens.total() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("packing", ["false", "true"])
def test_conversations_are_mixed_by_their_answers_tokens(tmp_path, model_folder, packing):
    short = [{"messages": exchange(f"Say {i}", "7" * (1 + i % 3))} for i in range(60)]
    long = [{"messages": exchange(f"Go {i}", t[:70])} for i, t in enumerate(story_texts(90))]
    files = [write_jsonl(tmp_path / f"{i}.jsonl", rows) for i, rows in enumerate((short, long))]
    settings = ["data.weights=4,1", f"data.packing={packing}", "steps=1"]
    fine_tune(tmp_path / "run", model_folder, f"[{files[0]},{files[1]}]", *settings)
    tokenizer, tokens = load_tokenizer(model_folder), Counter()
    for row in shuffled_rows(rows_of(tmp_path / "run"), 0, range(2000)):
        trained = row[1][row[1] != IGNORE].tolist()
        tokens["7" in tokenizer.decode(trained)] += len(trained)
    assert tokens[True] / tokens.total() == pytest.approx(0.8, abs=0.01)


def test_each_corpus_has_a_validation_loss_and_val_loss_is_their_mix(mixed):
    last = mixed[1][-1]
    sums, tales = last["val_loss/sums.jsonl"], last["val_loss/tales.jsonl"]
    assert sums < tales
    assert last["val_loss"] == pytest.approx(0.8 * sums + 0.2 * tales)


def test_with_data_val_that_gives_val_loss(tmp_path, corpora):
    last = train(tmp_path, corpora, *MIX, "data.val=stories:val")[-1]
    sums, tales = last["val_loss/sums.jsonl"], last["val_loss/tales.jsonl"]
    assert abs(last["val_loss"] - tales) < abs(last["val_loss"] - sums) / 4  # it holds tales too


def test_it_resumes_bit_for_bit(mixed, corpora, tmp_path):
    out, history = mixed
    again = train(rewound(out, tmp_path / "run", 7), corpora, *MIX)
    assert repeatable(again) == repeatable(history)
    assert_close(weights(tmp_path / "run"), weights(out), 0)
    with pytest.raises(CompanionError, match=r"data\.weights was"):
        train(tmp_path / "run", corpora, *MIX, "data.weights=[0.5,0.5]")


def test_two_ranks_train_on_the_same_mix(mixed, corpora, tmp_path):
    two, one = train(tmp_path, corpora, *MIX, nproc=2), mixed[1]
    assert_close(losses(two), losses(one), 1e-5)
    for key in ("tokens", "val_loss", "val_loss/sums.jsonl", "val_loss/tales.jsonl"):
        assert two[-1][key] == pytest.approx(one[-1][key], abs=1e-5)


def test_what_one_corpus_holds_out_the_other_does_not_train_on(tmp_path, model_folder):
    """Each record of the small file is in the large one too."""
    rows = [{"messages": exchange(f"Say {i}", f"{i}")} for i in range(200)]
    large = write_jsonl(tmp_path / "large.jsonl", rows)
    for start in range(0, 60, 12):  # a file this small holds out one record that luck would not
        small = write_jsonl(tmp_path / "small.jsonl", rows[start : start + 12])
        out = tmp_path / f"run-{start}"
        fine_tune(out, model_folder, f"[{small},{large}]", "data.weights=1,1", "steps=1")
        mix = rows_of(out)
        trained, held = (
            {tuple(part.row(i)[0]) for part in parts for i in range(len(part))}
            for parts in (mix.corpora, mix.held_out.values())
        )
        assert held and not trained & held


def test_max_tokens_is_shared_so_that_every_corpus_is_read(tmp_path, corpora):
    train(tmp_path, corpora, "data.weights=1,3", "data.max_tokens=8000")
    packs = [Packed(Path(entry["packed"])) for entry in read_json(tmp_path / "data.json").values()]
    assert list(map(len, packs)) == pytest.approx([2000, 6000], rel=0.05)


def test_plan_and_health_take_a_mix(mixed, corpora):
    assert plan("tiny", *SMALL, f"data.train={corpora}", *MIX, probe=False)["steps"] == 20
    assert health(mixed[0]).as_dict()["step"] == 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.weights=[1]"], "1 numbers, and data.train names 2"),
        (["data.weights=[1,0]"], "greater than 0"),
        (["data.weights=[1,1]", "data.split=9,1"], "drop data.split"),
    ],
)
def test_weights_that_cannot_work_are_refused(corpora, settings, message):
    with pytest.raises(CompanionError, match=message):
        load_recipe("tiny", [f"data.train={corpora}", *settings])


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6), st.integers(1, 400))
def test_every_corpus_stays_within_a_few_rows_of_its_share_and_skips_none(shares, length):
    mix, turns = Mix(list(range(len(shares))), shares, {}), Counter()
    for place in range(length):
        corpus, turn = mix.turn(place)
        assert turn == turns[corpus]
        turns[corpus] += 1
    for corpus, share in enumerate(shares):
        assert abs(turns[corpus] - length * share / sum(shares)) <= len(shares)
