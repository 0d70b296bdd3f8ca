"""Every exercise of every lesson, against `answers/LESSON.py` and the lesson's own notebook."""

import ast
import importlib
import linecache
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from companion.course import checking
from companion.course.book import lesson as notebooks
from companion.course.exercise import Slips, exercises_of, find_exercise, lessons
from companion.course.grading import CHECK
from companion.course.judging import UNNAMED, cases_of, judge, leans_on, same_outcome
from companion.course.mine import showing
from companion.course.trials import run, run_flawed

HERE = Path(__file__).parent
NOTEBOOKS = HERE.parents[1] / "notebooks"
DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


def answers_to(name):
    lesson, _, exercise = name.partition(".")
    path = HERE / "answers" / f"{lesson}.py"
    assert path.exists(), f"{name} has no answers. Write them in {path}."
    module = importlib.import_module(f"tests.course.answers.{lesson}")
    marked = [x for x in vars(module).values() if "says" in getattr(x, "__dict__", {})]
    for answer in marked:
        find_exercise(f"{lesson}.{answer.exercise}")
    return [answer for answer in marked if answer.exercise == exercise]


@pytest.fixture(params=lessons())
def lesson(request):
    return request.param


def test_right_answers_in_other_styles_pass(lesson):
    assert exercises_of(lesson)
    for name, exercise in exercises_of(lesson).items():
        answers = [answer for answer in answers_to(name) if not answer.says]
        assert len(answers) >= 2, f"{name} needs two right answers."
        for answer in [exercise.reference, *answers]:
            verdict = judge(exercise, answer)
            assert verdict.status == "passed", (name, answer.__name__, verdict.diagnoses)
        for answer in answers:
            assert not leans_on(exercise, answer, [exercise.reference]), (name, answer.__name__)


def test_an_answer_that_only_calls_ours_is_not_the_readers(lesson):
    for name, exercise in exercises_of(lesson).items():
        ours = exercise.reference

        def calling(*arguments, ours=ours):
            return ours(*arguments)

        answer = type("Mine", (ours,), {}) if isinstance(ours, type) else calling
        assert leans_on(exercise, answer, [ours]), name


def test_wrong_answers_get_their_own_diagnosis(lesson):
    faults = []
    for name, exercise in exercises_of(lesson).items():
        heard = set()
        for answer in (answer for answer in answers_to(name) if answer.says):
            verdict = judge(exercise, answer)
            said = " ".join(verdict.diagnoses)
            heard.add(said)
            is_named = said != UNNAMED and all(phrase in said for phrase in answer.says)
            if verdict.status != "failed" or not is_named:
                faults.append(f"{name}, {answer.__name__}: {verdict.status}. {said}")
        if len(heard) < 3:
            faults.append(f"{name} needs three wrong answers with different diagnoses.")
    assert not faults, "\n".join(faults)


def is_twin(got, other, right, cases):
    """As in the search, traps count only for a slip that the ordinary cases do not show."""
    ordinary = [i for i, case in enumerate(cases) if not case.diagnosis]
    shows = not all(same_outcome(got[i], right[i], cases[i]) for i in ordinary)
    telling = ordinary if shows else range(len(cases))
    return all(same_outcome(got[i], other[i], cases[i]) for i in telling)


def test_the_cases_tell_every_mistake_from_the_reference_and_from_each_other(lesson):
    faults = []
    for name, exercise in exercises_of(lesson).items():
        assert len(exercise.mistakes) >= 3, f"{name} needs a catalogue of mistakes."
        cases = cases_of(exercise)
        seen = {"the reference": [run(exercise, exercise.reference, case) for case in cases]}
        for slip in [None, *exercise.mistakes]:
            got = [run_flawed(exercise, Slips([slip] if slip else []), case) for case in cases]
            twins = [key for key in seen if is_twin(got, seen[key], seen["the reference"], cases)]
            if slip is None and not twins:
                faults.append(f"{name}: with no slips, `flawed` differs from the reference.")
            elif slip:
                faults += [f"{name}: no case tells {slip!r} from {twin!r}." for twin in twins]
                seen[slip] = got
    assert not faults, "\n".join(faults)


@cache
def notebook_cells(lesson):
    found = []
    for path in sorted(NOTEBOOKS.glob("*/*.ipynb")):
        if f'check(\\"{lesson}.' in path.read_text(encoding="utf-8"):
            found.append(notebooks.code_cells(notebooks.read(path)))
    assert found, f"No notebook checks the exercises of {lesson}."
    return found


def run_exercise_cells(cells, monkeypatch):
    """Run the tagged cells whole, and of the others only the imports and definitions."""
    results, namespace = [], {"__name__": "__main__"}
    monkeypatch.setattr(checking, "_solutions", {})
    monkeypatch.setattr(checking, "publish", lambda card, data: results.extend(data.values()))
    monkeypatch.setattr(showing, "publish", lambda card: None)
    for number, cell in enumerate(cells):
        filename = f"<cell {number}>"
        entry = (0, None, cell.source.splitlines(keepends=True), filename)
        monkeypatch.setitem(linecache.cache, filename, entry)
        if {"exercise", "check", "solution", "given"} & set(cell.metadata.get("tags", [])):
            exec(compile(cell.source, filename, "exec"), namespace)
            continue
        with suppress(SyntaxError):  # IPython's own syntax
            for node in ast.parse(cell.source).body:
                if isinstance(node, DEFINITIONS):
                    with suppress(NameError):  # a default or a base class from a skipped line
                        exec(compile(ast.Module([node], []), filename, "exec"), namespace)
    return {result["exercise"]: result["status"] for result in results}


@pytest.mark.parametrize("solutions", [True, False], ids=["whole", "without-solutions"])
def test_untouched_stubs_are_not_attempted_and_solutions_pass(lesson, solutions, monkeypatch):
    statuses = {}
    for whole in notebook_cells(lesson):
        cells = [cell for cell in whole if solutions or not notebooks.tagged(cell, "solution")]
        found = run_exercise_cells(cells, monkeypatch)  # a solution that fails raises
        assert len(checking._solutions) == (len(found) if solutions else 0)
        statuses |= found
    assert {name: statuses.get(name) for name in exercises_of(lesson)} == dict.fromkeys(
        exercises_of(lesson), "not attempted"
    )


def defined_in(cell):
    tree = ast.parse(cell.source)
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    targets = [t for node in tree.body if isinstance(node, ast.Assign) for t in node.targets]
    return names | {n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)}


def test_each_exercise_is_a_stub_a_check_and_a_solution(lesson):
    for cells in notebook_cells(lesson):  # a lesson that was split in two has two notebooks
        check_the_cells(cells)


def check_the_cells(cells):
    stubs, checks, solutions = (
        [cell for cell in cells if notebooks.tagged(cell, tag)]
        for tag in ("exercise", "check", "solution")
    )
    assert len(stubs) == len(checks) == len(solutions)
    for stub, check, solution in zip(stubs, checks, solutions, strict=True):
        assert cells.index(stub) + 1 == cells.index(check) == cells.index(solution) - 1
        names = [match["name"] for match in CHECK.finditer(check.source)]  # a project has several
        assert names and all(f'"{name}"' in solution.source for name in names)
        assert solution.source.startswith("# Solution"), "JupyterLab shows a folded first line."
        assert not defined_in(stub) & defined_in(check), "The check would overwrite the attempt."
        assert not defined_in(solution) & (defined_in(stub) | defined_in(check))

    kept = "\n".join(cell.source for cell in cells if cell not in solutions)
    for name in set().union(*map(defined_in, solutions)):
        assert name.lower().startswith("solution"), f"Call {name} solution_{name}."
        assert name not in kept, f"The lesson would break without the cell that defines {name}."
