"""Lessons in real kernels."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from companion.course.book import lesson
from tests.book.sample import COURSE, code, course, notebook, prose
from tests.helpers import has_ended, wait_until
from tools import checks, execute
from tools.outputs import Outputs, package_digest

FIRST, SECOND = "notebooks/part/first", "notebooks/part/second"
DETACH = """
import pathlib, subprocess, sys
sleep = [sys.executable, "-c", "import time; time.sleep(3600)"]
trainer = subprocess.Popen(sleep, start_new_session=True)
pathlib.Path("draft").write_text(str(trainer.pid))
pathlib.Path("draft").rename("pid")
"""


@pytest.fixture
def other_kernel(tmp_path, monkeypatch):
    """The reader has a `python3` kernel of their own, which is not ours."""
    folder = tmp_path / "jupyter" / "kernels" / "python3"
    folder.mkdir(parents=True)
    spec = {"argv": ["no-such-python"], "display_name": "Other", "language": "python"}
    (folder / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))


def result_of(project, name):
    return Outputs(project.build).load(name, lesson.read(project.notebook(name)))


def wait_for_its_end(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        wait_until(lambda: has_ended(process))


def test_a_lesson_runs_in_this_python_in_an_empty_folder(root, other_kernel):
    look = f"import os, sys; print(sys.prefix == {sys.prefix!r}, os.listdir())"
    project = course(root, first=notebook(code(look)))
    outputs = Outputs(project.build)
    (outputs.work_folder(FIRST) / "runs").mkdir(parents=True)
    before = dict(os.environ)
    assert execute.refresh(project, FIRST, outputs) is None
    printed = "".join(output["text"] for output in result_of(project, FIRST).outputs[1])
    assert printed == "True []\n"
    assert dict(os.environ) == before


def test_a_failure_keeps_the_outputs_before_it_and_leaves_no_process(root):
    project = course(root, first=notebook(code(DETACH), code("1 / 0"), code("print('after')")))
    outputs = Outputs(project.build)
    assert execute.refresh(project, FIRST, outputs).startswith("Cell 4 raised ZeroDivisionError")
    kinds = [[o["output_type"] for o in cell] for cell in result_of(project, FIRST).outputs]
    assert kinds == [[], ["execute_result"], ["error"], []]
    wait_for_its_end(int((outputs.work_folder(FIRST) / "pid").read_text()))


def test_a_kernel_that_dies_is_a_failure_like_any_other(tmp_path):
    assert "Python died in cell 3" in execute.execute(
        notebook(code("import os; os._exit(1)")), tmp_path
    )


def test_a_cells_live_progress_reaches_the_terminal(tmp_path, monkeypatch):
    details = []

    @contextmanager
    def progress(title, total, **_):
        yield lambda done, detail: details.append(detail)

    monkeypatch.setattr(execute, "progress", progress)
    redraw = """
from IPython.display import HTML, display
display(HTML("start"), display_id=True).update(HTML("<style>b {}</style><b>step</b> 7 &lt; 9"))
"""
    content = notebook(prose("## Train"), code(redraw))
    assert execute.execute(content, tmp_path) is None
    assert details[-3:] == ["Train", "step 7 < 9", ""]
    assert "step" in content.cells[-1].outputs[0].data["text/html"]


def test_a_progress_bar_in_a_display_moves_ours():
    display = {"text/plain": "tiny: running", "text/html": '<progress value="10" max="40">'}
    assert execute.progress_in(display) == (0.25, "tiny: running (10 of 40)")


@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
def test_an_interrupted_lesson_stops_its_trainer_and_saves_nothing(root):
    project = course(root, first=notebook(code(DETACH + "trainer.wait()")))
    pid = Outputs(project.build).work_folder(FIRST) / "pid"
    command = [sys.executable, "-P", "-m", "tools"]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, encoding="utf-8") as run:
        wait_until(lambda: pid.exists() or run.poll() is not None)
        run.terminate()
        said = run.communicate()[1]
    assert run.returncode == 130, said
    assert said.splitlines()[-1] == "Interrupted."
    assert "Traceback" not in said
    wait_for_its_end(int(pid.read_text()))
    assert result_of(project, FIRST) is None


def test_staging_gives_each_lesson_a_folder_of_its_own(root, tmp_path):
    project = course(root, first=notebook(), second=notebook())
    staged = checks.stage(project, tmp_path / "stage")
    assert list(staged) == [FIRST, SECOND]
    assert all(list(path.parent.iterdir()) == [path] for path in staged.values())


@pytest.mark.slow
def test_one_nbmake_run_from_a_clean_cache_serves_the_book(root, other_kernel, monkeypatch):
    monkeypatch.setenv("COMPANION_CACHE", str(root))
    clean = "import os; os.path.exists(os.environ['COMPANION_CACHE'])"
    project = course(root, first=notebook(code("1 / 0"), code("2")), second=notebook(code(clean)))
    assert not checks.run_lessons(project, root / "cache")
    assert "ZeroDivisionError" in result_of(project, FIRST).error
    assert result_of(project, SECOND).outputs[1][0]["data"]["text/plain"] == "False"
    source = lesson.read(project.notebook(SECOND))
    assert Outputs(project.build).up_to_date(SECOND, source, package_digest(root))
    assert source.cells[-1].outputs == []


@pytest.mark.slow
def test_plain_nbmake_uses_this_python(root, other_kernel):
    course(root, first=notebook(code(f"import sys; assert sys.prefix == {sys.prefix!r}")))
    (root / "conftest.py").write_bytes((COURSE.root / "conftest.py").read_bytes())
    command = [sys.executable, "-P", "-m", "pytest", "--nbmake", "notebooks"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout + done.stderr


def test_a_failed_check_does_not_stop_the_others(capsys):
    assert checks.run_in_stages([{"lint": lambda: False}, {"types": lambda: True}]) == 1
    rows = [line.split()[:2] for line in capsys.readouterr().out.strip().splitlines()]
    assert rows == [["FAILED", "lint"], ["passed", "types"]]
    assert checks.run_in_stages([{"lint": lambda: True}]) == 0
