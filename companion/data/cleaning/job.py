"""Clean a source into one JSONL file, which appears whole or not at all.

The rejects and the report go into a hidden folder beside it, where no reader takes them for data.

Count what each step did, and keep its first few examples.
"""

import json
import os
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from companion.console import note, progress
from companion.data.cleaning.duplicates import Index
from companion.data.cleaning.examine import EXCERPT, Document, Verdict, cores, documents, examined
from companion.data.cleaning.settings import CHANGES, CHAT_SIMILARITY, TEXT_SIMILARITY, Settings
from companion.data.local import LocalFile
from companion.data.records import Text, as_text, canonical
from companion.data.sources import Source
from companion.errors import CompanionError, require
from companion.files import digest, file_digest, flush_to_disk, read_json, write_json

EXAMPLES = 3
QUANTILES = {"p10": 0.1, "median": 0.5, "p90": 0.9}


class Report:
    def __init__(self, steps: list[str]) -> None:
        self.read, self.kept, self.characters_read, self.characters_removed = 0, 0, 0, 0
        self.counts = dict.fromkeys(steps, 0)
        self.examples: dict[str, list[dict[str, Any]]] = {step: [] for step in steps}
        self.scores: dict[str, Counter[int]] = {}  # by formula, rounded so that they stay few

    def add(self, document: Document, verdict: Verdict, removal: dict[str, Any] | None) -> None:
        text = as_text(document.record).text
        self.read += 1
        self.characters_read += len(text)
        for step, (before, after) in verdict.changes.items():
            self._count(step, document, {"before": before, "after": after})
        if removal:
            self.characters_removed += len(text)
            example = {"reason": removal["reason"], "text": text[:EXCERPT]}
            self._count(removal["step"], document, example)
            return
        self.kept += 1
        if score := verdict.score:
            self.scores.setdefault(score.formula, Counter())[round(score.value)] += 1

    def summary(self) -> dict[str, Any]:
        return {
            "read": self.read,
            "kept": self.kept,
            "characters_read": self.characters_read,
            "characters_removed": self.characters_removed,
            "changed": {step: n for step, n in self.counts.items() if step in CHANGES},
            "removed": {step: n for step, n in self.counts.items() if step not in CHANGES},
            "examples": self.examples,
            "readability": {formula: _spread(seen) for formula, seen in self.scores.items()},
        }

    def _count(self, step: str, document: Document, example: dict[str, str]) -> None:
        self.counts[step] += 1
        if len(self.examples[step]) < EXAMPLES:
            self.examples[step].append(
                {"source": document.source, "number": document.number, **example}
            )


def _spread(scores: Counter[int]) -> dict[str, int]:
    spread, below = {"records": scores.total()}, 0
    for score in sorted(scores):
        below += scores[score]
        for name, share in QUANTILES.items():
            if below >= share * spread["records"]:
                spread.setdefault(name, score)
    return spread


FORMAT_VERSION = 1
DATA, REJECTS, REPORT = "data.jsonl", "rejects.jsonl", "report.json"
LIBRARIES = {"repair": "ftfy", "near": "datasketch", "stem": "snowballstemmer"}


def clean(
    source: Source, out: str | Path, settings: Settings, workers: int | None = None
) -> dict[str, Any]:
    """Return the report. A folder gets a `data.jsonl`."""
    for step, library in LIBRARIES.items():
        if step in settings.steps and not find_spec(library):
            require(library, "clean", "Cleaning")
    file = _data_file(out)
    folder = file.with_name(f".{file.name}.cleaning")
    _leave_out(source, file)
    job = digest(FORMAT_VERSION, source.fingerprint, source.options.documents, asdict(settings))

    if not (report := _earlier(file, folder, job)):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder / "lock", timeout=0):
                report = _earlier(file, folder, job) or _publish(
                    source, file, folder, job, settings, workers or cores()
                )
        except Timeout:
            raise CompanionError(
                f"Another command is writing {file}. Wait for it, or give --out a new name."
            ) from None
    paths = {"out": file, "rejects": folder / REJECTS, "report": folder / REPORT}
    return {name: str(path) for name, path in paths.items()} | report


def _data_file(out: str | Path) -> Path:
    """A name that ends in a slash, or has no suffix, is a folder."""
    path = Path(os.path.expanduser(out))  # noqa: PTH111 (Path's own fails on a name such as ~old)
    has_slash = str(out).endswith(("/", os.sep))
    if has_slash and path.exists() and not path.is_dir():
        raise CompanionError(f"{path} is not a folder. Give --out a new name.")
    file = path / DATA if has_slash or path.is_dir() or not (path.suffix or path.exists()) else path
    if file.exists() and not file.is_file():
        raise CompanionError(f"{file} is not a plain file. Give --out a new name.")
    return file


def _leave_out(source: Source, file: Path) -> None:
    """An output inside the folder that is being read is not more input."""
    if file.exists():
        source.parts = [
            p for p in source.parts if not (isinstance(p, LocalFile) and p.path.samefile(file))
        ]
        if not source.parts:
            raise CompanionError(f"{file} is the input, which is never changed. Choose a new name.")


def _earlier(file: Path, folder: Path, job: str) -> dict[str, Any] | None:
    """The report of the same job, if that made the file. Nothing else may be in the way."""
    if not file.exists() or not file.stat().st_size:
        return None
    report = read_json(folder / REPORT) if (folder / REPORT).exists() else {}
    if report.get("job") != job or report.get("sha256") != file_digest(file):
        raise CompanionError(
            f"{file} already exists, and did not come from this input with these options. "
            "Delete it, or choose a new name."
        )
    note(f"{file} is already done.")
    return report


def _publish(
    source: Source, file: Path, folder: Path, job: str, settings: Settings, workers: int
) -> dict[str, Any]:
    """The data takes its name last, so whoever sees it also finds its rejects and its report."""
    drafts = folder / "partial"
    shutil.rmtree(drafts, ignore_errors=True)  # what a killed job left
    drafts.mkdir()
    try:
        report = _write(source, drafts, settings, workers)
        report |= {"settings": asdict(settings), "format_version": FORMAT_VERSION}
        report |= {"job": job, "sha256": file_digest(drafts / DATA)}
        for name in (DATA, REJECTS):
            flush_to_disk(drafts / name)
        (drafts / REJECTS).replace(folder / REJECTS)
        write_json(folder / REPORT, report)
        (drafts / DATA).replace(file)
    except sqlite3.OperationalError as error:
        raise CompanionError(
            f"The index of duplicates could not be written in {folder} ({error}). Free some "
            "space, or choose --out on another disk."
        ) from None
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
    return report


def _write(source: Source, drafts: Path, settings: Settings, workers: int) -> dict[str, Any]:
    steps, notes = settings.steps, list[str]()
    report = Report(steps)
    wanted = islice(documents(source, notes), settings.max_records)
    with (
        (drafts / DATA).open("w", encoding="utf-8", newline="\n") as kept,
        (drafts / REJECTS).open("w", encoding="utf-8", newline="\n") as rejects,
        closing(Index(drafts / "index.sqlite")) as index,
        closing(examined(wanted, settings, workers)) as verdicts,
        progress("Cleaning", settings.max_records) as update,
    ):
        for document, verdict in verdicts:
            if removal := _removal(document, verdict, index, settings):
                place = {"source": document.source, "number": document.number}
                row = removal | place | canonical(document.record)
                rejects.write(json.dumps(row, ensure_ascii=False) + "\n")
            else:
                kept.write(verdict.line + "\n")
                index.add(report.kept + 1, verdict.digest, verdict.sketches)
            report.add(document, verdict, removal)
            update(report.read, f"kept {report.kept:,} of {report.read:,} records")

    if not report.read:
        raise CompanionError(f"{source.name} holds no records.")
    if report.read == settings.max_records:
        notes.append(f"Reading stopped at --max-records {settings.max_records}.")
    if not report.kept:
        notes.append("Every record was removed. See the reasons, and loosen that step.")
    return report.summary() | {"warnings": source.findings() + notes}


def _removal(
    document: Document, verdict: Verdict, index: Index, settings: Settings
) -> dict[str, Any] | None:
    """Of several copies, the first that passes the rules is kept."""
    if verdict.fault:
        return {"step": verdict.fault[0], "reason": verdict.fault[1]}
    if line := index.same(verdict.digest):
        if "exact" in settings.without:
            return None
        return {"step": "exact", "reason": f"the same as output line {line}", "copy_of": line}
    similarity, line = index.nearest(verdict.sketches)
    usual = TEXT_SIMILARITY if isinstance(document.record, Text) else CHAT_SIMILARITY
    if similarity >= (settings.similarity or usual):
        reason = f"{similarity:.0%} like output line {line}"
        return {"step": "near", "reason": reason, "copy_of": line}
    return None
