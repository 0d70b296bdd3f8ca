"""The report of `doctor --full`: Markdown for strangers to read, with nothing personal in it."""

import getpass
import itertools
import os
import platform
import re
import socket
import textwrap
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from companion.workflows.doctor.machine import Finding

# An error may quote anything, so whatever has one of these forms is taken out.
PRIVATE = [
    r"'[^'\s]*[\\/][^']*'|\"[^\"\s]*[\\/][^\"]*\"",  # a path in quotes
    # Any other path or URL, but for three that cures name. A folder's name may have spaces.
    r"(?<!\S)(?!/dev/(kfd|dri|shm)[.,]?(\s|$))\S*[\\/]((\S* ){1,3}(?!/dev/)\S*[\\/])*\S*",
    r"\S+@\S+",
    r"\b\d{1,3}(\.\d{1,3}){3}\b",  # IPv4
    r"(?<![\w:])[0-9a-f]{0,4}(:[0-9a-f]{0,4}){2,}(?![\w:])",  # IPv6, and a card's address
    r"(?<![\w.-])(?!torch\.)([\w-]+\.){2,}[a-z]{2,}\b|[\w.-]+:\d{2,5}\b",  # another host
    r"\b(GPU-|MIG-)?[0-9a-f]{8}(-[0-9a-f]{4,12}){4}\b",  # a UUID
    r"\bhf_\w+|\b(serial|token|bearer|password)( number)?[:= ]+\S*\d\S*",
    r"[\w-]*((?=[a-z]*\d)[a-z\d]{12,}|[a-z]{32,})[\w-]*",  # a key, or a serial number
]


def scrub(text: str) -> str:
    """Take out paths, addresses and keys, our own names, and the value of every variable."""
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    with suppress(OSError, KeyError, RuntimeError):  # a container's user may have no name
        names |= {getpass.getuser(), Path.home().name, str(Path.home()), str(Path.cwd())}
    for name, value in os.environ.items():
        text = re.sub(rf"\b({re.escape(name)}=)'?{re.escape(value)}'?", r"\1…", text)
        names |= {line for line in value.splitlines() if len(line) > 3}
    names = {name for name in names if name.lower() not in ("", "true", "false")}

    # The start of a path keeps a slash, so that the patterns still find the rest of it.
    for name in sorted(names, key=len, reverse=True):
        blank = "…/…" if re.search(r"[\\/]", name) else "…"
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", blank, text, flags=re.IGNORECASE)
    for pattern in PRIVATE:
        text = re.sub(pattern, "…", text, flags=re.IGNORECASE)
    return text


def shareable(seen: dict[str, Any], findings: list[Finding], seconds: float) -> dict[str, Any]:
    """`seen` is from `examine_devices`. A finding that is `ok` quotes nobody, and is kept whole."""
    safe = [
        f if f.status == "ok" else replace(f, message=scrub(f.message), cure=scrub(f.cure))
        for f in findings
    ]
    return {
        "ok": all(finding.status != "problem" for finding in findings),
        "companion": version("build-a-llama"),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "cores": psutil.cpu_count(),
        "memory": psutil.virtual_memory().total,
        "torch": seen.get("torch"),
        "devices": seen.get("devices", []),
        "findings": [asdict(finding) for finding in safe],
        "seconds": round(seconds),
    }


def as_markdown(report: dict[str, Any]) -> str:
    tried = ", ".join(device["device"] for device in report["devices"] if device["trains"])
    verdict = f"passed on {tried}" if report["ok"] else "FAILED"
    lines = [
        f"## `companion doctor --full` {verdict}",
        "",
        f"- companion {report['companion']}, Python {report['python']}, {report['platform']}, "
        f"{report['cores']} cores, {report['memory'] / 2**30:.0f} GiB",
    ]
    for device in report["devices"]:
        facts = ", ".join(filter(None, map(device.get, ("name", "architecture", "dtype"))))
        lines.append(f"- {device['device']}: {facts}")
    lines += [f"- It took {report['seconds']} s", ""]

    passed = []
    places = [finding["device"] for finding in report["findings"]]
    for finding in sorted(report["findings"], key=lambda each: places.index(each["device"])):
        where, check = finding["device"] or "machine", finding["check"].replace("_", "-")
        if finding["status"] == "ok":
            passed.append(f"| {where} | {check} | {finding['message']} |")
            continue
        # In a code block, an error's text cannot be taken for Markdown.
        text = textwrap.wrap(finding["message"], 90) + textwrap.wrap(finding["cure"], 90)
        block = [line.replace("`", "'") for line in text] + finding["commands"]
        lines += [f"**{finding['status'].title()}: {check}, {where}**", ""]
        lines += ["```text", *block, "```", ""]
    if passed:
        lines += ["| Where | Passed | Result |", "|---|---|---|", *passed, ""]
        lines += ["A difference is a share of the right value, so 1e-02 is 1%.", ""]
    return "\n".join(lines)


def save(text: str) -> Path:
    """Write `doctor-report.md` here or, if that name is taken, `doctor-report-2.md` and so on."""
    for number in itertools.count(1):
        path = Path("doctor-report.md" if number == 1 else f"doctor-report-{number}.md")
        with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
            file.write(text)
            break
    return path
