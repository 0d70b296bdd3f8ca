"""What every committed lesson has to look like."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import nbformat
from nbformat import NotebookNode

from companion.course.book import lesson
from tools.project import Project


def problems(project: Project, name: str) -> list[str]:
    """One sentence for each way in which a lesson breaks the conventions."""
    path = project.notebook(name)
    notebook = lesson.read(path)
    found = [
        f"It is not valid nbformat: {error.message}"
        for error in nbformat.validator.iter_validate(json.loads(path.read_bytes()))
    ]
    if found:
        return found
    if name not in project.pages():
        found.append(f"It is not in _toc.yml. Add `- file: {name}` under its part.")
    found += _of_the_whole(notebook, project.config()["repository"]["url"])
    for number, cell in enumerate(notebook.cells, start=1):
        found += [f"Cell {number} {problem}" for problem in _of_a_cell(cell, path.parent)]
    return found


def _of_the_whole(notebook: NotebookNode, repository: str) -> Iterator[str]:
    first = notebook.cells[0] if notebook.cells else None
    if first is None or first.cell_type != "code" or not lesson.tagged(first, "setup"):
        yield "Its first cell must be companion/course/book/setup_cell.py, tagged `setup`."
    elif first.source.strip() != lesson.setup_source(repository):
        yield (
            "Its setup cell differs from setup_cell.py with the address in _config.yml. Run: "
            f'python -m companion.course.book repository "{repository}"'
        )
    if notebook.metadata.get("kernelspec", {}).get("name") != "python3":
        yield "Its kernelspec must be named `python3`."
    if "widgets" in notebook.metadata:
        yield "It holds saved widget state. Remove `widgets` from its metadata."
    levels = [heading[1] for cell in notebook.cells for heading in lesson.headings(cell)]
    if levels[:1] != ["#"] or levels.count("#") != 1:
        yield "It needs exactly one `# Title`, before any other heading."


def _of_a_cell(cell: NotebookNode, folder: Path) -> Iterator[str]:
    if cell.get("outputs") or cell.get("execution_count") is not None:
        yield "has outputs or an execution count. Clear them before committing."
    if lesson.tagged(cell, "solution"):
        if not lesson.tagged(cell, "hide-cell"):
            yield "is a solution, and needs the tag `hide-cell` to start folded in the book."
        if not cell.metadata.get("jupyter", {}).get("source_hidden"):
            yield "is a solution, and needs `jupyter.source_hidden` to start folded in JupyterLab."
    if cell.cell_type == "markdown":
        if re.search(r"^(```|:::)+\{\w", cell.source, re.MULTILINE):
            yield "has a MyST directive, which JupyterLab shows as raw text."
        for target in re.findall(r"\]\(([^):#\s]+\.(?:ipynb|md))(?:#[^)]*)?\)", cell.source):
            if not (folder / unquote(target)).is_file():
                yield f"links to {target}, which does not exist."
