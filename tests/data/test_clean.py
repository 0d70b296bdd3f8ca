"""`companion data clean`, as a user runs it."""

import gzip
import inspect
import json
import os
import random
import signal
import subprocess
import sys
from dataclasses import asdict
from functools import partial

import pytest
from filelock import FileLock

from companion.cli.data import clean as command
from companion.data import cleaning
from companion.data.cleaning import Settings, steps
from companion.data.records import canonical
from companion.data.sources import Reader, Source
from tests.data.mock_hub import NAME, mock_hub
from tests.data.test_clean_steps import GOOD
from tests.data.test_streamed import COMPANION_WITH_SMALL_SHARDS
from tests.helpers import exchange, has_ended, running, story_texts, wait_until, write_jsonl

STORIES = story_texts(12)


def rows(path):
    with open(path, encoding="utf-8") as file:  # noqa: PTH123
        return [json.loads(line) for line in file]


def texts(path):
    return [row["text"] for row in rows(path)]


def write_texts(path, texts):
    return write_jsonl(path, [{"text": text} for text in texts])


def nonsense(count, words, seed=0):
    """Texts with one small vocabulary, and nothing else in common."""
    chance, vocabulary = random.Random(seed), " ".join(STORIES).split()
    return [" ".join(chance.choices(vocabulary, k=words)) for _ in range(count)]


@pytest.fixture
def clean(cli, tmp_path):
    def run(*arguments, out="clean.jsonl"):
        outcome = cli("data", "clean", *arguments, "--out", tmp_path / out, "--json")
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)

    return run


@pytest.fixture
def dirty(tmp_path):
    garbled = GOOD["french"].encode().decode("cp1252")
    dirt = [STORIES[0], STORIES[1].upper() + " Share this!", "OK", "spam and eggs " * 30, garbled]
    return write_texts(tmp_path / "dirty data.jsonl", STORIES + dirt)


def test_every_record_is_kept_or_rejected_with_its_reason(clean, dirty):
    before = dirty.read_bytes()
    report = clean(dirty)
    assert dirty.read_bytes() == before
    assert texts(report["out"]) == [*STORIES, GOOD["french"]]
    rejects = rows(report["rejects"])
    assert [(r["step"], r["number"], r.get("copy_of")) for r in rejects] == [
        ("exact", 13, 1),
        ("near", 14, 2),
        ("length", 15, None),
        ("repetition", 16, None),
    ]
    assert [r["text"] for r in rejects] == texts(dirty)[12:16]
    assert (report["read"], report["kept"], report["changed"]) == (17, 13, {"repair": 1})
    assert sum(report["removed"].values()) == 4
    assert report["examples"]["length"][0]["reason"] == rejects[2]["reason"]
    assert report["readability"]["flesch"]["records"] == 12
    assert texts(clean(report["out"], out="twice.jsonl")["out"]) == texts(report["out"])


def test_the_printed_report_is_safe_for_a_terminal(cli, tmp_path):
    source = write_texts(tmp_path / "a.jsonl", [STORIES[0], "\x1b[2J[red]"])
    outcome = cli("data", "clean", source, "--out", tmp_path / "b.jsonl")
    assert "Kept 1 of 2" in outcome.out and "record 2: too short" in outcome.out
    assert "\\x1b[2J[red]" in outcome.out and "\x1b" not in outcome.out


@pytest.mark.parametrize("out", ["result", "result/clean.jsonl"])
@pytest.mark.parametrize("name", ["result", "result/*", "result/**/*.jsonl"])
def test_training_reads_only_what_was_kept(clean, dirty, tmp_path, out, name):
    clean(dirty, out=out)
    read = Source([str(tmp_path / name)]).texts()
    assert [piece.text for piece in read] == [*STORIES, GOOD["french"]]


def test_a_second_run_changes_nothing_even_inside_its_input(clean, cli, dirty, tmp_path):
    first = clean(tmp_path)
    assert clean(tmp_path) == first and len(texts(first["out"])) == 13

    other = cli("data", "clean", dirty, "--min-length=50", "--out", first["out"])
    assert other.code == 2 and "already exists" in other.err
    (tmp_path / "clean.jsonl").unlink()
    assert len(rows(clean(dirty, "--without=exact,near")["rejects"])) == 2


def test_no_file_of_the_user_is_replaced(cli, dirty, tmp_path):
    mine = write_texts(tmp_path / "mine.jsonl", ["Something that I wrote."])
    before = dirty.read_bytes(), mine.read_bytes()
    for sources, out in [([dirty], dirty), ([dirty], mine), ([dirty, mine], mine)]:
        assert cli("data", "clean", *sources, "--out", out).code == 2
    assert (dirty.read_bytes(), mine.read_bytes()) == before


def test_a_slash_names_a_folder_and_a_tilde_is_home(cli, dirty, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    for out, folder in {"out.d/": "out.d", "~/x": "home/x"}.items():
        assert cli("data", "clean", dirty, f"--out={out}").code == 0
        assert len(texts(tmp_path / folder / "data.jsonl")) == 13
    outcome = cli("data", "clean", dirty, f"--out={dirty}/")
    assert outcome.code == 2 and "is not a folder" in outcome.err


def test_two_commands_cannot_write_one_file(cli, dirty, tmp_path):
    with FileLock(tmp_path / ".a.jsonl.cleaning" / "lock"):
        outcome = cli("data", "clean", dirty, "--out", tmp_path / "a.jsonl")
    assert outcome.code == 2 and "Another command" in outcome.err


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--without=neer", "Did you mean near?"),
        ("--script=arabik", "Did you mean arabic?"),
        ("--max-length=5", "nothing could be kept"),
        ("--similarity=80", "--similarity"),
        ("--workers=0", "--workers"),
        ("--script=han --without=script", "--script does nothing"),
        ("--similarity=0.9 --without=near", "--similarity does nothing"),
        ("--min-length=50 --without=near,length", "--min-length does nothing"),
    ],
)
def test_a_bad_option_is_named(cli, dirty, tmp_path, option, message):
    outcome = cli("data", "clean", dirty, *option.split(), "--out", tmp_path / "a.jsonl")
    assert outcome.code == 2 and message in outcome.err
    assert list(tmp_path.iterdir()) == [dirty]


def test_the_command_has_the_defaults_of_the_settings():
    options = inspect.signature(command).parameters
    for name, default in asdict(Settings()).items():
        assert default == () or options[name].default == default


def test_bad_data_leaves_no_output(cli, clean, dirty, tmp_path):
    dirty.write_bytes(dirty.read_bytes() + b'{"text": broken}\n')
    (tmp_path / "empty.txt").touch()
    for source, message in [(dirty, "line 18"), (tmp_path / "empty.txt", "no records")]:
        outcome = cli("data", "clean", source, "--out", tmp_path / "clean.jsonl")
        assert outcome.code == 2 and message in outcome.err
        assert not (tmp_path / "clean.jsonl").exists()
    assert "skipped 1 of 18" in clean(dirty, "--skip-bad")["warnings"][0]


def test_options_reach_their_steps(clean, tmp_path):
    lines = [GOOD["vowelled"], GOOD["arabic"], STORIES[0], GOOD["arabic"] + " هنا", GOOD["thai"]]
    source = write_texts(tmp_path / "a.jsonl", lines)
    options = ["--script=Arabic", "--remove-diacritics", "--normalize-arabic", "--scores"]
    report = clean(source, *options, "--similarity=1", "--max-records=4")
    first, *_ = kept = rows(report["out"])
    assert first["text"] == "ذهب الطالب الي المدرسه في الصباح الباكر." and "osman" in first
    assert (len(kept), report["read"], report["removed"]["script"]) == (3, 4, 1)
    assert clean(source, "--stem", out="stems")["changed"]["stem"] == 3


def test_conversations_and_pairs(clean, tmp_path):
    system, passage = {"role": "system", "content": STORIES[0]}, STORIES[1]
    chats = [
        [system, *exchange(f"{passage} Who lost it?", "The girl lost it.")],
        [system, *exchange(f"{passage} Where was it?", "Under the bench.")],
        exchange("Convert 45 kilometres to metres.", "45 kilometres are 45000 metres."),
        exchange("Convert 72 kilometres to metres.", "72 kilometres are 72000 metres."),
        exchange("Tell me a story.", STORIES[2]),
    ]
    pair = {"prompt": chats[4][:1], "chosen": STORIES[2], "rejected": "Café's closed."}
    good = [{"messages": chat} for chat in chats] + [pair, pair | {"rejected": STORIES[3]}]
    copies = [
        {"instruction": "tell me a story", "output": STORIES[2] + " End."},
        pair | {"rejected": "CafÃ©'s closed."},
    ]
    report = clean(write_jsonl(tmp_path / "a.jsonl", good + copies))
    assert [canonical(r) for r in Reader(Source([report["out"]]), chat=True)] == good
    assert [(r["step"], r["copy_of"]) for r in rows(report["rejects"])] == [
        ("near", 5),
        ("exact", 6),
    ]


@pytest.mark.parametrize("before", ["What is", f"{STORIES[0]} Now work out"], ids=["short", "long"])
def test_another_sum_is_no_copy(clean, tmp_path, before):
    sums = [f"{a} {sign} {b}" for a in (0, 1, -1, 1.5, 15) for sign in "+-*/" for b in (1, 11)]
    good = [{"prompt": f"{before} {s}?", "response": f"{eval(s):g}"} for s in sums]
    good += [{"prompt": f"{before} x {s} y.", "response": "I cannot."} for s in "+-*<>"]
    good += [{"prompt": f"{before} 0 - 1.", "chosen": c, "rejected": "2"} for c in ("-1", "1")]
    good += [{"text": f"Then x is {x} here."} for x in ("-15", "15", "1.5")]
    copy = {"prompt": f"{before.upper()} 0−1", "response": "-1."}
    report = clean(write_jsonl(tmp_path / "a.jsonl", [*good, copy]))
    assert report["kept"] == len(good)
    assert [row["copy_of"] for row in rows(report["rejects"])] == [sums.index("0 - 1") + 1]


def test_what_is_a_copy_and_what_is_not(clean, tmp_path):
    chinese = "这座小城靠着大海，每天清晨渔船回到港口，市场里很快就挤满了前来买鱼的人。"
    books, (edge,) = nonsense(2, 20_000), nonsense(1, 1100, seed=1)
    good = [chinese, GOOD["arabic"], GOOD["thai"], *books, edge, STORIES[0]]
    good += [f"{STORIES[0]} {STORIES[1][:150]}", "CORIOLANUS: Ay.", "CORIOLANUS: Away!"]
    copies = [
        chinese.replace("清晨", "早上"),
        GOOD["arabic"].replace("صباح", "يوم"),
        GOOD["thai"].replace("มาก", "จริง"),
        books[0][500:],
        edge[: len(edge) * 4 // 5],  # now short enough to be sketched both ways
    ]
    report = clean(write_texts(tmp_path / "a.jsonl", good + copies))
    assert texts(report["out"]) == good
    assert [row["copy_of"] for row in rows(report["rejects"])] == [1, 2, 3, 4, 6]


@pytest.mark.parametrize(
    ("content", "option", "count", "warning"),
    [
        ("\n".join(STORIES), "auto", 12, "one document on each line"),
        ("\n".join(STORIES), "none", 1, ""),
        ("\n\n".join(STORIES), "auto", 1, "--documents paragraph"),
        ("\n\n".join(STORIES), "paragraph", 12, ""),
        ("\n".join(STORIES).replace(" the ", "\nthe "), "auto", 1, "--documents line"),
        ("<|endoftext|>".join(["\n".join(STORIES[:6]), "\n".join(STORIES[6:])]), "auto", 2, ""),
    ],
    ids=["lines", "none", "blank lines", "paragraphs", "wrapped", "markers"],
)
def test_where_documents_end(clean, tmp_path, content, option, count, warning):
    source = tmp_path / "a.txt.gz"
    source.write_bytes(gzip.compress(content.encode("utf-16")))
    report = clean(source, "--documents", option)
    assert report["kept"] == count
    assert warning in "".join(report["warnings"]) and len(report["warnings"]) == bool(warning)


def test_each_file_of_a_folder_stays_one_document(clean, tmp_path):
    articles = ["\n".join(STORIES[:6]), "\n".join(STORIES[6:])]
    for i, article in enumerate(articles):
        (tmp_path / f"{i}.txt").write_text(article, encoding="utf-8")
    report = clean(tmp_path)
    assert texts(report["out"]) == articles
    (warning,) = report["warnings"]
    assert warning.startswith("2 of the files") and "--documents line" in warning


def test_a_document_that_arrives_in_pieces_loses_nothing(clean, tmp_path, monkeypatch):
    (book,), source = nonsense(1, 30_000), tmp_path / "book.txt"
    source.write_text(book, encoding="utf-8")
    assert texts(clean(source, "--without=near")["out"]) == [book]
    monkeypatch.setattr(cleaning, "MOST_CHARACTERS", 50_000)
    report = clean(source, out="cut.jsonl")
    assert "".join(texts(report["out"])) == book and report["kept"] > 1
    assert "became several" in report["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["arabic/pud_sentences.txt", "chinese/cmrc2018_wikipedia.txt"])
def test_copies_planted_in_real_text(clean, real_data, tmp_path, name):
    chance, source = random.Random(0), tmp_path / "a.txt"
    lines = (real_data / name).read_text(encoding="utf-8").splitlines()[:400]
    copies = [list(line) for line in lines[::4]]
    for copy in copies:
        for i in chance.sample(range(len(copy)), max(1, len(copy) // 50)):
            copy[i] = chance.choice(lines[0])
    source.write_text("\n".join(lines + ["".join(copy) for copy in copies]), encoding="utf-8")
    numbers = [row["number"] for row in rows(clean(source)["rejects"])]
    assert sum(number > 400 for number in numbers) >= 95
    assert sum(number <= 400 for number in numbers) < 4


@pytest.mark.slow
def test_any_number_of_workers_gives_the_same_files(clean, dirty, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "BATCH_CHARACTERS", 500)
    one, two = (clean(dirty, dirty, f"--workers={n}", out=f"by {n}") for n in (1, 2))
    for name in ("out", "rejects", "report"):
        with open(one[name], "rb") as ours, open(two[name], "rb") as theirs:  # noqa: PTH123
            assert ours.read() == theirs.read()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
@pytest.mark.parametrize("how", ["kill", "ctrl-c"])
def test_an_interrupted_command_leaves_no_worker_and_no_output(clean, tmp_path, how):
    corpus, out = nonsense(600, 400), tmp_path / "clean.jsonl"
    source, draft = tmp_path / "a.jsonl", tmp_path / ".clean.jsonl.cleaning/partial/data.jsonl"
    write_texts(source, corpus * 20)
    arguments = ["data", "clean", str(source), "--workers=2", "--without=near", f"--out={out}"]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job does not
    with running(arguments, start_new_session=True, preexec_fn=heed_ctrl_c) as process:
        wait_until(lambda: draft.exists() and draft.stat().st_size)
        children = process.children(recursive=True)
        process.kill() if how == "kill" else os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == (-signal.SIGKILL if how == "kill" else 130)
        assert len(children) >= 2
        wait_until(lambda: all(map(has_ended, children)))
        assert "Traceback" not in process.stderr.read() and not out.exists()
    assert texts(clean(source, "--max-records=20")["out"]) == corpus[:20]
    assert not draft.parent.exists()


@pytest.mark.slow
def test_a_hub_data_set(dirty, tmp_path):
    arguments = ["data", "clean", NAME, "--out", tmp_path / "clean"]
    with mock_hub({"train.jsonl": dirty.read_bytes()}) as hub:
        environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
        program = [sys.executable, "-c", COMPANION_WITH_SMALL_SHARDS, *arguments]
        subprocess.run(program, env=environment, check=True)
    assert texts(tmp_path / "clean/data.jsonl") == [*STORIES, GOOD["french"]]
