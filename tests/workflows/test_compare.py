import json
import math
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from companion import CompanionError, Run
from companion.files import read_json, write_json
from companion.run import RunFolder
from companion.workflows.compare import compare
from tests.helpers import fine_tune, metrics, story_texts, train, write_jsonl

SVG = "{http://www.w3.org/2000/svg}"
VALIDATED = ["eval_every=3", "eval_batches=100"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("sweep")
    for lr in (0.0001, 0.003, 0.01):
        for seed in (0, 1):
            train(folder / f"{lr}-{seed}", text_file, *VALIDATED, f"lr={lr}", f"seed={seed}")
    return folder


def copied(sweep, name, target, val_loss=None):
    shutil.copytree(sweep / name, target)
    if val_loss is not None:
        *earlier, last = metrics(target)
        write_jsonl(target / "metrics.jsonl", [*earlier, last | {"val_loss": val_loss}])
    return target


def groups(*runs):
    return [table["groups"] for table in compare(*runs).as_dict()["tables"]]


def test_three_rates_on_two_seeds_in_one_command_and_one_picture(cli, sweep, tmp_path):
    outcome = cli("compare", sweep, "--json", "--out", tmp_path / "curves.svg")
    report = json.loads(outcome.out)
    [table] = report["tables"]
    assert [group["settings"] for group in table["groups"]] == [
        {"lr": lr} for lr in (0.01, 0.003, 0.0001)
    ]
    for group in table["groups"]:
        a, b = (metrics(sweep / name)[-1]["val_loss"] for name in group["runs"])
        assert (group["mean"], group["spread"]) == pytest.approx(((a + b) / 2, abs(a - b)))
    assert table["groups"][0]["verdict"] == "best"
    first = report["runs"][0]
    on_disk = sum(file.stat().st_size for file in Path(first["path"]).rglob("*") if file.is_file())
    assert (first["state"], first["bytes"]) == ("finished", on_disk)

    lines = list(ElementTree.parse(tmp_path / "curves.svg").iter(f"{SVG}polyline"))
    assert (len(lines), len({line.get("stroke") for line in lines})) == (6, 3)
    ends = [float(line.get("points").rpartition(",")[2]) for line in lines]
    assert max(ends[:2]) < min(ends[4:])  # the worst is drawn first, and ends nearer the top
    assert "lr=0.01" in cli("compare", *sweep.iterdir()).out


@pytest.mark.parametrize(
    ("other", "verdicts"),
    [
        ((3.1, 3.2), ["tie", "tie"]),
        ((3.35, 3.45), ["best", "+0.3000"]),
        ((3.1, 3.9), ["tie", "tie"]),
    ],
)
def test_a_gap_inside_either_spread_is_a_tie(sweep, tmp_path, other, verdicts):
    names = ["0.01-0", "0.01-1", "0.003-0", "0.003-1"]
    for name, loss in zip(names, (3.0, 3.2, *other), strict=True):
        copied(sweep, name, tmp_path / name, loss)
    assert [group["verdict"] for group in groups(tmp_path)[0]] == verdicts


def test_a_copy_of_a_run_is_not_a_second_seed(sweep, tmp_path):
    runs = [Run(sweep / "0.01-0"), copied(sweep, "0.01-0", tmp_path / "copy"), sweep / "0.003-0"]
    assert [(g["seeds"], g["spread"]) for g in groups(runs)[0]] == [(1, None), (1, None)]
    assert "may be luck" in repr(compare(runs))


@pytest.mark.parametrize("state", ["stopped", "failed", "running"])
def test_a_run_that_did_not_finish_counts_in_no_mean(sweep, tmp_path, state):
    RunFolder(copied(sweep, "0.01-1", tmp_path / "cut", 99.0)).write_status(state=state)
    with (tmp_path / "cut" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    report = compare(sweep / "0.01-0", tmp_path / "cut").as_dict()
    [group] = report["tables"][0]["groups"]
    assert group["mean"] == metrics(sweep / "0.01-0")[-1]["val_loss"]
    assert report["runs"][1]["state"] == state.replace("running", "killed")


def test_runs_with_nothing_to_show_are_still_listed(cli, sweep, tmp_path, text_file):
    RunFolder(copied(sweep, "0.01-0", tmp_path / "newer")).write_status(format_version=99)
    (copied(sweep, "0.01-0", tmp_path / "garbled") / "metrics.jsonl").write_text("[1]\n")
    (copied(sweep, "0.01-0", tmp_path / "no step") / "metrics.jsonl").unlink()
    (tmp_path / "early").mkdir()
    RunFolder(tmp_path / "early").write_status(state="failed")
    train(tmp_path / "unvalidated", text_file, "steps=1")
    outcome = cli("compare", tmp_path, "--out", tmp_path / "a.svg")
    assert outcome.code == 0
    for told in ("Update companion", "garbled could not be read", "early ", "are not ranked"):
        assert told in outcome.out


@pytest.mark.parametrize("change", ["data", "content", "objective", "val is most of train"])
def test_losses_that_measure_different_things_are_not_ranked(tmp_path, chat_file, change):
    mine, texts = tmp_path / "mine.jsonl", [{"text": text} for text in story_texts(60)]
    other = write_jsonl(tmp_path / "other.jsonl", texts[30:])
    first, second = {
        "data": ([mine], [other]),
        "content": ([mine], [mine]),
        "objective": ([chat_file], [chat_file, "objective=sft"]),
        "val is most of train": ([mine, f"data.val={mine}2"], [other, f"data.val={mine}2"]),
    }[change]
    write_jsonl(Path(f"{mine}2"), texts[:29])
    write_jsonl(mine, texts[:30])
    train(tmp_path / "a", *first, *VALIDATED, "steps=1")
    write_jsonl(mine, texts[:40])
    train(tmp_path / "b", *second, *VALIDATED, "steps=1")
    [[a], [b]] = groups(tmp_path)
    assert a["verdict"] is b["verdict"] is None
    assert a["settings"] != b["settings"]
    assert "cannot be compared" in repr(compare(tmp_path))


def test_bits_per_byte_are_those_of_eval_and_outlive_the_cache(cli, tmp_path, text_file):
    val = write_jsonl(tmp_path / "val.jsonl", [{"text": text} for text in story_texts(100)[60:]])
    kinds = {"bpe": ["model.vocab_size=600"], "char": [], "sentencepiece": ["model.vocab_size=450"]}
    for kind, more in kinds.items():
        settings = [f"data.val={val}", f"tokenizer_kind={kind}", "eval_every=6", *more]
        train(tmp_path / kind, text_file, *settings, "eval_batches=1000")

    def bits():
        return {
            r["name"]: r["final"].get("bits_per_byte") for r in compare(tmp_path).as_dict()["runs"]
        }

    def evaluated(kind):
        return json.loads(cli("eval", tmp_path / kind, "--text", val, "--json").out)

    judged = {kind: evaluated(kind)["bits_per_byte"] for kind in kinds}
    assert bits() == pytest.approx(judged, rel=0.005)
    ranked = [group["runs"][0] for group in groups(tmp_path)[0]]
    assert ranked == sorted(judged, key=judged.get)

    for kind in kinds:  # as an earlier release wrote it
        env = read_json(tmp_path / kind / "env.json")
        write_json(tmp_path / kind / "env.json", env | {"val_bytes_per_token": None})
    assert bits() == pytest.approx(judged, rel=0.005)

    assert cli("cache", "--clear", val).code == 0
    assert len(groups(tmp_path)) == 3
    assert "has left the cache" in repr(compare(tmp_path))
    write_json(tmp_path / "char" / "env.json", env | {"val_bytes_per_token": 2})
    assert bits()["char"] == metrics(tmp_path / "char")[-1]["val_loss"] / math.log(2) / 2


def test_bits_per_byte_count_only_the_answers_that_were_validated(tmp_path):
    rows = [{"prompt": f"Is it {i}?", "response": "Yes it is so"} for i in range(60)]
    data = write_jsonl(tmp_path / "chats.jsonl", rows)
    for kind in ("bpe", "char"):
        train(tmp_path / kind, data, "objective=sft", f"tokenizer_kind={kind}", *VALIDATED)
    for recorded in (True, False):
        if not recorded:
            write_json(tmp_path / "char" / "env.json", {})
        final = compare(tmp_path).as_dict()["runs"][1]["final"]
        # A character a token, and then the end of the turn, which is no text.
        assert final["bits_per_byte"] == pytest.approx(final["val_loss"] * 13 / 12 / math.log(2))


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_a_stored_run_gets_its_tokens_and_its_time(tmp_path, version):
    run = shutil.copytree(Path(__file__).parents[1] / "formats" / version / "run", tmp_path / "run")
    comparison = compare(run, by="time")
    final = comparison.as_dict()["runs"][0]["final"]
    seconds = sum(4 * 16 / record["tokens_per_s"] for record in metrics(run)[1:])
    assert (final["tokens"], final["seconds"]) == pytest.approx((4 * 4 * 16, seconds))
    assert "<polyline" in comparison._repr_html_()


def test_a_runs_name_stays_text(sweep, tmp_path):
    comparison = compare(copied(sweep, "0.01-0", tmp_path / "<b>$a$&\x1b[2J"))
    comparison.save(tmp_path / "a.svg")
    page = ElementTree.fromstring(comparison._repr_html_())
    for tree in (page, ElementTree.parse(tmp_path / "a.svg").getroot()):
        assert "<b>$a$&\ufffd[2J" in "".join(tree.itertext())
    assert "\x1b" not in repr(comparison)


def test_mistakes_are_named_and_no_other_file_is_replaced(cli, sweep, tmp_path):
    (tmp_path / "mine.svg").write_text("<svg/>")
    for arguments, message in [
        ([tmp_path], "There is no run in"),
        ([tmp_path / "typo"], "There is no folder"),
        ([sweep, "--out", tmp_path / "a.png"], "a.svg"),
        ([sweep, "--out", tmp_path / "mine.svg"], "holds something else"),
    ]:
        outcome = cli("compare", *arguments)
        assert (outcome.code, message in outcome.err) == (2, True)
    assert (tmp_path / "mine.svg").read_text() == "<svg/>"
    for by in ("tokens", "time"):
        assert cli("compare", sweep, "--by", by, "--out", tmp_path / "a.svg").code == 0
    with pytest.raises(CompanionError, match="Did you mean tokens"):
        compare(sweep, by="token")


def test_dpo_is_ranked_only_at_one_beta(tmp_path, model_folder, pair_file):
    for name, change in {"a": "lr=0.001", "b": "lr=0.01", "c": "dpo.beta=0.5"}.items():
        fine_tune(tmp_path / name, model_folder, pair_file, "objective=dpo", change, *VALIDATED)
    assert [len(table) for table in groups(tmp_path)] == [2, 1]


def test_grpo_is_ranked_by_the_highest_reward(tmp_path, model_folder, chat_file, reward_file):
    settings = ["objective=grpo", f"grpo.reward={reward_file}:spaces", "grpo.max_new_tokens=4"]
    for lr in (0.001, 0.01):
        run = tmp_path / str(lr)
        *earlier, last = fine_tune(
            run, model_folder, chat_file, *settings, "steps=1", f"lr={lr}", *VALIDATED
        )
        assert "val_reward" in last
        write_jsonl(run / "metrics.jsonl", [*earlier, last | {"val_reward": lr}])
    assert [group["mean"] for group in groups(tmp_path)[0]] == [0.01, 0.001]


def test_two_mixes_show_each_corpus_but_are_not_ranked(tmp_path, text_file, chat_file):
    for weights in ("0.8,0.2", "0.2,0.8"):
        corpora = f"[{text_file},{chat_file}]"
        train(tmp_path / weights, corpora, f"data.weights=[{weights}]", "steps=1", *VALIDATED)
    assert [len(table) for table in groups(tmp_path)] == [1, 1]
    assert "val_loss/stories.txt" in repr(compare(tmp_path))
