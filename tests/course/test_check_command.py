import json

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook, new_output

from companion.cli.lessons import check
from companion.course.checking import RESULT_KEY
from companion.errors import CompanionError

SCORES = "def my_scores(q, k):\n    return q @ k.mT / q.shape[-1] ** 0.5"


def write(path, *cells):
    cells = [new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    nbformat.write(new_notebook(cells=cells), path)
    return path


def results(capsys):
    report = json.loads(capsys.readouterr().out)
    return report, {r["exercise"].split(".")[1]: r for r in report["notebooks"][0]["exercises"]}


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


def test_a_dead_kernel_keeps_the_earlier_results(tmp_path, capsys):
    path = write(
        tmp_path / "lesson.ipynb",
        "from companion.course import check",
        'check("attention.scores", lambda q, k: q @ k.mT)',
        "import os; os._exit(1)",
        'check("attention.weights", print)',
    )
    check([path])
    out = capsys.readouterr().out
    assert "failed         attention.scores\n      Your scores are not divided by √d" in out
    assert "The kernel died" in out and out.endswith("0 passed, 2 failed, 2 not attempted\n")


@pytest.mark.slow
def test_an_endless_cell_is_interrupted_and_the_rest_goes_on(tmp_path, capsys, monkeypatch):
    def only_for_that_cell(client, cell):  # on a busy machine, the others may take any time
        return client.timeout if cell and "while True" in cell.source else None

    monkeypatch.setattr(NotebookClient, "_get_timeout", only_for_that_cell)
    path = write(
        tmp_path / "lesson.ipynb",
        "from companion.course import check",
        "import time\nwhile True: time.sleep(0.1)",
        'check("attention.weights", my_weights)',
        SCORES,
        'check("attention.scores", my_scores)',
    )
    check([path], as_json=True, timeout=5)
    _, found = results(capsys)
    assert "time limit" in found["weights"]["diagnosis"]
    assert found["scores"]["status"] == "passed"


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
