"""One address, and the three places that use it: the setup cell, the copies and the buttons."""

import importlib.metadata
import importlib.util
import subprocess
import sys
import tomllib

import pytest

from companion.course.book import lesson
from tests.book.sample import ADDRESS, COURSE, course, notebook
from tools import conventions, page
from tools.__main__ import main
from tools.repository import stamp

NAME = "notebooks/part/first"


@pytest.fixture
def machine(monkeypatch):
    """Run the setup cell where only some modules are installed. Return pip's command lines."""

    def run_cell(repository, installed, pip_error=""):
        commands = []

        def pip(command, **_):
            commands.append(command)
            return subprocess.CompletedProcess(command, bool(pip_error), "", pip_error)

        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda name: name in installed or None)
            patch.setattr(importlib.metadata, "version", lambda _: "2.9.1+rocm6.4")
            patch.setattr(subprocess, "run", pip)
            exec(lesson.setup_source(repository), {})
        return commands

    return run_cell


def test_setup_does_nothing_where_the_course_is_installed(machine):
    assert machine(ADDRESS, {"companion", "torch"}) == machine("", {"companion"}) == []


def test_setup_installs_from_the_address_and_pins_the_torch_that_is_there(machine):
    (command,) = machine(ADDRESS, {"torch"})
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert command[-2:] == [f"build-a-llama[lessons] @ git+{ADDRESS}", "torch==2.9.1+rocm6.4"]
    assert machine(ADDRESS, set()) == [command[:-1]]
    settings = tomllib.loads((COURSE.root / "pyproject.toml").read_text(encoding="utf-8"))
    assert "lessons" in settings["project"]["optional-dependencies"]


def test_setup_says_what_to_do_with_no_address(machine):
    with pytest.raises(SystemExit, match="Set REPOSITORY above"):
        machine("", {"torch"})


def test_setup_shows_why_pip_failed(machine):
    with pytest.raises(SystemExit, match="no such repository"):
        machine(ADDRESS, set(), pip_error="no such repository")


def test_stamping_reaches_every_lesson_and_can_be_undone(root):
    project = course(root, first=notebook(), second=notebook())
    files = [root / "_config.yml", *map(project.notebook, project.lessons())]
    before = [file.read_text(encoding="utf-8") for file in files]
    assert stamp(project, f"{ADDRESS}.git/") == 2
    assert project.repository() == ADDRESS
    for name in project.lessons():
        assert lesson.installs_from(lesson.read(project.notebook(name))) == ADDRESS
        assert conventions.problems(project, name) == []
    assert stamp(project, ADDRESS) == 0
    assert stamp(project, "") == 2
    assert [file.read_text(encoding="utf-8") for file in files] == before


def test_the_documented_command_hands_over_to_the_tools(root):
    project = course(root, first=notebook())
    command = [sys.executable, "-P", "-m", "companion.course.book", "repository", ADDRESS]
    subprocess.run(command, cwd=root, check=True)
    assert project.repository() == ADDRESS


def test_a_lesson_that_disagrees_with_the_config_is_caught(root):
    project = course(root, first=notebook())
    stamp(project, ADDRESS)
    lesson.write(project.notebook(NAME), notebook())
    assert f'repository "{ADDRESS}"' in conventions.problems(project, NAME)[0]


@pytest.mark.parametrize("url", ["build-a-llama", "git@github.com:a/b.git", 'https://a/b/c"d'])
def test_a_bad_address_is_refused_in_one_line(root, monkeypatch, capsys, url):
    project = course(root, first=notebook())
    monkeypatch.chdir(root)
    assert main(["repository", url]) == 2
    assert "https://HOST/OWNER/NAME" in capsys.readouterr().err
    assert project.repository() == ""


def test_colab_is_one_click_when_the_committed_lesson_knows_the_address():
    markup = page.buttons(NAME, lesson.reader_copy(notebook(), ADDRESS), ADDRESS, "main")
    assert f"{page.COLAB}/github/example/course/blob/main/{NAME}.ipynb" in markup
    assert f'href="../../_sources/{NAME}.ipynb" download="first.ipynb"' in markup


@pytest.mark.parametrize(
    ("written", "configured"),
    [("", ""), ("", ADDRESS), ("https://example.org/a/b", "https://example.org/a/b")],
)
def test_otherwise_colab_is_download_then_upload(written, configured):
    markup = page.buttons(NAME, lesson.reader_copy(notebook(), written), configured, "main")
    assert "Upload notebook" in markup
    assert "/github/" not in markup
    assert ("REPOSITORY" in markup) == (not configured)
