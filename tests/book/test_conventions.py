import pytest

from companion.course.book import lesson
from companion.course.mine.progress import lessons_in_order
from tests.book.sample import COURSE, code, course, notebook, prose, replace, solution
from tools import conventions

NAME = "notebooks/part/first"
LESSONS = sorted(
    COURSE.lesson_at(path)
    for path in (COURSE.root / "notebooks").rglob("*.ipynb")
    if ".ipynb_checkpoints" not in path.parts
)


@pytest.mark.parametrize("name", LESSONS)
def test_a_committed_lesson_keeps_the_conventions(name):
    assert conventions.problems(COURSE, name) == []


def test_the_toc_names_each_page_once_and_only_files_that_exist():
    pages = COURSE.pages()
    assert len(set(pages)) == len(pages)
    assert [p for p in pages if p not in LESSONS and not (COURSE.root / f"{p}.md").is_file()] == []


def test_a_sound_lesson_has_no_problems(root):
    cells = [solution("x = 1"), prose("```python\n# a comment\n```\n[Home](../../book/welcome.md)")]
    assert conventions.problems(course(root, first=notebook(*cells)), NAME) == []


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda nb: nb.cells.pop(0), "first cell"),
        (lambda nb: nb.cells[0].update(source="%pip install something"), "setup cell differs"),
        (lambda nb: nb.cells[2].update(execution_count=3), "has outputs"),
        (lambda nb: nb.cells[2].metadata.tags.remove("hide-cell"), "folded in the book"),
        (lambda nb: nb.cells[2].metadata.pop("jupyter"), "folded in JupyterLab"),
        (lambda nb: nb.metadata.kernelspec.update(name="mine"), "python3"),
        (lambda nb: nb.metadata.update(widgets={}), "widget state"),
        (lambda nb: nb.cells.append(code("for i in (1, 2):\n    assert i")), "`assert` in sight"),
        (lambda nb: nb.cells.append(code("def f():\n    return x")), "uses x, from a folded cell"),
        (lambda nb: nb.cells.append(prose("# Another title")), "exactly one"),
        (lambda nb: nb.cells.append(prose("[next](gone.ipynb#top)")), "gone.ipynb"),
        (lambda nb: nb.cells.append(prose("```{note}\nHello\n```")), "MyST"),
    ],
)
def test_each_broken_convention_is_named(root, spoil, problem):
    content = notebook(solution("x = 1"))
    spoil(content)
    (found,) = conventions.problems(course(root, first=content), NAME)
    assert problem in found


def test_a_lesson_outside_the_toc_is_named(root):
    project = course(root, first=notebook())
    lesson.write(project.notebook("notebooks/stray"), notebook())
    (found,) = conventions.problems(project, "notebooks/stray")
    assert "- file: notebooks/stray" in found


def test_invalid_nbformat_is_named(root):
    project = course(root, first=notebook(code("1")))
    replace(project, NAME, '"execution_count": null,', "")
    assert "not valid nbformat" in conventions.problems(project, NAME)[0]


def test_progress_knows_the_lessons_in_the_books_order():
    known = [f"notebooks/{each['file'].removesuffix('.ipynb')}" for each in lessons_in_order()]
    assert known == COURSE.lessons(), "Make companion/course/mine/order.yaml follow _toc.yml."
