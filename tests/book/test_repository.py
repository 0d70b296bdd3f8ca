"""One address, and the three places that use it: the setup cell, the copies and the buttons."""

import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv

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
    assert "REPOSITORY" not in markup


def test_colab_says_what_to_set_when_only_the_build_knows_the_address():
    markup = page.buttons(NAME, notebook(), ADDRESS, "main")
    assert f"{page.COLAB}/github/example/course/blob/main/{NAME}.ipynb" in markup
    assert f"REPOSITORY = &quot;{ADDRESS}&quot;" in markup


@pytest.mark.parametrize("address", ["", "https://example.org/a/b"])
def test_there_is_no_colab_button_where_it_could_not_open_the_lesson(address):
    markup = page.buttons(NAME, lesson.reader_copy(notebook(), address), address, "main")
    assert "colab" not in markup.lower()
    assert "Download notebook" in markup


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_lessons_first_cell_installs_the_course_in_a_new_environment(tmp_path):
    """Like Colab's, the environment has PyTorch and the other libraries, and no `companion`."""
    repository = tmp_path / "repository"
    for name in ("companion", "notebooks", "book"):
        junk = shutil.ignore_patterns("__pycache__", ".*", "runs")
        shutil.copytree(COURSE.root / name, repository / name, ignore=junk)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(COURSE.root / name, repository)
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=A course"]):
        subprocess.run([*git, *step], cwd=repository, check=True, capture_output=True)

    builder = venv.EnvBuilder()
    builder.create(tmp_path / "env")
    python = builder.ensure_directories(tmp_path / "env").env_exe
    packages = next((tmp_path / "env").glob("**/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    opened = lesson.read(COURSE.notebook(COURSE.opening_lesson()))
    first_cell = lesson.reader_copy(opened, repository.as_uri()).cells[0].source
    report = (
        "import importlib.metadata as m; print(companion.__path__[0]); print(m.version('torch'))"
    )
    command = [python, "-I", "-c", f"{first_cell}\n{report}"]
    where, torch = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert (packages / "companion").samefile(where)
    assert torch == importlib.metadata.version("torch")
    assert not (packages / "torch").exists()
