"""Run pip or uv behind one line of progress, and keep what they print in a log."""

import ast
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

# An older pip, such as Debian 12's, refuses PyTorch's index, which spells some names in two ways.
GOOD_PIP = "pip>=24"
QUOTED_LINES = 15
SECONDS_BETWEEN_DOTS = 5
# uv reads none of pip's settings, so a reader's mirror has to be passed on to it.
UV_NAMES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "ALL_PROXY",
}


class Installer:
    """Each method is one stage of an install, and returns whether it worked."""

    def __init__(self, root: Path, python: Path, log: Path) -> None:
        self.root, self.python, self.log = root, python, log
        self.stage_start = 0  # where in the log the latest stage begins

    def pip(self, title: str, *arguments: str) -> bool:
        command = [str(self.python), "-m", "pip", "install", "--disable-pip-version-check"]
        return self.run(title, [*command, *arguments])

    def find_uv(self) -> str | None:
        return shutil.which("uv", path=self.python.parent) or shutil.which("uv")

    def uv(self, title: str, *arguments: str) -> bool:
        """It never installs torch: it cannot see a borrowed one, and would fetch another."""
        if not (uv := self.find_uv()):
            return False
        without_torch = self.log.with_name("without-torch.txt")
        without_torch.write_text("torch; sys_platform == 'never'\n", encoding="ascii")
        command = [uv, "pip", "install", "--python", str(self.python), *arguments]
        command += ["--override", str(without_torch.relative_to(self.root))]

        settings = self.pip_settings()
        if settings.get("no-index", "0").lower() not in ("0", "false", "no", "off"):
            command.append("--no-index")
        if "find-links" in settings:
            settings["find-links"] = ",".join(settings["find-links"].split())
        variables = {UV_NAMES[key]: value for key, value in settings.items() if key in UV_NAMES}
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # search every index, as pip does
        return self.run(title, command, variables | dict(os.environ))

    def pip_settings(self) -> dict[str, str]:
        """From pip's files and variables. It lists them as `global.index-url='...'`."""
        command = [str(self.python), "-m", "pip", "config", "list"]
        listed = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
        settings = {}
        for section in ("global.", "install.", ":env:."):  # a later one wins
            for line in listed.splitlines():
                if line.startswith(section):
                    key, _, value = line.removeprefix(section).partition("=")
                    settings[key] = " ".join(ast.literal_eval(value).split())
        return settings

    def run(self, title: str, command: list[str], variables: dict[str, str] | None = None) -> bool:
        with self.log.open("ab", buffering=0) as log:
            log.write(f"\n== {title} ==\n".encode())
            self.stage_start = log.tell()
            with subprocess.Popen(
                command,
                cwd=self.root,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            ) as process:
                self.show_progress(title, process)
        return process.returncode == 0

    def show_progress(self, title: str, process: subprocess.Popen) -> None:
        """A terminal gets the seconds and the installer's latest line. A file gets dots."""
        live, started = sys.stderr.isatty(), time.monotonic()
        width = shutil.get_terminal_size().columns - 1
        write(f"{title} ...")
        while process.poll() is None:
            try:
                process.wait(0.5 if live else SECONDS_BETWEEN_DOTS)
            except subprocess.TimeoutExpired:
                latest = "".join(self.last_lines()[-1:]).strip()
                line = f"{title} ... {time.monotonic() - started:.0f} s  {latest}"
                write(f"\r{line[:width]:<{width}}" if live else ".")
        if live:
            write(f"\r{'':<{width}}\r{title} ...")
        outcome = "failed after" if process.returncode else "done in"
        write(f" {outcome} {time.monotonic() - started:.0f} s\n")

    def last_lines(self) -> list[str]:
        printed = self.log.read_bytes()[self.stage_start :].decode(errors="replace")
        return [line for line in printed.splitlines() if line.strip()][-QUOTED_LINES:]

    def quotation(self) -> str:
        """How the latest stage ended, for an error message."""
        lines = "".join(f"    {line}\n" for line in self.last_lines())
        return f"The installer said:\n{lines}All of its output is in {self.log}.\n"


def write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
