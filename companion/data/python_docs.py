"""Real prose with no download: the language reference and the standard library's docstrings."""

import ast
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

NOT_PROSE = {"encodings", "idlelib", "lib2to3", "pydoc_data", "test", "tests", "turtledemo"}


def documents() -> Iterator[str]:
    """One for each help topic and each module. Modules are parsed, never imported."""
    yield from (text.strip() for text in topics.values())
    library = Path(sysconfig.get_path("stdlib"))
    for name in sorted(sys.stdlib_module_names - NOT_PROSE):
        for path in [*library.glob(f"{name}.py"), *sorted(library.glob(f"{name}/**/*.py"))]:
            is_prose = NOT_PROSE.isdisjoint(path.relative_to(library).parts)
            text = _docstrings(path) if is_prose else ""
            if text:
                yield text


def _docstrings(path: Path) -> str:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(path.read_bytes())
    found = []
    pending: list[ast.stmt | ast.Module] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            found.append(ast.get_docstring(node))
            pending += reversed(node.body)
    return "\n\n".join(filter(None, found)).encode(errors="replace").decode()
