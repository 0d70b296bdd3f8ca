import os
import shlex
import shutil
import sys
from contextlib import suppress
from xml.etree import ElementTree

import nbformat
import pytest

from companion import Run, launch
from companion.course.book.kernel import own_kernel
from companion.files import append_record, cache_folder, drop_records_after, read_records
from companion.launch.handle import COURSE_LLAMA
from companion.launch.progress import describe_step, loss_curves
from tests.helpers import QUICK, SMALL, losses, running, train, train_arguments


def test_a_notebook_shows_a_bar_and_curves_in_one_output(tmp_path, text_file):
    from nbclient import NotebookClient

    overrides = [*SMALL, "eval_every=3", f"data.train={text_file}"]
    code = f"from companion import launch\nlaunch('tiny', *{overrides}).follow()"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    with own_kernel():
        NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    command, picture = notebook.cells[0].outputs
    assert command.text.startswith("companion train tiny")
    assert '<progress value="6" max="6"' in picture.data["text/html"]
    assert picture.data["text/html"].count("<circle") == 3
    assert Run(tmp_path / "runs/tiny").state == "finished"


def test_a_sample_stays_text_in_a_page(tmp_path, text_file):
    train(tmp_path, text_file)
    append_record(tmp_path / "samples.jsonl", {"step": 6, "prompt": "<i>", "text": "<script>"})
    html = Run(tmp_path)._repr_html_()
    assert "&lt;i&gt;<b>&lt;script&gt;" in html


@pytest.mark.parametrize("steps", [1, 7, 100_000])
def test_the_curves_stay_inside_the_picture(steps):
    metrics = [{"step": step, "loss": 9 / step} for step in range(1, steps + 1)]
    picture = ElementTree.fromstring(loss_curves(metrics, steps))
    points = [p.split(",") for p in picture.find("polyline").get("points").split()]
    assert 0 < len(points) < 500
    assert all(0 < float(x) < 480 and 0 < float(y) < 230 for x, y in points)


@pytest.mark.parametrize(
    ("measured", "drawn", "said"),
    [
        ({"accuracy": 0.75, "margin": 2}, ["loss", "accuracy"], "loss -0.010, accuracy 0.750,"),
        ({"reward": -3.5, "kl": 0.1}, ["reward"], "of 9, reward -3.500,"),
    ],
)
def test_pairs_show_their_accuracy_and_grpo_its_reward(measured, drawn, said):
    line = {"step": 9, "loss": -0.01, "tokens_per_s": 5} | measured
    metrics = [{"step": 0} | {f"val_{name}": value / 2 for name, value in measured.items()}, line]
    charts = ElementTree.fromstring(f"<div>{loss_curves(metrics, 9)}</div>")
    assert [chart.get("aria-label").split()[3] for chart in charts] == drawn
    _, y = map(float, charts[-1].find("polyline").get("points").split()[0].split(","))
    val_y = float(charts[-1].find("circle").get("cy"))
    assert 0 < y < 230 and 0 < val_y < 230
    assert (y < val_y) == (measured[drawn[-1]] > 0)  # up is more
    assert said in describe_step(line, 9)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_a_bar(tmp_path, text_file):
    screen, terminal = os.openpty()
    arguments, shown = train_arguments(tmp_path, text_file), b""
    with running(arguments, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}):
        os.close(terminal)
        with suppress(OSError):  # how Linux says that the other end has closed
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert "━━━" in shown.decode()
    assert "step 6 of 6" in shown.decode()


def test_a_line_that_a_crash_cut_short_is_ignored_and_then_dropped(tmp_path):
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(b'{"step":  1}\n{"step": 2}\n{"step": 3, "lo')
    assert read_records(log) == [{"step": 1}, {"step": 2}]
    drop_records_after(log, 3)
    assert log.read_bytes() == b'{"step":  1}\n{"step": 2}\n'


def test_an_interrupted_cell_says_one_line_and_running_it_again_follows_the_run(
    tmp_path, text_file
):
    from jupyter_client.manager import start_new_kernel

    overrides = [*SMALL, "steps=1000000", f"data.train={text_file}"]
    code = f"from companion import launch\nlaunch('tiny', *{overrides}).follow()"
    try:
        for _ in range(2):  # the second kernel is the first, restarted
            with own_kernel():
                manager, kernel = start_new_kernel(cwd=tmp_path)
            try:
                kernel.execute(code)
                while "running" not in str((seen := kernel.get_iopub_msg())["content"].get("data")):
                    assert seen["msg_type"] != "error", seen["content"]
                manager.interrupt_kernel()
                while (seen := kernel.get_iopub_msg())["msg_type"] != "error":
                    assert seen["msg_type"] != "stream"
            finally:
                kernel.stop_channels()
                manager.shutdown_kernel(now=True)
            [line] = seen["content"]["traceback"]
            assert line.startswith("The run goes on.") and "Run('runs/tiny').stop()" in line
            assert Run(tmp_path / "runs/tiny").state == "running"
    finally:
        Run(tmp_path / "runs/tiny").stop()


def test_the_printed_command_runs_as_pasted_on_another_machine(
    tmp_path, model_folder, text_file, monkeypatch, capsys, cli
):
    model = shutil.copytree(model_folder, cache_folder() / "course/0123abcd/tiny-sft/model")
    here = tmp_path / "my lessons"
    shutil.copytree(text_file.parent, here / "data")
    monkeypatch.chdir(here)
    settings = {"model": {"code": COURSE_LLAMA}, "data": {"train": here / "data"}}
    first = launch("tiny", *QUICK, init_from=model, out=here / "run", **settings).wait().metrics()
    command = capsys.readouterr().out
    assert "/" not in command

    monkeypatch.chdir(shutil.copytree(here / "data", tmp_path / "theirs/data").parent)
    monkeypatch.setattr("companion.workflows.course_model.course_model", {True: model_folder}.get)
    program, *arguments = shlex.split(command)
    assert (program, cli(*arguments).code) == ("companion", 0)
    assert losses(Run("run").metrics()) == pytest.approx(losses(first), abs=1e-5)
