import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from urllib.error import URLError
from urllib.request import urlopen

import pytest

from companion.course.book import lesson
from tests.book.sample import ADDRESS, code, course, notebook, replace, solution
from tests.helpers import wait_until
from tools.lab import make_copies
from tools.repository import stamp

NAME = "notebooks/part/first"


@pytest.fixture
def project(root):
    return course(root, first=notebook(code("answer = ..."), solution("answer = 42")))


@pytest.fixture
def mine(root):
    return root / "my-lessons" / "part" / "first.ipynb"


def test_copies_carry_the_configured_address(project, mine, monkeypatch):
    monkeypatch.setenv("COMPANION_REPOSITORY", ADDRESS)
    assert make_copies(project, solutions=True) == []
    assert lesson.installs_from(lesson.read(mine)) == ADDRESS
    assert "answer = 42" in mine.read_text()


def test_the_readers_work_and_a_new_address_are_not_updates(project, mine):
    make_copies(project, solutions=True)
    work = mine.read_text().replace("answer = ...", "answer = 41")
    mine.write_text(work)
    stamp(project, ADDRESS)
    assert make_copies(project, solutions=True) == []
    assert mine.read_text() == work


def test_an_update_arrives_beside_the_copy_and_overwrites_nothing(project, mine):
    make_copies(project, solutions=True)
    before = mine.read_bytes()
    replace(project, NAME, "Why.", "A better why.")
    (message,) = make_copies(project, solutions=True)
    (update,) = mine.parent.glob("first-update-*.ipynb")
    assert update.name in message
    assert "A better why." in update.read_text()

    work = update.read_text().replace("answer = ...", "answer = 41")
    update.write_text(work)
    assert make_copies(project, solutions=True) == [message]
    replace(project, NAME, "A better why.", "The best why.")
    make_copies(project, solutions=True)
    assert (mine.read_bytes(), update.read_text()) == (before, work)

    (newest,) = set(mine.parent.iterdir()) - {mine, update}
    newest.replace(mine)
    assert make_copies(project, solutions=True) == []


def test_a_damaged_copy_is_kept_and_a_sound_one_put_beside_it(project, mine):
    make_copies(project, solutions=True)
    mine.write_text("{ half a notebook")
    assert len(make_copies(project, solutions=True)) == 1
    assert mine.read_text() == "{ half a notebook"


def test_a_class_gets_no_solutions_even_after_the_teacher_made_copies(project, root):
    make_copies(project, solutions=True)
    make_copies(project, solutions=False)
    handout = (root / "class-lessons" / "part" / "first.ipynb").read_text()
    assert "answer = ..." in handout
    assert "answer = 42" not in handout


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows cannot ask JupyterLab to stop with a signal")
def test_jupyterlab_serves_the_copies_with_this_python(project, root, tmp_path):
    settings = {"JUPYTER_CONFIG_DIR": str(tmp_path), "JUPYTER_DATA_DIR": str(tmp_path)}
    (tmp_path / "jupyter_lab_config.py").write_text("c.LabApp.open_browser = False")
    command = [sys.executable, "-P", "-m", "tools", "lab"]
    with subprocess.Popen(
        command, cwd=root, env=os.environ | settings, stderr=subprocess.PIPE, encoding="utf-8"
    ) as lab:
        try:
            lines = (re.search(r"(http://127.0.0.1:\d+)\S*(\?token=\w+)", x) for x in lab.stderr)
            address, token = next(filter(None, lines)).groups()

            def get(path):
                def answer():  # it prints its address just before it listens
                    with suppress(URLError), urlopen(f"{address}/api/{path}{token}") as response:
                        return json.load(response)

                return wait_until(answer)

            assert get("kernelspecs")["kernelspecs"]["python3"]["spec"]["argv"][0] == sys.executable
            assert get("contents/my-lessons/part/first.ipynb")["type"] == "notebook"
        finally:
            lab.terminate()
            lab.communicate()
    assert lab.returncode == 0
