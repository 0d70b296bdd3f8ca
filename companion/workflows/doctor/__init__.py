"""Can this machine train? Try it, and give the cure for whatever fails.

This process never imports PyTorch, which may be the very thing that crashes. Whatever may crash or
hang runs as a probe, in a process of its own.
"""

import importlib.util
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import constants

from companion.files import cache_folder
from companion.workflows.doctor.devices import judge_devices
from companion.workflows.doctor.drivers import judge_build
from companion.workflows.doctor.machine import Finding, Status, probe, read_machine

ENOUGH_FOR_LESSONS, ENOUGH_FOR_83M = 2 * 2**30, 10 * 2**30
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M"


def examine(seconds: float = 60) -> dict[str, Any]:
    """What `companion doctor --json` prints. A probe silent for `seconds` counts as hung."""
    with ThreadPoolExecutor() as pool:
        deepspeed, hub = pool.submit(judge_deepspeed, seconds), pool.submit(judge_hub, seconds)
        seen = examine_devices(seconds)
        seen["findings"] += map(asdict, [deepspeed.result(), *judge_disks(), hub.result()])
    return {
        "ok": all(finding["status"] != "problem" for finding in seen["findings"]),
        "python": platform.python_version(),
        "executable": sys.executable,
        "platform": platform.platform(),
        "cores": psutil.cpu_count(),
        "memory": psutil.virtual_memory().total,
        **seen,
    }


def examine_devices(seconds: float) -> dict[str, Any]:
    """The part about PyTorch and the devices, with which `doctor --full` also begins."""
    machine = read_machine()
    survey = probe(".machine:survey", seconds=seconds)
    findings = [*judge_build(machine, survey), *judge_devices(machine, survey, seconds)]
    return {
        "torch": survey.results.get("imported"),
        "devices": survey.results.get("devices", []),
        "findings": [asdict(finding) for finding in findings],
    }


def judge_deepspeed(seconds: float) -> Finding:
    if sys.platform != "linux":
        message = "DeepSpeed is installed on Linux only."
        return Finding("deepspeed", "skipped", message, "backend=fsdp also shards a model.")
    if not importlib.util.find_spec("deepspeed"):
        cure = "Only backend=deepspeed needs it. In the project's folder:"
        install = ['python -m pip install -e ".[deepspeed]"']
        return Finding("deepspeed", "skipped", "DeepSpeed is not installed.", cure, install)

    outcome = probe(":load_deepspeed", seconds=seconds)
    if outcome.failure:
        return Finding(
            "deepspeed",
            "warning",
            f"DeepSpeed does not load: {outcome.failure}",
            "Use backend=fsdp, or install it again for the PyTorch that you have now.",
            ["python -m pip install --force-reinstall --no-deps --no-cache-dir deepspeed"],
        )
    return Finding("deepspeed", "ok", f"DeepSpeed {outcome.results['version']} loads.")


def load_deepspeed() -> dict[str, str]:
    """A probe. Importing DeepSpeed builds nothing: it compiles an operator on its first use."""
    import deepspeed

    return {"version": deepspeed.__version__}


def judge_disks() -> Iterator[Finding]:
    places = [
        ("Runs", Path.cwd(), "give --out a folder elsewhere"),
        ("Packed data", cache_folder(), "set COMPANION_CACHE to a folder elsewhere"),
        ("Downloads", Path(constants.HF_HUB_CACHE).absolute(), "set HF_HOME to a folder elsewhere"),
    ]
    for what, folder, move in places:
        try:
            nearest = next(path for path in (folder, *folder.parents) if path.exists())
            tempfile.TemporaryFile(dir=nearest).close()
            free = shutil.disk_usage(nearest).free
        except (OSError, StopIteration) as error:
            reason = getattr(error, "strerror", "no such drive")
            message = f"{what}: cannot write in {folder} ({reason})."
            yield Finding("disk", "problem", message, f"Get the right to, or {move}.")
            continue
        message = f"{what}: {free / 2**30:,.1f} GiB free in {folder}."
        if free >= ENOUGH_FOR_83M:
            yield Finding("disk", "ok", message)
            continue
        status: Status = "warning" if free >= ENOUGH_FOR_LESSONS else "problem"
        cure = f"Allow 2 GiB for the lessons, and 10 for the 83m recipe. Make room, or {move}."
        yield Finding("disk", status, message, cure)


def judge_hub(seconds: float) -> Finding:
    """Ask the configured endpoint, and nothing else, about the model that the lessons use."""
    if constants.HF_HUB_OFFLINE:
        message = "Offline mode is on, so only what is already downloaded can be used."
        return Finding("hub", "skipped", message, "To download, unset HF_HUB_OFFLINE.")
    failure = probe(":ask_hub", seconds=min(seconds, 20)).failure
    if not failure:
        return Finding("hub", "ok", f"The hub answers at {constants.ENDPOINT}.")

    message = f"The hub at {constants.ENDPOINT} cannot be used: {failure}"
    if "401 Unauthorized" in failure:
        cure = "It refuses your token. Unset HF_TOKEN if that is stale, or log in again."
        return Finding("hub", "warning", message, cure, ["hf auth login --force"])
    if "CERTIFICATE" in failure.upper():
        cure = "If a proxy inspects your traffic, name its certificate in SSL_CERT_FILE."
    else:
        cure = "Name a mirror in HF_ENDPOINT, or a proxy in HTTPS_PROXY."
    return Finding("hub", "warning", message, f"{cure} The tiny recipes need no network.")


def ask_hub() -> Iterator[tuple[str, bool]]:
    """A probe. It raises if the hub does not answer."""
    from companion.hub import SECONDS_TO_ANSWER, hub_client

    yield "imported", True
    hub_client().model_info(HUB_MODEL, timeout=SECONDS_TO_ANSWER)
