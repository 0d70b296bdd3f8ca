"""Copies of the real lessons with answers typed into them, as a student would hand them in."""

import ast
import importlib
import linecache
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from companion.course.book import lesson
from companion.course.mine.copying import CannotCopy, copy_source

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
ASKED = re.compile(r'\bcheck\(\s*"([\w.]+)",\s*(?:globals\(\)\.get\(")?(\w+)')
SOLVED = re.compile(r'course\.check_solution\(\s*"([\w.]+)",\s*(\w+),?\s*\)')


def exercises_in(notebook):
    """For each stub: its cell, the name that each of its exercises asks for, and its solution."""
    cells = lesson.code_cells(notebook)
    for stub, check, solution in zip(cells, cells[1:], cells[2:], strict=False):
        if lesson.tagged(check, "check"):
            asked = dict(ASKED.findall(check.source))
            renamed = {own: asked[name] for name, own in SOLVED.findall(solution.source)}
            pieces = re.split(r"(\w+)", SOLVED.sub("", solution.source))
            yield stub, asked, "".join(renamed.get(piece, piece) for piece in pieces)


def solved(path):
    """The lesson with each printed solution typed over its stub."""
    notebook = lesson.read(path)
    for stub, _, solution in exercises_in(notebook):
        stub.source = solution
    return lesson.reader_copy(notebook, "", solutions=False)


@cache
def answers(exercise, name):
    """The code of the exercise's answers in `answers/`, under this name: the right, the wrong."""
    module_name, _, short = exercise.partition(".")
    module = importlib.import_module(f"tests.course.answers.{module_name}")
    source = Path(module.__file__).read_text(encoding="utf-8")
    tree = ast.parse(source)
    for node in tree.body:
        decorators = getattr(node, "decorator_list", [])
        decorators[:] = [d for d in decorators if not ast.unparse(d).startswith(("right", "wrong"))]
    plain, file, unmarked = ast.unparse(tree) + "\n", f"<answers to {exercise}>", {}
    linecache.cache[file] = (0, None, plain.splitlines(keepends=True), file)
    exec(compile(plain, file, "exec"), unmarked)

    right, wrong = [], []
    for key, answer in vars(module).items():
        if getattr(answer, "__dict__", {}).get("exercise") == short:
            with suppress(CannotCopy):
                (wrong if answer.says else right).append(copy_source(unmarked[key], name))
    return right, wrong
