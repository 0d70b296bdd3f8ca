"""A reader who types answers into the real lessons, and runs their checks."""

import re
from collections.abc import Iterator
from itertools import pairwise

from companion.course.book import lesson
from companion.course.mine.keeping import PARTS
from companion.course.mine.progress import CHECKED, lessons_in_order
from tests.course.test_exercises import NOTEBOOKS, run_exercise_cells


def part_2() -> Iterator[list]:
    """The code cells of each lesson, in the order of the book."""
    for found in lessons_in_order():
        if found["file"].startswith("2-build/"):
            yield lesson.code_cells(lesson.read(NOTEBOOKS / found["file"]))


def go_through_part_2(answers, monkeypatch):
    """Type each answer over the stub of its exercise. Return the status of every exercise."""
    statuses = {}
    for cells in part_2():
        for stub, check in pairwise(cells):
            if lesson.tagged(check, "check"):
                stub.source = answers.get(CHECKED.findall(check.source)[0], stub.source)
        statuses |= run_exercise_cells(cells, monkeypatch)
    return statuses


def printed_solutions():
    """The solution for each part of the model, under the name that its stub has."""
    answers = {}
    for cells in part_2():
        for check, solution in pairwise(cells):
            found = re.search(r'check\("([\w.]+)", (\w+)\)', check.source)
            if found and found[1] in PARTS:
                code, _, call = solution.source.partition("course.check_solution")
                answers[found[1]] = code.replace(re.findall(r"\w+", call)[-1], found[2])
    return answers
