"""The toolkit as a learner meets it: in real JupyterLab, and on a page with no kernel."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from companion import course
from companion.course.book import lesson
from companion.course.book.kernel import own_kernel
from companion.errors import CompanionError
from tests.helpers import wait_until
from tools.browser import chromium, find_chromium, visit

pytestmark = pytest.mark.browser

LESSON = Path(__file__).parents[2] / "notebooks" / "2-build" / "attention.ipynb"
PATIENCE = 120_000  # milliseconds
SETTINGS = {
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


@pytest.fixture(scope="module")
def browser():
    try:
        find_chromium()
    except CompanionError as error:
        pytest.skip(str(error))
    with chromium() as browser:
        yield browser


@contextmanager
def jupyterlab(folder):
    """Yield the address of `lesson.ipynb`, on a private server on loopback."""
    for plugin, values in SETTINGS.items():
        file = folder / ".settings" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    private = {
        "JUPYTER_CONFIG_DIR": folder / ".config",
        "JUPYTER_DATA_DIR": folder / ".data",
        "JUPYTER_RUNTIME_DIR": folder / ".runtime",
        "JUPYTERLAB_SETTINGS_DIR": folder / ".settings",
        "JUPYTERLAB_WORKSPACES_DIR": folder / ".workspaces",
    }
    token = secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--IdentityProvider.token={token}", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.news_url=None", "--ServerApp.port=0"]
    with own_kernel():
        environment = os.environ | {name: str(path) for name, path in private.items()}
        server = subprocess.Popen(command, cwd=folder, env=environment)
        try:
            # It writes this page after the .json.
            wait_until(lambda: any(folder.glob(".runtime/jpserver-*.html")) or server.poll())
            port = json.loads(next(folder.glob(".runtime/jpserver-*.json")).read_text())["port"]
            yield f"http://127.0.0.1:{port}/lab/tree/lesson.ipynb?token={token}"
        finally:
            server.terminate()
            server.wait()


def run_all(page):
    expect(page.get_by_text("| Idle")).to_be_visible(timeout=PATIENCE)
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator('.lm-Menu-item[data-command="runmenu:run-all"]').click()


def answer(page, body):
    """Type over the first exercise, then run it and its check."""
    page.locator(".jp-CodeCell .cm-content", has_text="def my_scores").click()
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.insert_text(f"def my_scores(q, k):\n    {body}")
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-Cell.jp-mod-active")).to_contain_text("course.check(")
    page.keyboard.press("Shift+Enter")


def test_a_learner_fails_reads_why_passes_and_moves_a_slider(browser, tmp_path):
    notebook = lesson.read(LESSON)
    end = next(i for i, cell in enumerate(notebook.cells) if lesson.tagged(cell, "solution"))
    del notebook.cells[end + 1 :]
    lesson.write(tmp_path / "lesson.ipynb", notebook)

    with jupyterlab(tmp_path) as address, visit(browser, address) as seen:
        page = seen.page
        run_all(page)
        card = page.locator(".llama-card")
        expect(card).to_contain_text("Not attempted", timeout=PATIENCE)
        expect(page.get_by_text("def solution_scores")).to_be_hidden()

        answer(page, "return q @ k.transpose(-2, -1)")
        expect(card).to_contain_text("not divided by √d", timeout=PATIENCE)
        answer(page, "return q @ k.T / 8")
        expect(card).to_contain_text("return q @ k.T / 8", timeout=PATIENCE)
        answer(page, "return q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5")
        expect(card).to_contain_text("Passed", timeout=PATIENCE)

        view = page.locator(".widget-html-content")  # only the kernel can change this
        expect(view).to_contain_text("alive 0.02")
        page.locator(".widget-slider .noUi-handle").first.press("ArrowRight")
        expect(view).to_contain_text("alive 0.44", timeout=PATIENCE)
        assert not seen.outside


def test_static_sliders_work_with_no_kernel_and_no_network(browser):
    slider = course.slider(lambda a, b: f"{a} and {b}", alt="A pair", a=[1, 2, 3], b=["x", "<y>"])
    with browser.new_context(offline=True) as tab:
        page = tab.new_page()
        page.set_content(slider.static() * 2)
        page.locator("input").nth(0).press("End")
        page.locator("input").nth(1).press("ArrowRight")
        expect(page.locator(".llama-frame")).to_have_text(["3 and <y>", "1 and x"])
        expect(page.locator(".llama-control b")).to_have_text(["3", "<y>", "1", "x"])
