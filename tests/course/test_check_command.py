"""`companion check`, with real processes."""

import csv
import json
import os
import signal
import subprocess
import sys

import nbformat
import psutil
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from companion.cli.lessons import check
from companion.course.book import lesson
from companion.course.checking import RESULT_KEY
from companion.course.grading import exercises_by_lesson, running
from companion.errors import CompanionError
from companion.processes import is_alive
from tests.course.student import NOTEBOOKS, solved
from tests.helpers import wait_until

IMPORTS = "import torch\nfrom companion import course"
SCORES = "def my_scores(q, k):\n    return q @ k.mT / q.shape[-1] ** 0.5"
CHECK_SCORES = 'scores = course.check("attention.scores", my_scores)'
CHECK_WEIGHTS = 'weights = course.check("attention.weights", my_weights)'


def write(path, *cells):
    cells = [new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(new_notebook(cells=cells), path)
    return path


def results(capsys):
    report = json.loads(capsys.readouterr().out)
    return report, {r["exercise"].split(".")[1]: r for r in report["notebooks"][0]["exercises"]}


@pytest.fixture
def marks(tmp_path, capsys):
    def mark(*cells, **options):
        check([write(tmp_path / "lesson.ipynb", IMPORTS, *cells)], as_json=True, **options)
        return results(capsys)[1]

    return mark


def test_each_exercise_is_reported_and_neither_solutions_nor_saved_outputs_count(tmp_path, capsys):
    old_pass = {RESULT_KEY: {"exercise": "attention.scores", "status": "passed", "diagnosis": ""}}
    path = write(
        tmp_path / "my lesson.ipynb",
        "import torch\nfrom companion import course",
        "def my_scores(q, k):\n    raise NotImplementedError",
        new_code_cell(SCORES, metadata={"tags": ["solution"]}),
        new_code_cell(
            'scores = course.check("attention.scores", my_scores)',
            outputs=[new_output("display_data", {"text/plain": "Passed"}, metadata=old_pass)],
        ),
        "def my_weights(s) oops",
        'weights = course.check("attention.weights", my_weights)',
        "def my_attend(q, k, v):\n    return weights(scores(q, k)) @ v",
        'attend = course.check("attention.attend", my_attend)',
        "open('ran too far', 'w')",
    )
    before = path.read_bytes()
    check([path], as_json=True)
    report, found = results(capsys)
    assert {name: result["status"] for name, result in found.items()} == {
        "scores": "not attempted",
        "weights": "failed",
        "attend": "passed",
        "layer": "not attempted",
    }
    assert "SyntaxError" in found["weights"]["diagnosis"]
    assert (report["passed"], report["failed"], report["not_attempted"]) == (1, 1, 2)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "cells",
    [
        [SCORES, CHECK_SCORES, 'course.check("attention.scores", lambda q, k: q)'],
        [SCORES, CHECK_SCORES, 'course.check("attention.scores", undefined)'],
        [SCORES, CHECK_SCORES, 'course.check("attention.scores", f oops)'],
        [SCORES, CHECK_SCORES, 'course.check("atention.scores", my_scores)'],
        [SCORES, "def my_scores(q, k) oops", CHECK_SCORES],
        [f"# as in check_solution(name, solution_scores)\n{SCORES}", CHECK_SCORES],
        [f"{SCORES}\n'course.check_solution(name, solution_scores)'", CHECK_SCORES],
        [f"{SCORES}\ncourse.check_solution('attention.scores', my_scores)", CHECK_SCORES],
        [SCORES, "print(course.check(\n  answer=my_scores, name='attention.scores'))"],
        [f"%%time\n{SCORES}", "!exit 1\n%matplotlib inline", f"%time {CHECK_SCORES}"],
        [f"%%writefile mine.py\n{SCORES}", "from mine import *", CHECK_SCORES],
        [f"%%writefile mine.py\n{SCORES}", "%run mine.py", CHECK_SCORES],
        ["from __future__ import annotations", SCORES.replace("k):", "k: Later):"), CHECK_SCORES],
    ],
    ids=lambda cells: " | ".join(cells).replace(SCORES, "RIGHT").replace(CHECK_SCORES, "CHECK"),
)
def test_a_right_answer_passes_whatever_stands_around_it(marks, cells):
    assert marks(*cells)["scores"]["status"] == "passed"


def test_a_check_in_a_comment_or_a_string_is_none(marks):
    found = marks(SCORES, CHECK_SCORES, f"# {CHECK_WEIGHTS}", f"'''\n{CHECK_WEIGHTS}\n'''")
    assert found["weights"]["status"] == "not attempted"


@pytest.mark.parametrize(
    "answer",
    [
        "solution_scores",
        "lambda q, k: solution_scores(q, k)",
        "scores",
        "lambda q, k: scores(q, k)",
        "functools.partial(scores)",
        "torch.enable_grad()(scores)",
        "course.my_llama().attention_scores",
    ],
)
def test_the_courses_own_code_earns_nothing(marks, answer):
    untagged = SCORES.replace("my_", "solution_")
    found = marks(
        "import functools\ndef my_scores(q, k):\n    raise NotImplementedError",
        CHECK_SCORES,
        f'{untagged}\ncourse.check_solution("attention.scores", solution_scores)',
        f'course.check("attention.scores", {answer})',
    )
    assert found["scores"]["status"] != "passed"


def test_another_lessons_fallback_earns_nothing(marks):
    found = marks(
        'course.check("project_model.mlp", course.my_llama().SwiGLU)',
        'course.check("project_model.norm", course.check("rmsnorm.layer", None))',
    )
    assert found["mlp"]["status"] == found["norm"]["status"] == "not attempted"


def test_a_project_with_a_syntax_error_has_failed_and_is_told_why(marks):
    found = marks(
        "class RMSNorm oops", 'course.check("project_model.norm", globals().get("RMSNorm"))'
    )
    assert found["norm"]["status"] == "failed"
    assert found["norm"]["diagnosis"].startswith("Cell 2 raised SyntaxError")


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("import os\nmy_weights = os._exit(3)", "crashed Python (exit status 3)"),
        ("import ctypes\nmy_weights = ctypes.string_at(0)", "crashed Python (Segmentation fault"),
        ("import os\ndef my_weights(s):\n    os._exit(0)", "crashed Python (exit status 0)"),
        ("import sys\ndef my_weights(s):\n    sys.exit()", "raised SystemExit"),
        ("my_weights = input()", "raised EOFError"),
        ("def my_weights(s):\n    raise ValueError('x' * 10**7)", "ValueError: xxx"),
        ("import time\nmy_weights = [b'x' * 2**30, time.sleep(600)]", "more than 1 GB of memory"),
    ],
)
def test_a_cell_that_goes_wrong_costs_only_its_own_exercise(marks, monkeypatch, cell, reason):
    monkeypatch.setattr(running, "MOST_MEMORY", 2**30)
    found = marks(cell, CHECK_WEIGHTS, SCORES, CHECK_SCORES)
    assert found["weights"]["status"] == "failed" and reason in found["weights"]["diagnosis"]
    assert len(found["weights"]["diagnosis"]) < 10_000
    assert found["scores"]["status"] == "passed"


@pytest.fixture
def late_once_it_exists(tmp_path, monkeypatch):
    """The time limit passes when a cell makes this file, however busy the machine is."""
    file, now = tmp_path / "time is up", [0.0]

    def monotonic():
        if file.exists():
            now[0] += 1000
            file.unlink()
        return now[0]

    monkeypatch.setattr(running, "monotonic", monotonic)
    return file


def test_an_endless_cell_is_ended_with_what_it_started(marks, tmp_path, late_once_it_exists):
    endless = f"""\
import pathlib, subprocess, sys, time
if True:
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(child.pid))
    while True:
        try:
            my_weights = [print("on") for _ in range(10**5)]
            pathlib.Path({str(late_once_it_exists)!r}).touch()
            time.sleep(600)
        except BaseException:
            pass
"""
    found = marks(endless, CHECK_WEIGHTS, SCORES, CHECK_SCORES)
    assert found["weights"]["diagnosis"] == "Cell 2 ran past the time limit of 60 s."
    assert found["scores"]["status"] == "passed"
    wait_until(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_a_notebook_that_keeps_crashing_is_given_up(marks):
    crash = 'course.check("attention.weights", os._exit(1))'
    found = marks(
        "import os", SCORES, CHECK_SCORES, *[crash] * 3, 'course.check("attention.attend", f)'
    )
    assert found["scores"]["status"] == "passed"
    assert found["attend"]["diagnosis"].startswith("The check never ran. Cell 5 crashed Python")


def test_code_too_deep_to_hand_over_costs_only_its_own_notebook(tmp_path, capsys):
    write(tmp_path / "ada.ipynb", "def my_scores(): return " + "1 + " * 400 + "1", CHECK_SCORES)
    write(tmp_path / "bob.ipynb", IMPORTS, SCORES, CHECK_SCORES)
    check([tmp_path], as_json=True)
    ada, bob = json.loads(capsys.readouterr().out)["notebooks"]
    assert ada["problem"] and bob["exercises"][0]["status"] == "passed"


def test_neighbouring_files_are_read_and_nothing_is_left_beside_them(marks, tmp_path):
    (tmp_path / "helper.py").write_text("def divide(x, by):\n    return x / by")
    (tmp_path / "power.txt").write_text("0.5")
    found = marks(
        "from helper import divide\nPOWER = float(open('power.txt').read())",
        "def my_scores(q, k):\n    open('power.txt', 'w'), open('log', 'w')\n"
        "    return divide(q @ k.mT, q.shape[-1] ** POWER)",
        CHECK_SCORES,
    )
    assert found["scores"]["status"] == "passed"
    assert {path.name for path in tmp_path.iterdir()} == {"helper.py", "power.txt", "lesson.ipynb"}
    assert (tmp_path / "power.txt").read_text() == "0.5"


def test_a_later_lesson_gets_that_students_earlier_parts_and_nobody_elses(tmp_path, capsys):
    own = "def my_scores(q, k, extra=0):\n    return q @ k.mT / q.shape[-1] ** 0.5"
    later = (
        IMPORTS,
        "mine = course.my_llama()\nattention_scores = mine.attention_scores",
        "def my_silu(x):\n    attention_scores(torch.eye(2), torch.eye(2), extra=1)\n"
        "    return x * x.sigmoid()",
        'course.check("swiglu.silu", my_silu)',
    )
    write(tmp_path / "ada" / "z.ipynb", IMPORTS, own, CHECK_SCORES)
    for student in ("ada", "bob"):
        write(tmp_path / student / "a.ipynb", *later)
    check([tmp_path], as_json=True)
    notebooks = json.loads(capsys.readouterr().out)["notebooks"]
    silu = {n["student"]: n["exercises"][0]["status"] for n in notebooks if "a.ip" in n["path"]}
    assert silu == {"ada": "passed", "bob": "failed"}


def test_a_class_becomes_a_table(tmp_path):
    """Through the real command, in a folder whose `random.py` must not be taken for Python's."""
    folder = tmp_path / "class"
    right, wrong = (IMPORTS, SCORES, CHECK_SCORES), (IMPORTS, "my_scores = max", CHECK_SCORES)
    write(folder / "Zoë 李" / "notebooks" / "2-build" / "attention.ipynb", *right)
    write(folder / "Zoë 李" / "attention (1).ipynb", *wrong)
    write(folder / "=1+1" / "attention.ipynb", *wrong)
    write(folder / "=1+1" / ".ipynb_checkpoints" / "attention-checkpoint.ipynb", *right)
    cut = write(folder / "cut" / "attention.ipynb", *right)
    cut.write_bytes(cut.read_bytes()[:200])
    (folder / "absent").mkdir()
    (folder / "absent" / "work.zip").touch()
    (folder / "random.py").write_text("raise SystemExit(1)")

    command = [sys.executable, "-P", "-m", "companion", "check", ".", "--csv", "../marks.csv"]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "work.zip is not marked" in done.stderr
    assert "Zoë 李: 1 passed, 0 failed, 3 not attempted, 0 missing\n" in done.stdout
    assert (tmp_path / "marks.csv").read_bytes().startswith(b"\xef\xbb\xbfstudent,")
    with (tmp_path / "marks.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["student"]: row for row in csv.DictReader(file)}
    assert [(name, row["attention.scores"], row["passed"]) for name, row in rows.items()] == [
        ("'=1+1", "failed", "0"),
        ("absent", "missing", "0"),
        ("cut", "missing", "0"),
        ("Zoë 李", "passed", "1"),
        ("(all students)", "1", "1"),
    ]
    assert "Cannot read cut/attention.ipynb" in rows["cut"]["notes"].replace(os.sep, "/")
    assert "The best of 2 copies" in rows["Zoë 李"]["notes"]


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
def test_ctrl_c_ends_the_marking_and_its_notebooks(tmp_path):
    pid = tmp_path / "pid"
    stuck = f"my_scores = Path({str(pid)!r}).write_text(str(os.getpid())), time.sleep(600)"
    path = write(
        tmp_path / "a.ipynb",
        IMPORTS,
        "import os, time\nfrom pathlib import Path",
        stuck,
        CHECK_SCORES,
    )
    with psutil.Popen(
        [sys.executable, "-m", "companion", "check", path, "--timeout=600"]
    ) as marker:
        wait_until(lambda: pid.exists() and pid.read_text())
        marker.send_signal(signal.SIGINT)
        assert marker.wait() == 130
    assert not is_alive(int(pid.read_text()))


@pytest.mark.slow
def test_every_lesson_with_its_solutions_typed_in_gets_full_marks(tmp_path, capsys):
    for path in NOTEBOOKS.glob("*/*.ipynb"):
        lesson.write(tmp_path / path.name, solved(path))
    check([tmp_path], as_json=True, timeout=600)
    report = json.loads(capsys.readouterr().out)
    found = [each for notebook in report["notebooks"] for each in notebook["exercises"]]
    assert [each for each in found if each["status"] != "passed"] == []
    expected = [name for names in exercises_by_lesson().values() for name in names]
    assert {each["exercise"] for each in found} >= set(expected)


def test_bad_input_is_refused_before_anything_runs(tmp_path):
    (tmp_path / "text.ipynb").write_text("not a notebook")
    for path, phrase in {
        tmp_path / "absent.ipynb": "is not a file",
        tmp_path / "text.ipynb": "Cannot read",
        write(tmp_path / "empty.ipynb", "1 + 1"): "has no exercises",
        write(tmp_path / "typo.ipynb", 'check("atention.scores", f)'): "Did you mean attention",
    }.items():
        with pytest.raises(CompanionError, match=phrase):
            check([path])


def test_the_table_is_refused_before_anything_runs_unless_it_is_safe_to_write(tmp_path):
    ran = tmp_path / "ran"
    path = write(
        tmp_path / "a.ipynb", IMPORTS, f"my_scores = open({str(ran)!r}, 'w')", CHECK_SCORES
    )
    (tmp_path / "roster.csv").write_text("student,email\n")
    for table in (path, tmp_path / "roster.csv", tmp_path, tmp_path / "no folder" / "marks.csv"):
        with pytest.raises(CompanionError, match="Name another file"):
            check([path], csv=table)
    assert not ran.exists() and (tmp_path / "roster.csv").read_text() == "student,email\n"

    table = tmp_path / "marks.csv"
    check([path], csv=table)
    check([path], csv=table)  # its own table may be replaced
    table.write_bytes(table.read_bytes().replace(b",notes", b",essay,notes"))
    with pytest.raises(CompanionError, match="Name another file"):
        check([path], csv=table)
