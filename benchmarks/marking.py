"""Marking a class's copies of Part 2 with `companion check FOLDER --csv FILE`, as it comes.

python -m benchmarks.marking [--students 30] [--seed 0] [--keep FOLDER]

The students are made up. Each has a skill, and by it gives each exercise a right answer, a wrong
one or none. The answers are those in tests/course/answers and the lessons' solutions. Three
have a broken notebook: one cut short, one endless and deaf to interrupts, one crashing. Every mark
is compared with the planned one. To use two cores of a larger machine: `taskset -c 0,1`.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from companion.course.book import lesson
from tests.course.student import NOTEBOOKS, answers, exercises_in

ENDLESS = """\
while True:
    try:
        {name} = sum(range(1000))
    except BaseException:
        pass
"""
CRASHING = "import ctypes\n{name} = ctypes.string_at(0)"
BREAKAGES = ("cut short", ENDLESS, CRASHING)


def hand_in(
    path: Path, out: Path, skill: float, breakage: str, rng: random.Random
) -> dict[str, str]:
    """Write one student's copy of a lesson. Return the marks that it deserves."""
    notebook, deserved = lesson.read(path), {}
    stubs = list(exercises_in(notebook))
    for stub, asked, solution in stubs:
        typed = []
        for exercise, name in asked.items():
            right, wrong = answers(exercise, name)
            chances = {
                "passed": skill,
                "failed": 0.7 * (1 - skill),
                "not attempted": 0.3 * (1 - skill),
            }
            (deserved[exercise],) = rng.choices(list(chances), list(chances.values()))
            if deserved[exercise] == "passed":
                typed.append(rng.choice([*right, solution] if len(asked) == 1 else right))
            elif deserved[exercise] == "failed":
                typed.append(rng.choice(wrong))
        if typed:  # the comment makes each student's cell unlike everyone else's
            stub.source = "\n\n".join([f"# {out}", *typed])
    if breakage in (ENDLESS, CRASHING):
        stub, asked, _ = stubs[0]
        exercise, name = next(iter(asked.items()))
        stub.source, deserved[exercise] = breakage.format(name=name), "failed"
    lesson.write(out, lesson.reader_copy(notebook, "", solutions=False))
    if breakage == "cut short":
        out.write_bytes(out.read_bytes()[:5000])
        return dict.fromkeys(deserved, "missing")
    return deserved


def make_class(folder: Path, size: int, rng: random.Random) -> dict[str, dict[str, str]]:
    paths = sorted(NOTEBOOKS.glob("2-build/*.ipynb"))
    lessons = [path for path in paths if not path.stem.startswith("project")]
    broken = rng.sample(range(size), len(BREAKAGES))
    deserved: dict[str, dict[str, str]] = {}
    for number in range(size):
        name, skill, victim = f"student {number:02}", rng.uniform(0.4, 0.95), rng.choice(lessons)
        breakage = BREAKAGES[broken.index(number)] if number in broken else ""
        deserved[name] = {}
        for path in paths:
            out = folder / name / "notebooks" / "2-build" / path.name
            deserved[name] |= hand_in(path, out, skill, breakage if path == victim else "", rng)
    return deserved


def timed(command: list[str]) -> tuple[float, float]:
    """Wall and CPU seconds. The forks are not our children, so ask the processes themselves."""
    began, used = time.perf_counter(), {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as marker:
        while marker.poll() is None:
            with suppress(psutil.Error):
                top = psutil.Process(marker.pid)
                for process in (top, *top.children()):
                    used[process.pid] = sum(process.cpu_times()[:4])  # with its ended children
            time.sleep(0.2)
    if marker.returncode:
        sys.exit(f"`companion check` ended with status {marker.returncode}.")
    return time.perf_counter() - began, sum(used.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--students", type=int, default=30, help="At least 3.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="Make the class in this folder, and leave it.")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder, table = arguments.keep or Path(scratch, "class"), Path(scratch, "marks.csv")
        deserved = make_class(folder, arguments.students, random.Random(arguments.seed))
        n_notebooks = len(list(folder.rglob("*.ipynb")))
        command = [sys.executable, "-m", "companion", "check", str(folder), "--csv", str(table)]
        wall, cpu = timed(command)
        with table.open(encoding="utf-8-sig", newline="") as file:
            rows = {row["student"]: row for row in csv.DictReader(file)}

    planned = [(who, name, mark) for who, own in deserved.items() for name, mark in own.items()]
    wrong = [(who, name, mark) for who, name, mark in planned if rows[who][name] != mark]
    for who, name, mark in wrong:
        print(f"{who}, {name}: {rows[who][name]}, and should be {mark}")
    print(f"{len(deserved)} students, {n_notebooks} notebooks, {len(planned)} marks")
    print(", ".join(f"{n} {mark}" for mark, n in Counter(m for *_, m in planned).items()))
    print(f"{wall:.1f} s of wall time, {cpu:.1f} s of CPU time, {len(wrong)} wrong marks")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
