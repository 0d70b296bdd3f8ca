"""What every committed lesson has to look like."""

import ast
import json
import re
import symtable
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import nbformat
from IPython.core.inputtransformer2 import TransformerManager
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
    return found + list(_of_what_is_in_sight(notebook))


def _of_what_is_in_sight(notebook: NotebookNode) -> Iterator[str]:
    """A reader who opens no folded cell can follow the code, and meets no test in it."""
    visible: set[str] = set()
    folded: set[str] = set()
    for number, cell in enumerate(notebook.cells, start=1):
        if cell.cell_type != "code" or lesson.tagged(cell, "setup"):
            continue
        source = TransformerManager().transform_cell(cell.source)  # without IPython's own syntax
        defined, used = _names_in(symtable.symtable(source, "cell", "exec"))
        is_folded = cell.metadata.get("jupyter", {}).get("source_hidden")
        if lesson.tagged(cell, "claims") and not (is_folded and lesson.tagged(cell, "remove-cell")):
            yield f"Cell {number} holds claims, and needs `remove-cell` and `source_hidden`."
        if is_folded:
            visible -= defined - _imported_by(source)
            folded |= defined
            continue
        if any(isinstance(node, ast.Assert) for node in ast.walk(ast.parse(source))):
            yield f"Cell {number} has an `assert` in sight. Move it to a cell tagged `claims`."
        if hidden := (used & folded) - visible - defined:
            yield f"Cell {number} uses {', '.join(sorted(hidden))}, from a folded cell."
        visible |= defined


def _names_in(scope: symtable.SymbolTable) -> tuple[set[str], set[str]]:
    """The notebook's variables that some code sets, and those that it reads."""
    symbols = [s for s in scope.get_symbols() if s.is_global() or scope.get_type() == "module"]
    defined = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
    used = {s.get_name() for s in symbols if s.is_referenced()}
    for inner in scope.get_children():
        used |= _names_in(inner)[1]
    return defined, used


def _imported_by(source: str) -> set[str]:
    symbols = symtable.symtable(source, "cell", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_imported()}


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
