"""Every step that needs only one record. This is the work that is shared between the cores.

Whole records from a source, each with the place that it came from.

Examine documents on every core, and hand them back in the order in which they were read.
"""

import hashlib
import json
import multiprocessing
import os
import re
import signal
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from os.path import commonprefix
from typing import NamedTuple, TypeGuard

from companion.data.cleaning import letters as arabic
from companion.data.cleaning import rules
from companion.data.cleaning.duplicates import Sketch, sketches
from companion.data.cleaning.letters import census, repair
from companion.data.cleaning.readability import Score, readability
from companion.data.cleaning.settings import Settings
from companion.data.local import LocalFile
from companion.data.records import (
    Conversation,
    Preference,
    Record,
    Text,
    as_conversation,
    as_text,
    canonical,
)
from companion.data.sources import Part, Source
from companion.errors import CompanionError

MOST_CHARACTERS = 2**21  # of one document from a text file
FEWEST_LINES, FEWEST_LINES_AMONG_FILES = 5, 100
ENDS_A_SENTENCE = re.compile(r"[.!?؟۔。！？।…][\"'”’»」』）)]*\s*$")
WIDEST_WRAP = 120  # characters
LARGE_FILE = 100_000  # bytes


class Document(NamedTuple):
    source: str
    number: int  # among the records of that source, from 1
    record: Record


def documents(source: Source, notes: list[str]) -> Iterator[Document]:
    """`notes` gets what the user should hear about where documents were taken to end."""
    alone, doubtful = len(source.parts) == 1, list[str]()
    for part in source.parts:
        name = getattr(part, "name", source.name)  # an embedded corpus has none
        lines = _lines_like_documents(part) if _is_left_to_us(part) else 0
        # Among several files, a short one is more likely an article with a paragraph on each line.
        fewest = FEWEST_LINES if alone else FEWEST_LINES_AMONG_FILES
        if _is_left_to_us(part) and lines >= fewest:
            part.options = replace(part.options, documents="line")
            notes.append(
                f"{name} was read as one document on each line. If its lines belong together, "
                "give --documents none."
            )
        elif lines:
            doubtful.append(name)
            # The first note is kept up to date, since reading may stop at any record.
            notes[: len(doubtful) > 1] = [
                f"{len(doubtful):,} of the files, such as {doubtful[0]}, may have a document on "
                "each line, but each file was read as one. If they do, give --documents line."
            ]
        for number, record in enumerate(_whole(part.records(chat=True), name, notes), 1):
            yield Document(name, number, record)
        is_notable = not lines and (alone or part.size > LARGE_FILE)
        if is_notable and _is_left_to_us(part) and _was_one_text(part):
            notes.append(
                f"{name} was read as one document. To clean the parts of it one by one, give "
                "--documents line or --documents paragraph."
            )


def _is_left_to_us(part: Part) -> TypeGuard[LocalFile]:
    return isinstance(part, LocalFile) and part.options.documents == "auto"


def _was_one_text(file: LocalFile) -> bool:
    return file.tally.formats["text"] == file.tally.layouts.total() == 1


def _lines_like_documents(file: LocalFile) -> int:
    """How many lines it has if each looks like a document, and else 0.

    Training can take such a file as one long text, but then there is nothing to compare.
    """
    start = ""
    for piece in file.records(chat=True):
        if not isinstance(piece, Text) or not file.tally.formats["text"]:
            return 0
        if start and piece.starts:  # it has markers, or is an archive of several files
            return 0
        start += piece.text if len(start) < MOST_CHARACTERS else ""

    lines = start.strip().split("\n")
    full = [line for line in lines if line.strip()]
    if len(full) < max(FEWEST_LINES, 0.95 * len(lines)):
        return 0
    unwrapped = sum(len(line) > WIDEST_WRAP or bool(ENDS_A_SENTENCE.search(line)) for line in full)
    return len(full) if unwrapped >= 0.7 * len(full) else 0


def _whole(records: Iterable[Record], name: str, notes: list[str]) -> Iterator[Record]:
    """Join a document's pieces. One that is too long to hold becomes several documents."""
    held: list[str] = []
    cut = f"{name} has a document of over {MOST_CHARACTERS:,} characters, which became several."
    for record in records:
        if not isinstance(record, Text):
            yield record
            continue
        held.append(record.text)
        if record.ends or sum(map(len, held)) > MOST_CHARACTERS:
            if not record.ends and cut not in notes:
                notes.append(cut)
            yield Text("".join(held))
            held = []


ARABIC_STEPS = {
    "normalize-arabic": arabic.normalize,
    "remove-diacritics": arabic.remove_diacritics,
    "stem": arabic.stem,
}
EXCERPT = 60  # characters


@dataclass
class Verdict:
    changes: dict[str, tuple[str, str]] = field(default_factory=dict)  # a step's before and after
    fault: tuple[str, str] | None = None  # the rule that removes the record, and its reason
    score: Score | None = None
    line: str = ""  # what to write, if it is no duplicate
    digest: bytes = b""
    sketches: list[Sketch] = field(default_factory=list)


def examine(records: list[Record], settings: Settings) -> list[Verdict]:
    steps = settings.steps
    return [_examine(record, settings, steps) for record in records]


def _examine(record: Record, settings: Settings, steps: list[str]) -> Verdict:
    verdict = Verdict()
    if "repair" in steps:
        record = _change(record, "repair", repair, verdict)

    text = as_text(record).text
    kinds = census(text)
    verdict.score = readability(text, kinds)  # while the vowel marks are still there
    reasons = _reasons(record, text, kinds, verdict.score, settings)
    verdict.fault = next(((s, why) for s in steps if (why := reasons.get(s))), None)
    if verdict.fault:
        return verdict

    for step, change in ARABIC_STEPS.items():
        if step in steps:
            record = _change(record, step, change, verdict)
    row = canonical(record)
    verdict.line = json.dumps(row, ensure_ascii=False)
    verdict.digest = hashlib.blake2b(verdict.line.encode(), digest_size=16).digest()
    if settings.scores and (score := verdict.score):
        verdict.line = json.dumps(row | {score.formula: round(score.value, 1)}, ensure_ascii=False)
    if "near" in steps:
        verdict.sketches = sketches(record)
    return verdict


def _reasons(
    record: Record, text: str, kinds: Counter[str], score: Score | None, settings: Settings
) -> dict[str, str | None]:
    """An answer may quote its question, and a pair's rejected half is meant to be bad."""
    is_chat, written = not isinstance(record, Text), [text]
    if not isinstance(record, Text):
        written = [t["content"] for t in as_conversation(record) if t["role"] == "assistant"]
    return {
        "length": rules.length(kinds.total(), settings, is_chat),
        "symbols": rules.symbols(text, kinds, settings, is_chat),
        "repetition": rules.repetition(written, settings),
        "script": rules.script(kinds, settings, is_chat),
        "readability": rules.readability(score, settings),
    }


def _change(record: Record, step: str, change: Callable[[str], str], verdict: Verdict) -> Record:
    """Change every text in a record, and note the first place that differs."""

    def text(before: str) -> str:
        if (after := change(before)) != before and step not in verdict.changes:
            start = max(0, len(commonprefix([before, after])) - EXCERPT // 3)  # noqa: RUF071
            verdict.changes[step] = (before[start:][:EXCERPT], after[start:][:EXCERPT])
        return after

    def turns(conversation: Conversation) -> Conversation:
        written = ("content", "reasoning_content")
        return [{**t, **{key: text(t[key]) for key in written if key in t}} for t in conversation]

    if isinstance(record, Text):
        return Text(text(record.text))
    if isinstance(record, Preference):
        return Preference(turns(record.prompt), turns(record.chosen), turns(record.rejected))
    return turns(record)


BATCH_CHARACTERS = 2**17
FEWEST_BATCHES = 8  # less than this is done before workers have started


def cores() -> int:
    """Those that this process may use, which on a cluster are not all that there are."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def examined(
    documents: Iterable[Document], settings: Settings, workers: int
) -> Generator[tuple[Document, Verdict], None, None]:
    """Only a few batches are ever read ahead. Close the generator to end the workers."""
    rest = _batches(documents)
    first = list(islice(rest, FEWEST_BATCHES))
    if workers == 1 or len(first) < FEWEST_BATCHES:
        for batch in chain(first, rest):
            yield from zip(batch, examine([d.record for d in batch], settings), strict=True)
        return

    workers = min(workers, 61) if sys.platform == "win32" else workers  # its limit
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent)
    waiting: deque[tuple[list[Document], Future[list[Verdict]]]] = deque()
    try:
        for batch in chain(first, rest):
            with _ctrl_c_held_back():  # submitting may start a worker
                waiting.append((batch, pool.submit(examine, [d.record for d in batch], settings)))
            if len(waiting) > 2 * workers:
                oldest, verdicts = waiting.popleft()
                yield from zip(oldest, verdicts.result(), strict=True)
        for batch, verdicts in waiting:
            yield from zip(batch, verdicts.result(), strict=True)
    except BrokenProcessPool:
        raise CompanionError(
            "A worker was ended, perhaps for lack of memory. Try again with fewer --workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(as_text(document.record).text) + 100  # a short one is some work too
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """A new process inherits this, so Ctrl-C cannot break into its imports. Windows lacks it."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _follow_parent() -> None:
    """Ctrl-C is the parent's to handle. If it is killed, it cannot end us, so we watch it."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
