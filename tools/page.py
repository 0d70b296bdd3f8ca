"""Turn a lesson and its outputs into the notebook that is rendered as its page."""

import html
from copy import deepcopy
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

import nbformat
from nbformat import NotebookNode

from companion.course.book import lesson
from tools.outputs import Result

COLAB = "https://colab.research.google.com"
GITHUB = "https://github.com/"
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
LIVE_VIEW = 'class="llama-live"'
FOLDS = {"solution": "the solution", "hide-input": "the code", "hide-cell": "this cell"}


def compose(notebook: NotebookNode, result: Result | None, buttons: str) -> NotebookNode:
    page = deepcopy(notebook)
    page.metadata.pop("widgets", None)
    page.metadata["language_info"] = {"name": "python", "pygments_lexer": "ipython3"}
    for index, cell in enumerate(lesson.code_cells(page)):
        saved = result.outputs[index] if result else []
        # Whichever lesson asks for the course's model first also shows it being trained.
        views = [each for each in saved if LIVE_VIEW in each.get("data", {}).get("text/html", "")]
        outputs = map(_static, views or saved)
        cell.outputs = [nbformat.from_dict(output) for output in outputs if output]
        _label_fold(cell)
    page.cells = [cell for cell in page.cells if not lesson.tagged(cell, "setup")]
    _insert_below_title(page, buttons + _notice(result))
    return page


def buttons(name: str, notebook: NotebookNode, repository: str, branch: str) -> str:
    """Download, and Colab if the repository is on GitHub: Colab opens no other."""
    file = quote(f"{name}.ipynb")
    href = "../" * name.count("/") + f"_sources/{file}"
    download = f'href="{href}" download="{html.escape(PurePosixPath(name).name)}.ipynb"'
    markup = f'<a class="lesson-button" {download}>Download notebook</a>'
    if repository.startswith(GITHUB):
        target = f"{COLAB}/github/{repository.removeprefix(GITHUB)}/blob/{quote(branch)}/{file}"
        markup += f'<a class="lesson-button" href="{html.escape(target)}">Open in Colab</a>'
        if lesson.installs_from(notebook) != repository:  # Colab gets the committed notebook
            setting = html.escape(f'REPOSITORY = "{repository}"')
            markup += f"<small>In Colab, set <code>{setting}</code> in the first cell.</small>"
    return f'<div class="lesson-buttons">{markup}</div>'


def _notice(result: Result | None) -> str:
    if result is None:
        return (
            '<div class="lesson-notice" data-lesson-state="waiting"><strong>This lesson has not '
            "been run yet,</strong> so its figures and results are missing. "
            "<code>python run.py book</code> runs the lessons in order and fills them in.</div>"
        )
    if result.error:
        return (
            '<div class="lesson-notice" data-lesson-state="failed"><strong>This lesson failed '
            "when it was run,</strong> so its results stop at the error. "
            f"<samp>{html.escape(' '.join(result.error.split())[:400])}</samp></div>"
        )
    return ""


def _static(output: dict[str, Any]) -> dict[str, Any] | None:
    """An output as it should be with no kernel behind it."""
    if "data" not in output:
        return output
    data = dict(output["data"])
    if data.pop(WIDGET_VIEW, None) and set(data) <= {"text/plain"}:
        return None  # only a live widget's repr is left, as with a download's progress bar
    picture = output.get("metadata", {}).get("image/png", {})
    if "alt" in picture and "image/png" in data and "text/html" not in data:
        # MyST-NB drops the alt text that IPython's `Image` carries.
        size = f' width="{picture["width"]}"' if "width" in picture else ""
        source = "data:image/png;base64," + "".join(data.pop("image/png").split())
        data["text/html"] = f'<img src="{source}" alt="{html.escape(picture["alt"])}"{size}>'
    return output | {"data": data}


def _label_fold(cell: NotebookNode) -> None:
    if what := next((what for tag, what in FOLDS.items() if lesson.tagged(cell, tag)), None):
        prompts = {"code_prompt_show": f"Show {what}", "code_prompt_hide": f"Hide {what}"}
        cell.metadata["mystnb"] = prompts | cell.metadata.get("mystnb", {})


def _insert_below_title(page: NotebookNode, markup: str) -> None:
    for cell in page.cells:
        if headings := lesson.headings(cell):
            end = headings[0].end()
            cell.source = f"{cell.source[:end]}\n\n{markup}\n\n{cell.source[end:]}"
            return
