"""The commands for learners and teachers: `lessons`, `check` and `progress`."""

import json
import textwrap
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from companion.cli.training import AsJson
from companion.console import note
from companion.errors import CompanionError, require

commands = typer.Typer(rich_markup_mode=None)


@commands.command()
def copy(folder: Annotated[Path, typer.Argument(help="Where the copies go.")]) -> None:
    """Copy the lessons, and the pages that they link to.

    No file is ever overwritten. To get a fresh copy of one, move yours away and run this again.
    """
    from companion.course.lessons import copy_lessons

    folder = folder.expanduser()
    copied, kept = copy_lessons(folder)
    for path in kept:
        note(f"Kept {path}, which differs from the course's.")
    lessons = sum(path.suffix == ".ipynb" for path in copied)
    print(f"Lessons copied: {lessons}. Open {folder / 'notebooks'} in JupyterLab.")


@commands.command()
def fetch() -> None:
    """Download every lesson's models: about 2 GB.

    After this, the lessons need no network at their laptop size.
    """
    from companion.course.lessons import MODELS
    from companion.hub import find_model

    for name in MODELS:
        print(f"{name}: {find_model(name)}", flush=True)


STATUSES = ("passed", "failed", "not attempted")


def check(
    notebooks: Annotated[list[Path], typer.Argument(help="Lessons with a learner's answers.")],
    as_json: AsJson = False,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds that one cell may run.")] = 300,
) -> None:
    """Report each exercise as passed, failed or not attempted.

    This runs the code in the notebooks, and does not change them.
    """
    require("nbclient", "notebook", "Checking a notebook")
    from companion.course.grading import grade, learners_cells

    cells = {path: learners_cells(path) for path in notebooks}  # a bad path is refused at once
    reports = {}
    for path in cells:
        note(f"Running {path}")
        reports[path] = grade(cells[path], path.parent, timeout)
    counts = Counter(result["status"] for results in reports.values() for result in results)

    if as_json:
        listed = [{"path": str(path), "exercises": results} for path, results in reports.items()]
        totals = {status.replace(" ", "_"): counts[status] for status in STATUSES}
        print(json.dumps({"notebooks": listed, **totals}))
        return
    for path, results in reports.items():
        print(path)
        for result in results:
            print(f"  {result['status']:<15}{result['exercise']}")
            if result["diagnosis"]:
                print(textwrap.indent(result["diagnosis"], " " * 6))
    print(", ".join(f"{counts[status]} {status}" for status in STATUSES))


def progress(
    folder: Annotated[
        Path | None, typer.Argument(help="Your lessons' folder. Default: found from here.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what you have passed, what is next, and which parts of the model are yours."""
    from companion.course.mine.progress import work_folder
    from companion.course.mine.showing import as_lines, summary

    if folder and not folder.expanduser().is_dir():
        raise CompanionError(f"{folder} is not a folder. Name the one that holds your lessons.")
    found = summary(work_folder(folder and folder.expanduser().absolute()))
    print(json.dumps(found) if as_json else "\n".join(as_lines(found)).replace("`", ""))
