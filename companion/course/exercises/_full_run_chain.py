"""Start a reader's chain several times, with stages that fail and a power that is cut."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from companion.course.exercise import Case, Slips

Stages = dict[str, list[str]]
Runner = Callable[[list[str]], int]

NAMES = ["text", "train", "sft", "export"]
ENDINGS = {"fails": 1, "is stopped": 130, "is killed": -9}
NOT_A_COMMAND = "`run` was not given a stage's command"


class PowerCut(BaseException):
    """Nothing that is written after this survives."""


def histories() -> Iterator[Case]:
    for about, *starts in [
        ("a chain that succeeds, and is started again", "all is well", "all is well"),
        ("a stage that fails, and a second start", "sft fails", "all is well"),
        ("a power cut, and a second start", "sft loses power", "all is well"),
        ("a stage that is stopped, with status 130", "train is stopped", "all is well"),
        ("a stage that is killed, with status -9", "text is killed", "export fails"),
        ("a finished stage whose command changes", "sft fails", "train has a new command"),
        ("a failed stage whose command is mended", "sft fails", "sft has a new command"),
        ("a chain with no stages", "there are no stages"),
    ]:
        yield Case(about, {"starts": starts})


def start_repeatedly(answer: Callable[..., Any], starts: list[str]) -> list[str]:
    """What each start did. Each gets a copy of the folder, so only files carry anything over."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as root:
        folders = [Path(root, str(number)) for number in range(len(starts) + 1)]
        folders[0].mkdir()
        return [_start(answer, event, *folders[i : i + 2]) for i, event in enumerate(starts)]


def _start(answer: Callable[..., Any], event: str, folder: Path, next_folder: Path) -> str:
    subject, _, what = event.partition(" ")
    stages = {name: [name, "--out", f"runs/{name}"] for name in NAMES if what != "are no stages"}
    if what == "has a new command":
        stages[subject].append("seed=1")
    ran: list[str] = []

    def run(command: list[str]) -> int:
        if not isinstance(command, list | tuple) or list(command) not in stages.values():
            raise TypeError(NOT_A_COMMAND)
        if not next_folder.exists():
            ran.append(command[0])
        if command[0] == subject and what == "loses power":
            shutil.copytree(folder, next_folder, dirs_exist_ok=True)
            raise PowerCut
        return ENDINGS.get(what, 0) if command[0] == subject else 0

    ending = ""
    try:
        ending = f"returned {answer({k: list(v) for k, v in stages.items()}, folder, run)}"
    except PowerCut:
        pass
    except ValueError as error:
        if type(error) is not ValueError or folder.name == "0":
            raise
        ending = "raised ValueError"
    if next_folder.exists():
        ending = "lost power"
    else:
        shutil.copytree(folder, next_folder)
    return f"ran {', '.join(ran) or 'nothing'} and {ending}"


def keeps_a_file(answer: Callable[..., Any], case: Case) -> str | None:
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        answer({"text": ["text"]}, Path(folder), lambda command: 0)
        return None if any(Path(folder).iterdir()) else MISTAKES["no record"]


def run_chain(stages: Stages, folder: Path, run: Runner) -> str | None:
    for name, command in stages.items():
        record = folder / f"{name}.done"
        if record.exists():
            if json.loads(record.read_bytes()) != command:
                raise ValueError(f"{name} has already finished, with another command.")
        elif run(command) == 0:
            record.write_text(json.dumps(command), encoding="utf-8")
        else:
            return name
    return None


def flawed(slips: Slips, stages: Stages, folder: Path, run: Runner) -> str | int | None:
    file = folder / "done.json"
    done = json.loads(file.read_bytes()) if file.exists() and "no record" not in slips else {}

    def save() -> None:
        file.write_text(json.dumps(done), encoding="utf-8")

    def note(name: str) -> None:
        done[name] = stages[name]
        if slips & {"only the latest", "only the latest, compared first"}:
            file.write_text(json.dumps({name: stages[name]}), encoding="utf-8")
        elif "saves at the end" not in slips:
            save()

    if "refuses a mend" in slips:
        first = folder / "stages.json"
        if first.exists() and json.loads(first.read_bytes()) != stages:
            raise ValueError("The commands have changed.")
        first.write_text(json.dumps(stages), encoding="utf-8")

    if "only the latest, compared first" in slips and any(done[n] != stages[n] for n in done):
        raise ValueError("A finished stage has changed.")

    failed: str | int | None = None
    for name in sorted(stages) if "sorted" in slips else stages:
        changed = name in done and (done[name] != stages[name] or "never equal" in slips)
        if changed and not slips & {"ignores a change", "reruns a change"}:
            raise ValueError(name)
        if name in done and not (changed and "reruns a change" in slips):
            if "stops at a finished one" in slips:
                break
            if "does not skip" not in slips:
                continue
        if "records first" in slips:
            note(name)
        status = run(stages[name])
        bad = status > 0 if "above 0" in slips else status == 1 if "only 1" in slips else status
        bad = not bad if "inverted" in slips else bad and "ignores the status" not in slips
        if not bad or "records a failure" in slips:
            note(name)
        if bad:
            failed = failed or (status if "returns the status" in slips else name)
        if (bad and "goes on" not in slips) or "one stage" in slips:
            break
    if "saves at the end" in slips:
        save()
    return None if "returns nothing" in slips else failed


MISTAKES = {
    "no record": "A second start runs the finished stages again. Write a record into `folder` "
    "after each one, and read it at the next start: a variable does not outlive the process.",
    "records first": "You record a stage before it runs, so one that fails or loses power is "
    "skipped next time. Record it after it has succeeded.",
    "records a failure": "You record a stage whatever its status, so a failed one is skipped next "
    "time. Look at the status first.",
    "goes on": "You go on after a stage has failed, so the next one reads unfinished files. "
    "Return at once.",
    "saves at the end": "Your record reaches the disk only when the function ends, and a power cut "
    "never lets it end. Write and close the file after every stage.",
    "ignores a change": "You skip a finished stage although its command has changed, so its old "
    "files pass for new ones. Record the command, compare, and raise `ValueError`.",
    "reruns a change": "You run a finished stage again when its command has changed, which could "
    "overwrite days of training. Raise `ValueError`.",
    "refuses a mend": "You refuse a new command even for a stage that has not finished, so a "
    "failed one can never be mended. Compare only the finished stages.",
    "never equal": "You raise `ValueError` for a finished stage whose command has not changed. Do "
    "you compare the file's text with a list? Read it back with `json.loads` first.",
    "above 0": "You take a negative status for success. It means that a signal killed the stage. "
    "Only 0 is success.",
    "only 1": "You take only status 1 for a failure. Every status but 0 is one.",
    "inverted": "You take status 0 for a failure. It is false in Python, but it means success.",
    "ignores the status": "You do not look at what `run` returns. A stage that fails raises "
    "nothing: its status is not 0.",
    "stops at a finished one": "You leave the loop at the first finished stage, so a second start "
    "never reaches the rest. Use `continue`.",
    "does not skip": "You find a finished stage's record, and then run it anyway. Use `continue`.",
    "only the latest": "Each stage's record replaces those before it, so a second start runs the "
    "earlier stages again. Keep them all.",
    "only the latest, compared first": "Your record holds only the stage that finished last, so a "
    "second start runs the earlier ones again. Write them all each time.",
    "returns the status": "You return the failed stage's status. Return its name.",
    "returns nothing": "You return None when a stage has failed, as if all had finished. Return "
    "that stage's name.",
    "one stage": "You return after one stage, even if it succeeded. Is a `return` in the loop?",
    "sorted": "You run the stages in alphabetical order. Keep the dictionary's own.",
}
