"""Mark learners' notebooks. This file reads one, and works out what there is to mark in it.

`slicing.py` picks the statements to run, `running.py` runs them, and `classes.py` knows whose each
notebook is and writes the table of marks.
"""

import ast
import json
import keyword
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from IPython.core.inputtransformer2 import TransformerManager

from companion.course.grading.slicing import Statement, Step, calls_of, needed, read_statement
from companion.course.mine.progress import lessons_in_order
from companion.errors import CompanionError, first_line

# These two are only for a cell that is not valid Python. Any other is read as Python reads it.
CHECK = re.compile(
    r"""^(?:(?P<variable>\w+) *= *)?(?:\w+\.)*check\(\s*["'](?P<name>\w+\.\w+)["']""", re.MULTILINE
)
DEFINED = re.compile(r"^ ?(?:def +|class +|(?=\w+ *=))([A-Za-z_]\w*)", re.MULTILINE | re.ASCII)
# Magics that only watch the code that follows them.
WATCHING = re.compile(r"\A\s*%%(time|capture)\b.*|(?<![^\s=])%time +")
NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)

STATUSES = ("passed", "failed", "not attempted")  # from the best to the worst
Result = dict[str, str]  # "exercise", "status" and "diagnosis"


@dataclass
class Notebook:
    path: Path
    student: str = ""
    lesson: str = ""  # the one that it is a copy of, such as "project-model"
    steps: dict[int, Step] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)  # for every exercise of its lesson
    problem: str = ""  # why it could not be read, or had to be stopped


def result(exercise: str, status: str, diagnosis: str) -> Result:
    return {"exercise": exercise, "status": status, "diagnosis": diagnosis}


def best(results: list[Result]) -> Result:
    """An experiment, or a second copy, takes nothing away. Of equals, it is the first."""
    return min(results, key=lambda each: STATUSES.index(each["status"]))


@cache
def exercises_by_lesson() -> dict[str, list[str]]:
    """In the order of the course."""
    return {Path(each["file"]).stem: each["exercises"] for each in lessons_in_order()}


def read_notebook(path: Path) -> Notebook:
    """Run nothing yet. Whatever is wrong with the file becomes its `problem`."""
    try:
        steps = _steps_of(path)
        checked = _exercises_checked(steps, path)
    except CompanionError as error:
        return Notebook(path, problem=str(error))
    except NOT_PYTHON as error:
        return Notebook(path, problem=f"Cannot read the code in {path}: {first_line(error)}")
    lessons = exercises_by_lesson()
    lesson = max(lessons, key=lambda name: len(set(lessons[name]) & set(checked)))
    names = [*lessons[lesson], *checked] if set(lessons[lesson]) & set(checked) else checked
    results = {n: result(n, "not attempted", "The notebook has no check for it.") for n in names}
    return Notebook(path, lesson=lesson, steps=needed(steps), results=results)


def _steps_of(path: Path) -> list[Step]:
    """The learner's statements. Saved outputs and the lesson's solutions are left out."""
    try:
        cells = [
            (number, "".join(cell["source"]), set(cell.get("metadata", {}).get("tags", [])))
            for number, cell in enumerate(json.loads(path.read_bytes())["cells"], start=1)
            if cell["cell_type"] == "code"
        ]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CompanionError(f"Cannot read {path} as a notebook: {first_line(error)}") from error
    steps = []
    for number, text, tags in cells:
        source, statements, prints_a_solution = _read_cell(text)
        if "solution" in tags or (prints_a_solution and "exercise" not in tags):
            continue
        only_draws = bool(tags & {"hide-input", "claims"})
        steps += [Step(number, source, statement, only_draws) for statement in statements]
    return steps


def _exercises_checked(steps: list[Step], path: Path) -> list[str]:
    checked, why_none = [], "none of its cells calls `check`."
    for name in dict.fromkeys(name for step in steps for name in step.statement.checks):
        try:
            if not any(name in own for own in exercises_by_lesson().values()):
                from companion.course.exercise import find_exercise  # slow: it imports PyTorch

                find_exercise(name)
            checked.append(name)
        except CompanionError as error:
            why_none = str(error)
    if not checked:
        raise CompanionError(f"{path} has no exercises: {why_none}")
    return checked


@cache  # most cells are the lesson's own, and so the same for the whole class
def _read_cell(text: str) -> tuple[str, list[Statement], bool]:
    """Its code as plain Python, its statements, and whether it is a solution without its tag."""
    with warnings.catch_warnings(action="ignore"):
        source, statements = _as_python(text)
    calls = [call for each in statements for call in calls_of(each.node, "check_solution")]
    checked = [getattr(argument, "id", "") for call in calls for argument in call]
    return source, statements, any(name.lower().startswith("solution") for name in checked)


def _as_python(text: str) -> tuple[str, list[Statement]]:
    with suppress(*NOT_PYTHON):
        return text, _statements(text)
    try:
        source = TransformerManager().transform_cell(WATCHING.sub("", text))
        return source, _statements(source)
    except (*NOT_PYTHON, RuntimeError) as error:
        return text, _statements(_failing_like(text, first_line(error)))


def _statements(source: str) -> list[Statement]:
    return [read_statement(node) for node in ast.parse(source, "the cell").body]


def _failing_like(text: str, message: str) -> str:
    """Code that raises a broken cell's error, in place of each definition and check in it."""
    failure = f"exec({f'raise SyntaxError({message!r})'!r})"
    names = [name for name in DEFINED.findall(text) if not keyword.iskeyword(name)]
    # Under an `if`, so that an earlier definition of the name still counts, as it does in Jupyter.
    lines = [f"if True: {name} = {failure}" for name in names]
    for check in CHECK.finditer(text):
        variable = check["variable"] if check["variable"] in names else "_"
        lines.append(f"{variable} = {failure}.check({check['name']!r})")
    return "\n".join(lines)
