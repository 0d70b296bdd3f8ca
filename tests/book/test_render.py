"""Real builds of small books, and the server."""

import subprocess
import sys
import urllib.request
from urllib.parse import urlsplit

import pytest

from companion.course.book import lesson
from companion.errors import CompanionError
from tests.book.sample import ADDRESS, code, course, notebook, page, prose
from tools.execute import refresh
from tools.outputs import Outputs
from tools.render import render
from tools.server import serving

FIRST, SECOND = "notebooks/part/first", "notebooks/part/second"


def test_a_page_waits_and_then_shows_its_outputs_or_its_failure(root, monkeypatch):
    says = code("import sys; print('a', 'note', file=sys.stderr); print(600 * 700)")
    project = course(
        root, first=notebook(says, prose("[On](second.ipynb)")), second=notebook(code("1 / 0"))
    )
    assert render(project, strict=True) == []
    assert "has not been run yet" in page(project, FIRST)
    assert '<a class="reference internal" href="second.html"><span' in page(project, FIRST)

    for name in project.lessons():
        refresh(project, name, Outputs(project.build))
    monkeypatch.setenv("COMPANION_REPOSITORY", ADDRESS)
    assert render(project) == []
    assert "420000" in page(project, FIRST)
    assert "a note" in page(project, FIRST)
    assert "data-lesson-state" not in page(project, FIRST)
    assert "This lesson failed" in page(project, SECOND)
    download = lesson.read(project.build / "html" / "_sources" / f"{FIRST}.ipynb")
    assert lesson.installs_from(download) == ADDRESS
    assert download.cells[2].outputs == []


@pytest.mark.slow
def test_a_warning_fails_only_the_strict_build(root):
    project = course(root, first=notebook(prose("[On](gone.ipynb)")))
    assert "gone" in render(project)[0]
    with pytest.raises(CompanionError, match="gone") as error:
        render(project, strict=True)
    assert "Traceback" not in str(error.value)


@pytest.mark.slow
def test_plain_jupyter_book_runs_the_lessons_itself(root, monkeypatch):
    monkeypatch.setenv("COMPANION_REPOSITORY", "https://example.org/a/b")  # unknown to the theme
    project = course(root, first=notebook(code("600 * 700")))
    command = [sys.executable, "-P", "-c", "from jupyter_book.cli.main import main; main()"]
    done = subprocess.run([*command, "build", ".", "-W"], cwd=root, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert "420000" in page(project, FIRST)


def fetch(address):
    with urllib.request.urlopen(address) as response:
        return response.read().decode()


def test_the_server_answers_before_there_is_a_book(tmp_path):
    with serving(tmp_path / "html") as address:
        assert urlsplit(address).hostname == "127.0.0.1"
        assert "being rendered" in fetch(address)
        (tmp_path / "html").mkdir()
        (tmp_path / "html" / "index.html").write_text("the book")
        assert fetch(address) == "the book"


def test_a_busy_port_gives_way_to_another(tmp_path):
    with serving(tmp_path) as first, serving(tmp_path, urlsplit(first).port) as second:
        assert first != second
        assert fetch(first) == fetch(second)
