"""Render the book from the outputs saved so far. Nothing is executed here."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from filelock import FileLock

from companion.errors import CompanionError
from tools.project import Project

RENDER_ONLY = "_COMPANION_RENDER_ONLY"  # tells the extension to leave waiting lessons waiting


def render(project: Project, strict: bool = False) -> list[str]:
    """Write _build/html, and return the warnings. `strict` starts afresh and allows none."""
    return _jupyter_book(project, project.build, strict, [])


def render_alone(project: Project, name: str, build: Path) -> list[str]:
    """Render a book of one page, listed in _toc.yml or not, into another `_build` folder."""
    config = project.config()
    # Every other page is missing here. The conventions check a lesson's links instead.
    config["sphinx"]["config"]["suppress_warnings"] = ["myst.domains", "myst.xref_missing"]
    build.mkdir(parents=True, exist_ok=True)
    options = []
    for option, settings in (("config", config), ("toc", {"format": "jb-book", "root": name})):
        (build / f"{option}.yml").write_text(yaml.safe_dump(settings), encoding="utf-8")
        options += [f"--{option}", str(build / f"{option}.yml")]
    return _jupyter_book(project, build, False, [*options, "--all"])


def _jupyter_book(project: Project, build: Path, strict: bool, options: list[str]) -> list[str]:
    command = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()", "build"]
    command += [str(project.root), "--path-output", str(build.parent), "--quiet", *options]
    build.mkdir(parents=True, exist_ok=True)
    with FileLock(build / "render.lock"):
        if strict:
            command += ["--warningiserror", "--keep-going"]
            for folder in ("html", ".doctrees", "jupyter_execute"):
                shutil.rmtree(build / folder, ignore_errors=True)
        done = subprocess.run(
            command,
            env=os.environ | {RENDER_ONLY: "1", "PYTHONUTF8": "1", "NO_COLOR": "1"},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    # Jupyter Book follows Sphinx's account of a failure with a traceback of its own.
    report = re.split(
        r"(?m)^(?=Traceback \(most recent call last\):\n  File \"<string>)", done.stderr
    )
    report_text = re.sub(r"\x1b\[[\d;]*m", "", report[0].strip() or done.stderr).strip()
    if done.returncode:
        raise CompanionError(f"The book did not build:\n{report_text}")
    return report_text.splitlines()
