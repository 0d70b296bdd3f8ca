"""The book shows no path of the machine that built it."""

import html
import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.book.sample import COURSE, code, course, notebook
from tools import paths
from tools.execute import refresh
from tools.outputs import Outputs

PLACES = {
    Path("/tmp"): "$TMPDIR",
    Path("/home/zoë"): "~",
    Path("/home/zoë/R&D course"): "../..",
    Path("/tmp/cache 1/lessons"): "~/.cache/companion",
    Path("/tmp/lessons 2/rope"): ".",
}


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("Saved /tmp/lessons 2/rope/runs/a.", "Saved runs/a."),
        ("It is in /tmp/lessons 2/rope", "It is in ."),
        ("PosixPath('/tmp/cache 1/lessons/a')", "PosixPath('~/.cache/companion/a')"),
        ("No such file: '/tmp/lessons 2/rope/a'", "No such file: 'a'"),
        ("train 'data='/tmp/cache\\ 1/lessons/a", "train 'data='~/.cache/companion/a"),
        ("chat '/tmp/cache 1/lessons/a' --seed 1", "chat ~/.cache/companion/a --seed 1"),
        ("train 'init=/tmp/lessons 2/rope/a' 'b c'", "train init=a 'b c'"),
        ("chat '/tmp/lessons 2/rope/my run'", "chat 'my run'"),
        ("<code>chat &#x27;/home/zoë/R&amp;D course/a&#x27;</code>", "<code>chat ../../a</code>"),
        ('{"out": "/home/zo\\u00eb/a"}', '{"out": "~/a"}'),
        ("\x1b[32m/home/zoë/a.py:3\x1b[0m", "\x1b[32m~/a.py:3\x1b[0m"),
        ("File \x1b[36m\x1b[0m/tmp/a", "File \x1b[36m\x1b[0m$TMPDIR/a"),
        ("Packed into /tmp/cache \n1/lessons/a", "Packed into ~/.cache/companion/a"),
        ("PATH=/home/zoë/bin:/tmp/tmp1", "PATH=~/bin:$TMPDIR/tmp1"),
    ],
)
def test_a_path_becomes_the_readers(printed, shown):
    assert paths.found_in(printed, PLACES)
    assert paths.portable([{"text": printed}], PLACES) == [{"text": shown}]
    assert paths.found_in(shown, PLACES) == []


@pytest.mark.parametrize(
    "text",
    ["/var/tmp/a", "/tmpfs", "/home/zoëy", "</tmp>", "iVBORw0m/tmp/A+/tmp+", "say 'a b' now"],
)
def test_what_only_looks_like_one_is_left(text):
    assert paths.portable(text, PLACES) == text


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    name=st.text("ab é中&<'\"()$", min_size=1, max_size=8),
    spell=st.sampled_from([str, repr, json.dumps, shlex.quote]),
    escape=st.sampled_from([str, html.escape]),
)
def test_no_spelling_of_a_folder_survives(name, spell, escape):
    folder = Path(f"/secret/{name}x")
    shown = paths.portable(escape(f"Wrote {spell(f'{folder}/model')} now"), {folder: "~/.cache"})
    assert "secret" not in shown
    assert "~/.cache/model" in shown


def test_a_rewritten_command_still_finds_its_file_in_a_shell(tmp_path):
    (tmp_path / ".cache" / "companion").mkdir(parents=True)
    (tmp_path / ".cache" / "companion" / "a").write_text("found")
    command = paths.portable(shlex.join(["cat", "/tmp/cache 1/lessons/a"]), PLACES)
    home = {"HOME": str(tmp_path), "PATH": "/bin:/usr/bin"}
    assert subprocess.check_output(command, shell=True, env=home, text=True) == "found"


def test_a_lesson_that_ran_keeps_no_path_in_its_outputs_or_its_error(root):
    prints = code(
        "from pathlib import Path\nfrom companion.files import cache_folder\n"
        "print(Path('runs/a').absolute(), cache_folder() / 'b', Path.home(), companion.__file__)\n"
        "open(Path('gone').absolute())"
    )
    project, name = course(root, first=notebook(prints)), "notebooks/part/first"
    refresh(project, name, Outputs(project.build))
    saved = Outputs(project.build).file(name).read_text(encoding="utf-8")
    assert "runs/a ~/.cache/companion/b ~ ../../companion/__init__.py" in saved
    assert json.loads(saved)["error"].endswith("No such file or directory: 'gone'")
    assert paths.found_in(saved, paths.places(root)) == []


@pytest.mark.browser  # these run once the book is built
def test_the_built_book_shows_no_path_of_this_machine(book_folder):
    folders = [COURSE.root, Path.home(), Path(tempfile.gettempdir())]
    folders += [Path(sys.prefix)] if sys.prefix != sys.base_prefix else []
    files = [*book_folder.rglob("*.html"), book_folder / "_static" / "search-index.js"]
    assert len(files) > len(COURSE.lessons())
    found = []
    for file in files:
        text = file.read_text(encoding="utf-8")
        shown = paths.found_in(text, paths.places() | dict.fromkeys(folders, ""))
        # The cache and the work folders of `run.py test --all`, if they passed for temporary files.
        shown += re.findall(r"\$TMPDIR/(?:cache|lessons) \S+", text)
        found += [f"{file.name}: {path}" for path in shown]
    assert found == []
