"""What marking works out before it runs anything: which statements, and whose notebooks."""

import ast
import random
from contextlib import suppress

import pytest
from nbformat.v4 import new_code_cell

from companion.course.book import lesson
from companion.course.grading import read_notebook
from companion.course.grading.classes import _as_text, find_students
from tests.course.student import NOTEBOOKS, solved
from tests.course.test_check_command import write

CHECK = 'check("attention.scores", answer)'


def kept(tmp_path, *cells):
    steps = read_notebook(write(tmp_path / "lesson.ipynb", *cells)).steps
    return [ast.unparse(step.statement.node) for step in steps.values()]


def seen_by_the_check(statements):
    seen = []
    variables = {"check": lambda name, answer: seen.append(repr(answer()))}
    for statement in statements:
        with suppress(Exception):
            exec(statement, variables)
    return seen


STATEMENTS = [
    "{a} = [{n}]",
    "{a} = [{n}, len({b})]",
    "{a} += [{n}]",
    "{a}.append({n})",
    "{a}[0] = {n}",
    "del {a}[0]",
    "last = {a}.pop()",
    "alias = {a}\nalias.append({n})",
    "for i in range(2):\n    {a}.append(i)",
    "if len({b}) > 2:\n    {a} = [{n}]",
    "def grow():\n    {a}.append({n})",
    "def grow():\n    global {a}\n    {a} = [{n}]",
    "def fill(given):\n    given.append({n})\nfill({a})",
    "grow()",
    "def twice():\n    grow()\n    grow()\ntwice()",
    "def helper():\n    return sum({a})",
    "def answer():\n    return helper(), {a}",
    "answer = lambda kept=len({a}): (kept, {b})",
    "def answer():\n    return globals().get('{a}')",
    "class Box:\n    value = len({a})\nanswer = lambda: Box.value\nBox.value += {n}",
    CHECK,
]


def test_the_slice_shows_the_checks_what_the_whole_notebook_would(tmp_path):
    rng, n_whole, n_kept = random.Random(0), 0, 0
    for _ in range(150):
        cells = ["x, y, z = [0], [1], [2]", "def helper(): pass", "def answer(): return x"]
        cells += ["def grow(): pass"]
        for n in range(15):
            a, b = rng.choices("xyz", k=2)
            cells.append(rng.choice(STATEMENTS).format(a=a, b=b, n=n))
        whole = [ast.unparse(node) for node in ast.parse("\n".join([*cells, CHECK])).body]
        some = kept(tmp_path, *cells, CHECK)
        assert seen_by_the_check(some) == seen_by_the_check(whole), "\n".join(cells)
        n_whole, n_kept = n_whole + len(whole), n_kept + len(some)
    assert n_kept < 0.8 * n_whole


def test_what_only_uses_an_answer_or_draws_is_not_run(tmp_path):
    needed = ["import torch", "torch.manual_seed(0)", "EPS = 1e-05", "TABLE = [1]"]
    needed += ["def answer(x):\n    return (torch, EPS, TABLE, x)", CHECK.replace('"', "'")]
    others = "x = train()\ntorch.save(x)\nprint(TABLE)\ntry_out(answer, EPS)\nanswer(x)"
    drawing = new_code_cell("draw(TABLE)", metadata={"tags": ["hide-input"]})
    assert kept(tmp_path, *needed[:-1], others, drawing, CHECK, "TABLE.clear()") == needed


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*/*.ipynb")), ids=lambda path: path.stem)
def test_a_lesson_is_marked_without_its_experiments(path, tmp_path):
    """Untouched or solved, it needs only imports, definitions, settings and what it gives."""
    for notebook in (lesson.read(path), solved(path)):
        lesson.write(tmp_path / path.name, notebook)
        for step in read_notebook(tmp_path / path.name).steps.values():
            node, tags = step.statement.node, notebook.cells[step.cell - 1].metadata.get("tags", [])
            is_setting = ast.unparse(node).startswith(("torch.manual_seed", "torch.set_"))
            assert (
                isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)
                or is_setting
                or {"exercise", "check", "given"} & set(tags)
            ), f"Marking would run: {ast.unparse(node)}"


@pytest.mark.parametrize(
    "owners",
    [
        {
            "ada/attention.ipynb": "ada",
            "ada/week 2/notebooks/2-build/x.ipynb": "ada",
            "ada/.ipynb_checkpoints/attention-checkpoint.ipynb": None,
            "__MACOSX/ada/._attention.ipynb": None,
            "bob/._attention.ipynb": None,
            "bob/Untitled.ipynb": "bob",
            "Zoe\u0308/attention.ipynb": "Zo\u00eb",
            "Al Li_71_assignsubmission_file_/attention.ipynb": "Al Li_71",
            "Al Li_72_assignsubmission_file/attention.ipynb": "Al Li_72",
        },
        {
            "lial_1234_56789_attention.ipynb": "lial_1234",
            "lial_LATE_1234_56790_attention-1.ipynb": "lial_1234",
            "lial_4321_56791_attention.ipynb": "lial_4321",
            "Week 2_ali3_attempt_2025-01-31-23-59-01_attention.ipynb": "ali3",
            "Al Li_71_assignsubmission_file_attention.ipynb": "Al Li_71",
            "Copy of Attention - Al Li.ipynb": "Al Li",
            "ada_attention (1).ipynb": "ada",
            "attention_ada.ipynb": "ada",
            "Lora.ipynb": "Lora",
            "2-build/eve/attention.ipynb": "eve",
            "student-1.ipynb": "student-1",
        },
        {
            "notebooks/2-build/attention.ipynb": "class",
            "notebooks/2-build/attention-update-0a1b2c.ipynb": "class",
            "attention-Copy1.ipynb": "class",
        },
    ],
    ids=["a folder each", "one flat folder", "one learner's copies"],
)
def test_each_notebook_finds_its_student(tmp_path, owners):
    folder = tmp_path / "class"
    files = {write(folder / name, CHECK): owner for name, owner in owners.items()}
    expected = {file: owner for file, owner in files.items() if owner}
    for given in ([folder], list(expected)):
        students = find_students(given)
        assert {n.path: name for name in students for n in students[name].notebooks} == expected
        assert students.keys() == set(expected.values())


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"cells": 3}', '{"cells": [{"cell_type": "code", "source": 3}]}', "[" * 10**5],
    ids=lambda text: text[:20],
)
def test_a_file_that_is_no_notebook_is_a_problem_and_no_exception(tmp_path, text):
    (tmp_path / "ada_rope.ipynb").write_text(text)
    (notebook,) = find_students([tmp_path])["ada"].notebooks
    assert notebook.problem.startswith("Cannot read")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", " =1"])
def test_a_name_that_looks_like_a_formula_stays_text(name):
    assert _as_text(name) == f"'{name}"
    assert _as_text(f"a;{name}") == f"a;'{name}"
    assert _as_text("Anne-Marie = A") == "Anne-Marie = A"
