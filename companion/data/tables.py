"""CSV and TSV, as spreadsheets save them. Every cell is text, exactly as it was typed.

Parquet files, and the Arrow files of a folder that `datasets` has saved.
"""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from companion.data.containers import UNREADABLE, Decoded, Member
from companion.data.records import (
    MOST_CHARACTERS,
    TOO_LARGE,
    BadRecord,
    Row,
    UnderUnknownHeader,
    plain_key,
    shown,
)
from companion.errors import CompanionError, first_line, require
from companion.files import read_json

MOST_TITLE_LINES = 20


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    separator: str
    padded: bool  # a space follows each separator, and belongs to no cell
    known: bool  # the names make a layout
    header_below: int = 0  # the line of what looks like the real header, under this one

    def numbered(self) -> "Header":
        """For a table with no header: its columns are called 1, 2, 3."""
        numbers = [str(number) for number in range(1, len(self.names) + 1)]
        return replace(self, line=self.line - 1, names=numbers, known=True)


def find_header(head: str, has_layout: Callable[[list[str]], bool]) -> Header | None:
    """The first line whose names we know, with only titles above it. Else the likeliest line."""
    likeliest, above = None, list[tuple[int, int]]()
    for number, line in enumerate(head.split("\n", MOST_TITLE_LINES)[:MOST_TITLE_LINES], 1):
        if not line.strip(' ,;\t"') or line.startswith(("# ", "sep=")):
            continue
        line = line[:20_000]
        splits = {s: next(csv.reader([line], delimiter=s, skipinitialspace=True)) for s in ",;\t"}
        separator = max(splits, key=lambda s: (has_layout(splits[s]), len(splits[s])))
        names = [name.strip() for name in splits[separator]]
        width = len(list(filter(None, names)))
        header = Header(number, names, separator, f"{separator} " in line, has_layout(names))
        # A title is narrower than the table, or has a gap below it. Anything else may be data.
        if header.known and all(filled < width or at < number - 1 for at, filled in above[-1:]):
            return header
        if header.known and width > 1 and likeliest and len(above) <= 3:  # no title is longer
            return replace(likeliest, header_below=number)
        if likeliest is None or (width > 1 and not any(likeliest.names[1:])):
            likeliest = header
        above.append((number, width))
    if likeliest and has_layout(likeliest.numbered().names):  # --columns gives them by number
        return likeliest.numbered()
    return likeliest


def looks_like_table(head: str, header: Header) -> bool:
    """For a file whose name does not say so: known columns, and rows that fill them."""
    if not header.known or len(header.names) < 2 or any(len(n) > 40 for n in header.names):
        return False
    lines = head[:100_000].split("\n")[header.line :]
    rows = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.padded)
    widths = [len(row) for row in islice(filter(None, rows), 10)]
    return widths.count(len(header.names)) > 0.7 * len(widths)


def table_rows(text: Decoded, header: Header) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    if header.header_below:
        raise CompanionError(
            f"{text.name}, line {header.header_below}: this looks like the header, but the line "
            "above it is as wide. If that is a title, delete it or leave an empty line below it. "
            "If it is a record, move the header to the top."
        )
    keys = [plain_key(name) for name in header.names if name]
    if header.known and (twice := [key for key in keys if keys.count(key) > 1]):
        raise CompanionError(
            f"{text.name}, line {header.line}: two columns are called {shown(twice[0])}. "
            "Rename one."
        )
    lines, warned = _Lines(text), False
    above = [line.strip(" ,;\t\n") for line in islice(lines, header.line)]
    if title := next(filter(None, above if header.names[0] == "1" else above[:-1]), ""):
        where = f"has its header on line {header.line}"
        where = f"starts on line {header.line + 1}" if header.names[0] == "1" else where
        text.note(f'{where}. The lines above are left out, from "{shown(title)}" on.')
    while True:
        lines.taken, lines.size, place = [], 0, f"line {lines.number + 1}"
        try:
            if (cells := _cells(lines, header)) is None:
                return
            if not warned and (warned := _may_be_several_rows(lines.taken, header)):
                text.note(
                    f"has quotes that make one row of {len(lines.taken)} lines, from {place}, yet "
                    "each line has a cell for every column. If they are separate rows, save the "
                    "table as CSV."
                )
            if any(UNREADABLE in cell for cell in cells):
                raise BadRecord(text.unreadable())
            names = [cell.strip('\ufeff" ') for cell in cells]
            if sorted(filter(None, map(plain_key, names))) == sorted(keys) and len(keys) > 0:
                header = replace(header, names=names)  # the next file may have another order
                text.note(f"repeats its header on {place}, as joined files do. That is left out.")
            elif any(cell.strip() for cell in cells):
                named = _named(cells, header)
                yield Row(place, named if header.known else UnderUnknownHeader(named))
        except BadRecord as error:
            yield Row(place, error)


def _cells(lines: "_Lines", header: Header) -> list[str] | None:
    rows = csv.reader(
        lines, delimiter=header.separator, skipinitialspace=header.padded, strict=True
    )
    try:
        return next(rows, None)
    except csv.Error:
        lines.keep_only_the_first()  # an open quote must not swallow the rows below it
        cells = lines.taken[0].removesuffix("\n").split("\t")
        if header.separator == "\t" and len(cells) == len(header.names):
            return cells  # many programs write TSV with no quoting at all
        raise BadRecord(
            'a cell starts with a quote and does not end with one. Inside quotes, write " as "".'
        ) from None


def _may_be_several_rows(taken: list[str], header: Header) -> bool:
    """In a TSV that was written with no quoting, two stray quotes join the rows between them."""
    tabs = {line.count("\t") for line in taken}
    return header.separator == "\t" and len(taken) > 1 and tabs == {len(header.names) - 1} != {0}


def _named(cells: list[str], header: Header) -> dict[str, str]:
    names = header.names
    width = max(i for i, name in enumerate(names, 1) if name or i == 1)  # without empty columns
    if header.known and (len(cells) < width or "".join(cells[width:]).strip()):
        separator = {",": "a comma", ";": "a semicolon", "\t": "a tab"}[header.separator]
        raise BadRecord(
            f"this row has {len(cells)} cells, and the header has {width}. A cell that holds "
            f"{separator} or a line break needs double quotes around it."
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


class _Lines:
    """The lines of a text, which remembers those of the current row and can give them again."""

    def __init__(self, text: Decoded) -> None:
        self.name, self.blocks, self.waiting, self.rest = text.name, iter(text), deque[str](), ""
        self.number, self.taken, self.size = 0, list[str](), 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        parts = [self.rest]
        while not self.waiting:
            parts.append(block := next(self.blocks, ""))
            self._check(len(parts) * len(block))
            if not block and not any(parts):
                raise StopIteration
            if "\n" in block or not block:
                lines, _, self.rest = ("".join(parts) + "\n" * (not block)).rpartition("\n")
                self.waiting.extend(re.findall(".*\n", lines + "\n"))
        self.taken.append(line := self.waiting.popleft())
        self.number, self.size = self.number + 1, self.size + len(line)
        self._check(0)
        return line

    def _check(self, more: int) -> None:
        if self.size + more > MOST_CHARACTERS:
            line = self.number + 1 - len(self.taken)
            raise CompanionError(f"{self.name}, line {line}: {TOO_LARGE} Is a quote left open?")

    def keep_only_the_first(self) -> None:
        self.waiting.extendleft(reversed(self.taken[1:]))
        self.number -= len(self.taken) - 1


ROWS_AT_ONCE = 256


def arrow_kind(head: bytes) -> str | None:
    if head.startswith(b"PAR1") and head[4:5] == b"\x15":
        return "Parquet"
    return "Arrow" if head.startswith((b"\xff\xff\xff\xff", b"ARROW1\0\0")) else None


def arrow_rows(member: Member) -> Iterator[Row]:
    arrow = require("pyarrow", "hub", f"Reading {member.name}")
    streamed, number = member.head.startswith(b"\xff"), 0
    try:
        with member.stream() if streamed else member.seekable() as file:
            if streamed:
                batches = arrow.ipc.open_stream(file)
            elif arrow_kind(member.head) == "Arrow":
                reader = arrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                parquet = require("pyarrow.parquet", "hub", f"Reading {member.name}")
                reader = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                batches = reader.iter_batches(ROWS_AT_ONCE, use_threads=False)
            for batch in batches:
                for start in range(0, len(batch), ROWS_AT_ONCE):
                    for row in batch.slice(start, ROWS_AT_ONCE).to_pylist():
                        number += 1
                        size = sum(len(cell) for cell in row.values() if isinstance(cell, str))
                        too_large = size > MOST_CHARACTERS
                        yield Row(f"row {number}", BadRecord(TOO_LARGE) if too_large else row)
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise CompanionError(
            f"{member.name} is damaged or incomplete ({first_line(error)}). Fetch or copy it again."
        ) from None


def saved_files(folder: Path) -> list[Path] | None:
    """The data of a saved data set. Of several splits, only `train`: the others are held out."""
    if (folder / "dataset_dict.json").is_file():
        splits = read_json(folder / "dataset_dict.json").get("splits") or []
        if "train" not in splits and len(splits) != 1:
            raise CompanionError(
                f"{folder} has the splits {shown(', '.join(splits), 200)}, and none is `train`. "
                "Name the folder of one of them."
            )
        folder /= "train" if "train" in splits else splits[0]
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return sorted(folder.glob("data-*.arrow")) or sorted(folder.glob("dataset.arrow"))
    return None
