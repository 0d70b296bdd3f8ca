"""Run a learner's notebook without its solutions, and collect what each check found."""

import logging
import os
import re
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellTimeoutError, DeadKernelError
from nbformat import NotebookNode

from companion.course.book import lesson
from companion.course.book.kernel import own_kernel
from companion.course.checking import RESULT_KEY
from companion.course.exercise import exercises_of, find_exercise
from companion.course.mine.progress import FOLDER_VARIABLE, lessons_in_order
from companion.errors import CompanionError

# A line such as `attend = check("attention.attend", my_attend)`.
CHECK = re.compile(
    r"""^(?:(?P<variable>\w+) *= *)?(?:\w+\.)*check\(\s*["'](?P<name>\w+\.\w+)["']""", re.MULTILINE
)
# Lets later exercises run when a check's own cell failed before it could give them a fallback.
FALLBACK = """\
if {variable!r} not in globals():
    from companion.course.exercise import find_exercise
    {variable} = find_exercise({name!r}).reference
"""

Result = dict[str, str]  # "exercise", "status" and "diagnosis"


def grade(cells: list[NotebookNode], folder: Path, seconds_per_cell: int) -> list[Result]:
    """Run the cells in that folder. One result for every exercise of their lesson."""
    names = [match["name"] for cell in cells for match in CHECK.finditer(cell.source)]
    # Two lessons may share a module of exercises, and this notebook is a copy of only one.
    lessons = [set(each["exercises"]) for each in lessons_in_order()]
    elsewhere = set().union(*lessons) - max(lessons, key=lambda own: len(own & set(names)))
    results = {
        name: _result(name, "not attempted", "The notebook has no check for it.")
        for part in dict.fromkeys(name.partition(".")[0] for name in names)
        for name in exercises_of(part)
        if name in names or name not in elsewhere
    }
    stopped = _execute(cells, folder, seconds_per_cell)

    for before, cell in zip([None, *cells], cells, strict=False):
        for match in CHECK.finditer(cell.source):  # until its own output says otherwise
            if before and (error := _error_in(before)):
                why = f"The cell before the check {error}."
            elif error := _error_in(cell):
                why = f"The check's cell {error}."
            else:
                why = stopped or "The check never ran."
            results[match["name"]] = _result(match["name"], "failed", why)
        for output in cell.outputs:
            if found := output.get("metadata", {}).get(RESULT_KEY):
                results[found["exercise"]] = dict(found)
    return list(results.values())


def _result(name: str, status: str, diagnosis: str) -> Result:
    return {"exercise": name, "status": status, "diagnosis": diagnosis}


def learners_cells(path: Path) -> list[NotebookNode]:
    """Fresh copies, so that no saved output counts, as far as the last check."""
    if not path.is_file():
        raise CompanionError(f"{path} is not a file. Name a lesson's notebook, ending in .ipynb.")
    cells = [
        nbformat.v4.new_code_cell(cell.source)
        for cell in lesson.code_cells(lesson.read(path))
        if not lesson.tagged(cell, "solution") and "check_solution(" not in cell.source
    ]
    while cells and not CHECK.search(cells[-1].source):
        cells.pop()
    if not cells:
        raise CompanionError(f"{path} has no exercises: none of its cells calls `check`.")
    for match in CHECK.finditer("\n".join(cell.source for cell in cells)):
        find_exercise(match["name"])
    return cells


def _execute(cells: list[NotebookNode], folder: Path, seconds_per_cell: int) -> str:
    """Fill in the cells' outputs. Returns why it had to stop early, or ""."""
    steps = []
    for cell in cells:
        steps.append(cell)
        for match in CHECK.finditer(cell.source):
            if match["variable"]:
                steps.append(nbformat.v4.new_code_cell(FALLBACK.format(**match.groupdict())))
    notebook = nbformat.v4.new_notebook()
    notebook.cells = steps

    client = NotebookClient(
        notebook,
        kernel_name="python3",
        extra_arguments=["--log-level=ERROR"],
        allow_errors=True,
        store_widget_state=False,
        resources={"metadata": {"path": str(folder)}},
        # A slow cell is interrupted and the next one runs. One that ignores this ends the run.
        timeout=seconds_per_cell,
        interrupt_on_timeout=True,
        error_on_timeout={"ename": "Timeout", "evalue": "", "traceback": []},
        raise_on_iopub_timeout=True,
        iopub_timeout=20,
        shutdown_kernel="immediate",
        log=logging.Logger("silent", logging.CRITICAL),
    )
    try:
        with own_kernel(), tempfile.TemporaryDirectory() as scratch:
            # Marking a notebook neither uses nor changes anyone's my_llama.py.
            client.execute(env=os.environ | {FOLDER_VARIABLE: scratch})
    except CellTimeoutError:
        return "A cell ran past the time limit, and could not be interrupted."
    except DeadKernelError:
        return "The kernel died, perhaps for lack of memory."
    return ""


def _error_in(cell: NotebookNode) -> str:
    for output in cell.outputs:
        if output.output_type == "error":
            is_slow = output.ename == "KeyboardInterrupt"
            return (
                "ran past the time limit" if is_slow else f"raised {output.ename}: {output.evalue}"
            )
    return ""
