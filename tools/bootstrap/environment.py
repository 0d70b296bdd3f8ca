"""Make .venv and keep it at the tested versions, without ever replacing a reader's torch."""

import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

from . import torch_build
from .installer import GOOD_PIP, Installer

# For each command of run.py: what to call its install, and the extras that it needs.
NEEDS = {
    None: ("the opening lesson and the book", {"book"}),
    "lab": ("JupyterLab and the lessons' libraries", {"lab", "lessons"}),
    "book": ("the book and the lessons' libraries", {"book", "lessons"}),
    "test": ("the lessons' libraries and the test tools", {"book", "lab", "lessons", "test"}),
}
# These keep files outside site-packages, so a copy in a borrowed environment would not work.
NEVER_BORROWED = {"lab": ["jupyterlab", "ipywidgets", "anywidget"], "test": ["ruff"]}
# Python reads such files in order of name, and this one has to come last.
BORROWED = "zz-borrowed-torch.pth"
CONSTRAINTS, UNPINNED = "constraints.txt", "COMPANION_UNPINNED"
NEWEST_PINNED_PYTHON = (3, 14)  # for a later one, pip would have to compile NumPy and SciPy

DESCRIBE = """
import importlib.metadata, json, sys, sysconfig
print(json.dumps({
    "python": sys.version_info[:2],
    "packages": sysconfig.get_path("purelib"),
    "torch": next((d.version for d in importlib.metadata.distributions(name="torch")), None),
}))
"""


class InstallError(Exception):
    """The message names the cause and the cure."""


class Environment:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / ".venv"
        self.python = self.folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        self.stamp = self.folder / "course-installed"
        self.installer = Installer(root, self.python, self.folder / "install.log")
        self.pinned = os.environ.get(UNPINNED, "") in ("", "0")

    def prepare(self, command: str | None = None) -> None:
        """Install what this command needs. What earlier ones installed is kept up to date too."""
        what, extras = NEEDS[command]
        fingerprint, found, before = self.fingerprint(), self.describe(), self.read_stamp()
        if found and before.get("fingerprint") == fingerprint:
            if found["torch"] and extras <= set(before["extras"]):
                return
            self.pinned = self.pinned and before["pinned"]  # an opt-out lasts
        extras = extras | set(before.get("extras", []))

        self.stamp.unlink(missing_ok=True)
        found = found or self.create()
        if tuple(found["python"]) < (3, 11):
            raise InstallError(f"{self.folder} holds a Python before 3.11. Delete it and rerun.")
        if self.pinned and tuple(found["python"]) > NEWEST_PINNED_PYTHON:
            say(f"This Python is newer than {CONSTRAINTS}, so it gets newer versions, untested.")
            self.pinned = False
        self.installer.log.unlink(missing_ok=True)
        forget_half_installed(Path(found["packages"]))
        self.ensure_installers()
        torch = self.ensure_torch()
        self.install_course(what, sorted(extras), torch, Path(found["packages"]))
        stamp = {"fingerprint": fingerprint, "extras": sorted(extras), "pinned": self.pinned}
        self.stamp.write_text(json.dumps(stamp), encoding="ascii")

    def read_stamp(self) -> dict[str, Any]:
        """What the last whole install put into .venv."""
        try:
            return json.loads(self.stamp.read_bytes())
        except (OSError, ValueError):
            return {}

    def fingerprint(self) -> str:
        """Changes when .venv has to."""
        try:
            files = [(self.root / name).read_bytes() for name in ("pyproject.toml", CONSTRAINTS)]
        except FileNotFoundError as error:
            raise InstallError(f"{error.filename} is missing. Get the course again.") from error
        # The path counts too: an editable install does not follow a folder that is moved.
        return hashlib.sha256(b"".join([*files, os.fsencode(self.root)])).hexdigest()

    def pins(self) -> list[str]:
        return ["--constraint", CONSTRAINTS] if self.pinned else []

    def install_course(self, what: str, extras: list[str], torch: str, packages: Path) -> None:
        course = ["--editable", f".[{','.join(extras)}]", *self.pins()]
        # Where Python may not keep bytecode, each process would compile Transformers again.
        compiled = ["--compile-bytecode"] if sys.dont_write_bytecode and "lessons" in extras else []
        if self.installer.uv(f"Installing {what}", *course, *compiled):
            return
        # pip takes a borrowed package for an installed one.
        own = [name for extra in extras for name in NEVER_BORROWED.get(extra, [])]
        if own and (packages / BORROWED).exists():
            self.pip_or_fail(", ".join(own), "--ignore-installed", *own, *self.pins())
        # Naming torch's exact version leaves pip no way to replace it.
        self.pip_or_fail(what, *course, f"torch=={torch}")

    def pip_or_fail(self, what: str, *arguments: str) -> None:
        if self.installer.pip(f"Installing {what}, with pip", *arguments):
            return
        message = (
            f"Could not install {what}. {self.installer.quotation()}If the cause is the network, "
            "run the same command again, or name a mirror in PIP_INDEX_URL."
        )
        if self.pinned:
            message += (
                f" If a version in {CONSTRAINTS} does not suit this Python, system or torch, "
                f"set {UNPINNED}=1 to let the installer choose."
            )
        raise InstallError(message)

    def describe(self) -> dict[str, Any] | None:
        """What is in .venv, or None where its Python is missing or does not start."""
        if not (self.folder / "pyvenv.cfg").is_file():
            return None
        try:
            answer = subprocess.run([self.python, "-c", DESCRIBE], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
        return json.loads(answer.stdout.splitlines()[-1])

    def create(self) -> dict[str, Any]:
        say(f"Making {self.folder}. The installers' own output goes to install.log there.")
        # A link to a Python that is gone would survive `venv`. The packages stay.
        for link in self.python.parent.glob("python*"):
            if link.is_symlink():
                link.unlink()
        subprocess.call([sys.executable, "-m", "venv", "--without-pip", self.folder])
        if found := self.describe():
            return found
        raise InstallError(f"Could not make {self.folder}. Check that you may write there.")

    def ensure_installers(self) -> None:
        """pip is needed. Without its update or uv the install may still work, so it goes on."""
        has_pip = subprocess.run([self.python, "-m", "pip", "--version"], capture_output=True)
        add_pip = [str(self.python), "-m", "ensurepip", "--default-pip"]
        if has_pip.returncode and not self.installer.run("Adding pip", add_pip):
            raise InstallError(
                "This Python cannot put pip into a virtual environment. On Debian and Ubuntu, run "
                f"`sudo apt install python3.{sys.version_info[1]}-venv`, then the same command "
                "again."
            )
        self.installer.pip("Checking that pip is recent", GOOD_PIP)
        if not self.installer.find_uv():
            self.installer.pip(
                "Adding uv, a faster installer", "--only-binary=uv", "uv", *self.pins()
            )

    def ensure_torch(self) -> str:
        """Keep the torch in .venv, or else borrow this Python's, or else install one."""
        found = self.describe() or {}
        oldest = self.oldest_torch()
        if version := found["torch"]:
            if release(version) < release(oldest):
                raise InstallError(
                    f"{self.folder} has torch {version}, and the course needs {oldest} or later. "
                    "Upgrade it there, or delete that folder and run the same command again."
                )
            say(f"Keeping torch {version}.")
            return version

        outer = next(iter(importlib.metadata.distributions(name="torch")), None)
        if outer is None or tuple(found["python"]) != sys.version_info[:2]:
            self.install_torch()
        elif release(outer.version) < release(oldest):
            say(f"Your torch {outer.version} is older than {oldest}, so .venv gets its own.")
            self.install_torch()
        else:
            say(f"Keeping your torch {outer.version}: .venv will use it from where it is.")
            self.borrow(Path(str(outer.locate_file(""))), Path(found["packages"]))
        if version := (self.describe() or {}).get("torch"):
            return version
        raise InstallError(
            f"Could not install torch. {self.installer.quotation()}Install it with "
            f"`{self.python} -m pip`, as https://pytorch.org/get-started/locally/ says, then run "
            "the same command again."
        )

    def oldest_torch(self) -> str:
        project = tomllib.loads((self.root / "pyproject.toml").read_text(encoding="utf-8"))
        floors = (re.match(r"torch>=([\d.]+)", line) for line in project["project"]["dependencies"])
        return next((floor[1] for floor in floors if floor), "0")

    def borrow(self, torch_home: Path, packages: Path) -> None:
        """Let .venv see this Python's packages, behind its own.

        `--system-site-packages` would miss them when this Python is itself in a venv.
        """
        homes = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
        lines = [
            f"import site; site.addsitedir({home!a})\n"
            for home in dict.fromkeys([*homes, str(torch_home)])
        ]
        (packages / BORROWED).write_text("".join(lines), encoding="ascii")

    def install_torch(self) -> None:
        build = torch_build.choose_build()
        if build.advice:
            say(build.advice)
        if build.index == "amd":
            index = torch_build.index_url(build.index)
            if torch_build.reachable(index) and self.pip_torch(build, ["--index-url", index]):
                return
            say(
                f"Warning: {build.package} could not be installed from {index}, so the course "
                "will run on the CPU. To try the GPU again, delete .venv and run this again. "
                "COMPANION_AMD_INDEX can name a mirror."
            )
            build = torch_build.CPU

        source = []
        if build.index is not None:
            index = torch_build.index_url(build.index)
            if torch_build.reachable(index):
                source = ["--index-url", index]
            else:
                say(f"{index} cannot be reached, so torch comes from pip's usual index.")
                if not torch_build.fallback_drives(build):
                    say(
                        f"Warning: that build of torch cannot drive {build.hardware}, so the "
                        "course will run on the CPU. To use the GPU later, delete .venv and run "
                        "this again where that address can be reached, or with a mirror of it "
                        "named in COMPANION_TORCH_INDEX."
                    )
        self.pip_torch(build, source)

    def pip_torch(self, build: torch_build.Build, source: list[str]) -> bool:
        """With pip, since a reader's own settings for uv could outrank the index."""
        version = torch_build.TESTED_VERSION
        title = f"Installing torch for {build.hardware}" if source else "Installing torch"
        if self.installer.pip(title, f"{build.package}=={version}", *source):
            return True
        title = f"Trying the newest torch, since torch=={version} may predate this Python"
        return self.installer.pip(title, f"{build.package}>={self.oldest_torch()}", *source)


def forget_half_installed(packages: Path) -> None:
    """An installer writes INSTALLER after a package's files, yet trusts a package that lacks it."""
    for record in packages.glob("*.dist-info"):
        if not (record / "INSTALLER").exists():
            shutil.rmtree(record)


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
