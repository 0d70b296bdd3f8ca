"""Small courses for the tests: the project's real settings around lessons of a few cells."""

import shutil
from pathlib import Path

import yaml
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from companion.course.book import lesson
from tools.project import Project

COURSE = Project(Path(__file__).parents[2])
ADDRESS = "https://github.com/example/course"


def code(source: str, *tags: str) -> NotebookNode:
    return new_code_cell(source, metadata={"tags": list(tags)})


def prose(source: str) -> NotebookNode:
    return new_markdown_cell(source)


def solution(source: str) -> NotebookNode:
    cell = code(source, "solution", "hide-cell")
    cell.metadata["jupyter"] = {"source_hidden": True}
    return cell


def notebook(*cells: NotebookNode, title: str = "A lesson") -> NotebookNode:
    return new_notebook(
        cells=[code(lesson.setup_source(""), "setup"), prose(f"# {title}\n\nWhy."), *cells],
        metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    )


def course(root: Path, **lessons: NotebookNode) -> Project:
    """Lesson `first` is the page `notebooks/part/first`."""
    project = Project(root)
    shutil.copytree(COURSE.root / "book" / "_static", root / "book" / "_static")
    config = (COURSE.root / "_config.yml").read_text(encoding="utf-8")
    config = config.replace(f'url: "{COURSE.config()["repository"]["url"]}"', 'url: ""')
    (root / "_config.yml").write_text(config, encoding="utf-8")
    (root / "book" / "welcome.md").write_text("# Welcome\n", encoding="utf-8")
    (root / "companion").mkdir()
    (root / "companion" / "recipe.yaml").write_text("steps: 1\n", encoding="utf-8")
    chapters = [{"file": f"notebooks/part/{name}"} for name in lessons]
    toc = {"format": "jb-book", "root": "book/welcome"}
    toc["parts"] = [{"caption": "Part", "chapters": chapters}]
    (root / "_toc.yml").write_text(yaml.safe_dump(toc), encoding="utf-8")
    for name, content in lessons.items():
        lesson.write(project.notebook(f"notebooks/part/{name}"), content)
    return project


def replace(project: Project, name: str, old: str, new: str) -> None:
    path = project.notebook(name)
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def page(project: Project, name: str) -> str:
    return (project.build / "html" / f"{name}.html").read_text(encoding="utf-8")
