"""The script that the project of Part 3 writes trains and samples without `companion`."""

import linecache
import re
import subprocess
import sys
from pathlib import Path

import pytest

from companion.course.book import lesson
from companion.data.stories import story
from companion.errors import CompanionError

PROJECT = Path(__file__).parents[2] / "notebooks" / "3-train" / "project-train.ipynb"
WITHOUT_COMPANION = (
    "import runpy, sys; sys.modules['companion'] = None; del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Runs the project's cells, but for those that train or draw, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COMPANION_WORK", str(tmp_path))
    cells = lesson.code_cells(lesson.read(PROJECT))
    solution = next(cell.source for cell in cells if lesson.tagged(cell, "solution"))
    answer = solution.partition("course.check_solution")[0]
    answer = answer.replace("solution_", "my_").replace("Solution", "My")

    def run(solved):
        variables = {"__name__": "__main__"}
        for number, cell in enumerate(cells):
            source = answer if solved and lesson.tagged(cell, "exercise") else cell.source
            is_tagged = any(lesson.tagged(cell, tag) for tag in ("exercise", "check", "given"))
            if is_tagged or (
                source.startswith(("import ", "def ")) and not cell.metadata.get("tags")
            ):
                name = f"<project cell {number}>"
                monkeypatch.setitem(linecache.cache, name, (0, None, source.splitlines(True), name))
                exec(compile(source, name, "exec"), variables)
        return variables

    return run


@pytest.mark.slow
def test_the_script_trains_and_samples_where_companion_cannot_be_imported(notebook):
    script = notebook(solved=True)["save_script"]()
    assert "companion" not in script.read_text(encoding="utf-8")
    text = "\n\n".join(story(i).text for i in range(100))
    Path("stories.txt").write_text(text, encoding="utf-8")

    command = [sys.executable, "-X", "utf8", "-c", WITHOUT_COMPANION, script, "stories.txt"]
    done = subprocess.run([*command, "One day", "300"], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    report, _, written = done.stdout.partition("\n\n")
    first, last = map(float, re.findall(r"\d+\.\d+", report))
    assert first > 6 and last < first - 2
    words, known = re.findall(r"\w+", written), set(re.findall(r"\w+", text))
    assert written.startswith("One day") and len(words) > 20
    assert sum(word in known for word in words) > len(words) / 2


def test_a_script_that_the_reader_has_edited_is_never_overwritten(notebook):
    save_script = notebook(solved=True)["save_script"]
    script = save_script()
    assert save_script() == script
    original = script.read_bytes()
    script.write_bytes(edited := original + b"# a note of mine\n")
    assert save_script().read_bytes() == original
    assert script.read_bytes() == edited


def test_the_courses_own_version_is_never_written_as_the_readers(notebook):
    with pytest.raises(CompanionError, match="still the course's"):
        notebook(solved=False)["save_script"]()
    assert not list(Path().glob("*.py"))
