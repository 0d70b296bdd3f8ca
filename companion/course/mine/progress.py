"""Where the reader's work is kept, and how far they have got."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from companion.course.lessons import originals
from companion.errors import CompanionError
from companion.files import read_json, refuse_newer, write_json

FOLDER_VARIABLE = "COMPANION_WORK"
RECORD = ".progress.json"
ORDER = Path(__file__).with_name("order.yaml")
CHECKED = re.compile(r"""\bcheck\(\s*["'](\w+\.\w+)["']""")


def work_folder(here: Path | None = None) -> Path:
    """Beside the lessons' folders. For a lesson on its own, as on Colab, it is that lesson's."""
    if not here and os.environ.get(FOLDER_VARIABLE):
        return Path(os.environ[FOLDER_VARIABLE]).expanduser().absolute()
    here = here or Path.cwd()
    if re.fullmatch(r"\d-[a-z]+", here.name):  # a part of the course, such as 2-build
        return here.parent
    # A command may be given in the folder above the reader's copies.
    places = (here, here / "my-lessons", here / "class-lessons", here / "notebooks")
    return next((place for place in places if (place / RECORD).exists()), here)


def read_record(folder: Path) -> dict[str, Any]:
    """`exercises` says which passed or failed, and `parts` what we wrote into my_llama.py."""
    record: dict[str, Any] = {"format_version": 1, "exercises": {}, "parts": {}}
    try:
        record |= read_json(folder / RECORD) if (folder / RECORD).exists() else {}
    except CompanionError as error:
        raise CompanionError(f"{error} Delete it to start a new record of your progress.") from None
    refuse_newer(record, 1, "progress", folder)
    return record


@contextmanager
def changing_record(folder: Path) -> Iterator[dict[str, Any]]:
    """Two notebooks may be checking answers at once, so this takes a lock."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".progress.lock"):
        record = read_record(folder)
        yield record
        write_json(folder / RECORD, record)


def lessons_in_order() -> list[dict[str, Any]]:
    """Each lesson's part, title, file and exercises."""
    found = []
    for part, names in yaml.safe_load(ORDER.read_bytes()).items():
        for name in names:
            cells = json.loads((originals() / "notebooks" / f"{name}.ipynb").read_bytes())["cells"]
            texts = ["".join(cell["source"]) for cell in cells]
            lesson = {
                "part": part,
                "title": texts[1].partition("\n")[0].removeprefix("# "),
                "file": f"{name}.ipynb",
                "exercises": list(dict.fromkeys(CHECKED.findall("\n".join(texts)))),
            }
            found.append(lesson)
    return found
