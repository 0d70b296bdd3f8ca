"""`doctor --full`: train, kill, resume, fine-tune, generate and bench, and judge the numbers.

The steps are in `steps.py`. This process only starts them and reads what they leave.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from companion.console import note
from companion.files import read_records
from companion.processes import Outcome, call
from companion.run import RunFolder
from companion.workflows.doctor.machine import Finding
from companion.workflows.doctor.report import shareable

STEPS = {
    "update": "The optimizers' update",
    "train": "Training until a kill -9",
    "resume": "Resuming",
    "fine_tune": "Fine-tuning",
    "generate": "Generating",
    "bench": "The benchmark",
}
RUNS = ("train", "resume", "fine_tune")  # the steps that leave a run to be judged
# The most that rounding may explain, as a share. book/hardware.md has what it gives on a CPU.
TOLERANCES = {
    "float32": {"loss": 1e-4, "gradient": 1e-3, "weights": 0.01, "logits": 1e-3, "update": 1e-3},
    "float16": {"loss": 1e-3, "gradient": 0.01, "weights": 0.1, "logits": 0.02},
    "bfloat16": {"loss": 5e-3, "gradient": 0.05, "weights": 0.3, "logits": 0.1},
}
SUSPECTS = {
    "update": "It is off by {}. Suspect the fused AdamW kernel, or Muon's matrix products.",
    "loss": "The first loss is off by {}. Suspect the forward pass.",
    "gradient": "The first gradient's norm is off by {}. Suspect attention or the backward pass.",
    "weights": "The change in a weight is off by {}. If the optimizers' update passed, suspect "
    "attention or the backward pass.",
    "logits": "The logits are off by {}. Suspect attention.",
}
RESUMED = "The change in a weight is off by {}. If training passed, suspect the checkpoint."
CURES = dict.fromkeys(
    ["train", "fine_tune"],
    "Try model.attention=plain, tuned=false and dtype=float32 in turn, until a run has the losses "
    "that it has with devices=cpu.",
) | {
    "update": "Update the driver and PyTorch, or train on another device.",
    "generate": "Generate with --attention plain, or with --dtype float32.",
}
MOST_RANKS = 16  # each needs a row of the batch


@dataclass(frozen=True)
class Place:
    """One device, or several together."""

    name: str
    devices: str  # as a recipe names them
    dtype: str
    nproc: int = 1


class Examination:
    """The folder that the steps share, and the time that they have left."""

    def __init__(self, folder: str, seconds: float) -> None:
        self.folder, self.deadline = folder, time.monotonic() + seconds
        self.expected: dict[str, Any] = {}  # what `steps.reference` returned

    def limit(self, steps_left: int = 4) -> int:
        """A step may take a quarter of what is left, so that a hang leaves time for the rest."""
        return max(1, int((self.deadline - time.monotonic()) / min(steps_left, 4)))

    def call(self, function: str, *arguments: Any, seconds: float) -> Outcome:
        """Whatever the process writes goes into the folder, even if it is killed."""
        variables = dict.fromkeys(["COMPANION_CACHE", "TMPDIR", "TEMP", "TMP"], self.folder)
        return call(f"{__package__}{function}", *arguments, seconds=seconds, variables=variables)

    def take(self, step: str, place: Place, seconds: float) -> Finding:
        kind = "pretrain" if step in ("train", "resume") else step
        run = RunFolder(Path(self.folder, f"{kind} on {place.name.replace(':', ' ')}"))
        if step == "resume" and not run.checkpoint_steps():
            return Finding(step, "skipped", "Training left no checkpoint.", device=place.name)
        overrides = [f"devices={place.devices}", f"dtype={place.dtype}"]
        arguments = (self.folder, str(run.path), overrides, place.nproc)
        outcome = self.call(f".steps:{step}", *arguments, seconds=seconds)

        was_killed = step == "train" and (run.path / "killed").exists()
        if outcome.failure and not was_killed:
            return failed(step, STEPS[step], outcome, place.name)
        if step == "bench":
            return Finding(step, "ok", speed(outcome.results), device=place.name)
        try:
            found = differences(run, self.expected[step]) if step in RUNS else outcome.results
        except Exception as error:
            outcome.failure = f"what it wrote cannot be read: {error}"
            return failed(step, STEPS[step], outcome, place.name)
        return judge(step, place, found)


def examine_fully(seconds: float = 60) -> dict[str, Any]:
    """What `companion doctor --full --json` prints. It takes at most nine times `seconds`."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        exam = Examination(folder, 9 * seconds)
        note("Testing PyTorch and each device.")
        quick = exam.call(":examine_devices", seconds, seconds=exam.limit(2))
        findings = [Finding(**finding) for finding in quick.results.get("findings", [])]
        if quick.failure:
            findings.append(failed("devices", "Testing the devices", quick))
        alone, together = places(quick.results.get("devices", []), findings)
        if alone:
            findings += take_steps(exam, alone, together)
    return shareable(quick.results, findings, time.monotonic() - began)


def take_steps(exam: Examination, alone: list[Place], together: list[Place]) -> list[Finding]:
    """The devices take each step at the same time, so eight take little longer than one."""
    note("Working out the right numbers on the CPU.")
    reference = exam.call(".steps:reference", exam.folder, seconds=exam.limit())
    if reference.failure:
        return [failed("reference", "Plain training on the CPU", reference)]
    exam.expected = reference.results

    rounds = [(step, alone) for step in STEPS]
    rounds += [(step, together) for step in (*RUNS, "bench") if together]
    findings: list[Finding] = []
    for done, (step, where) in enumerate(rounds):
        note(f"{STEPS[step]}: {', '.join(place.name for place in where)}.")
        limit = exam.limit(len(rounds) - done)
        with ThreadPoolExecutor(len(where)) as pool:
            findings += pool.map(exam.take, repeat(step), where, repeat(limit))
    return findings


def places(
    devices: list[dict[str, Any]], findings: list[Finding]
) -> tuple[list[Place], list[Place]]:
    """Each device that computes at all, and then all of them as one place, if they can meet."""
    passed = {(finding.check, finding.device) for finding in findings if finding.status == "ok"}
    alone = [
        Place(device["device"], device["device"].removeprefix("cuda:"), device["dtype"])
        for device in devices
        if ("float32", device["device"]) in passed
    ]
    if ("all-reduce", None) not in passed:
        return alone, []
    if [place.name for place in alone] == ["cpu"]:
        return alone, [Place("2 CPU ranks", "cpu", "float32", 2)]
    if len(alone) < 2:
        return alone, []
    gpus = alone[:MOST_RANKS]
    dtype = "float16" if any(gpu.dtype == "float16" for gpu in gpus) else "bfloat16"
    numbers = ",".join(gpu.devices for gpu in gpus)
    return alone, [Place(f"{len(gpus)} GPUs", numbers, dtype, len(gpus))]


def differences(run: RunFolder, expected: dict[str, Any]) -> dict[str, float]:
    """How far off a run is. For the weights, that is the worst tensor's change since the start."""
    first = next(record for record in read_records(run.metrics) if record["step"] == 1)
    right = expected["records"][0]
    folders = (run.checkpoint(len(expected["records"])), expected["start"], expected["end"])
    found, start, end = (load_file(Path(folder, "model.safetensors")) for folder in folders)
    size = np.linalg.norm
    return {
        "loss": abs(first["loss"] / right["loss"] - 1),
        "gradient": abs(first.get("grad_norm", np.inf) / right["grad_norm"] - 1),
        "weights": float(np.max([size(found[n] - end[n]) / size(end[n] - start[n]) for n in end])),
    }


def judge(step: str, place: Place, found: dict[str, float]) -> Finding:
    if step == "resume":  # its first step was judged with the training
        found = {"weights": found["weights"]}
    dtype = "float32" if step == "update" else place.dtype  # weights are kept in float32
    for name, share in found.items():
        allowed = TOLERANCES[dtype][name]
        if (step, name) == ("fine_tune", "weights"):
            allowed *= 2  # Muon magnifies rounding twice as much as AdamW does
        if not share <= allowed:  # so that NaN fails
            amount = f"{share:.1e}, where {dtype} may be off by {allowed:.0e}"
            suspect = RESUMED if step == "resume" else SUSPECTS[name]
            message = f"{STEPS[step]} gives wrong numbers. {suspect.format(amount)}"
            return Finding(step, "problem", message, CURES.get(step, ""), device=place.name)
    shares = ", ".join(f"{name} {share:.1e}" for name, share in found.items())
    message = f"{STEPS[step]}, in {dtype}, matches float64 on the CPU: {shares}."
    return Finding(step, "ok", message, device=place.name)


def failed(check: str, what: str, outcome: Outcome, where: str | None = None) -> Finding:
    message = f"{what} {'hangs' if outcome.hung else 'fails'}: {outcome.failure}"
    cure = "If the machine is only slow or busy, raise --timeout." if outcome.hung else ""
    if check == "bench" and "out of memory" in outcome.failure:
        return Finding(check, "warning", message, "Train a smaller model.", device=where)
    return Finding(check, "problem", message, cure, device=where)


def speed(bench: dict[str, Any]) -> str:
    text = f"`{bench['recipe']}` on {bench['device']}: {bench['tokens_per_s']:,.0f} tokens/s, "
    text += f"{bench['mfu']:.0%} MFU, {bench['peak_memory'] / 1e9:.1f} GB"
    if "all_reduce" in bench:
        text += f". An all-reduce moves {bench['all_reduce']['bus_bytes_per_s'] / 1e9:.1f} GB/s"
    return f"{text}."
