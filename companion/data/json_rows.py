"""Read JSON values one after another: on a line each, pretty-printed, or in one huge array.

Only one value is in memory at a time, and reading can go on after a broken one.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from companion.data.containers import UNREADABLE, Decoded
from companion.data.records import MOST_CHARACTERS, TOO_LARGE, BadRecord, Row
from companion.data.turns import is_turn
from companion.errors import CompanionError

MOST_DEPTH = 100  # lists and objects inside one another
TOO_DEEP = f"this record is nested more than {MOST_DEPTH} deep, which is the limit."
NOT_A_GAP = re.compile(r"[^\s,\ufeff]")  # files that were joined keep their byte-order marks
OPENS_ALONE = re.compile(r"[\[{][ \t]*\n")  # as a pretty-printed record does


class Number(float):
    """A JSON number that remembers its spelling: as text, 1.50 is not 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


DECODER = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None)  # NaN reads as null


def looks_like_json(head: str) -> bool:
    """Whether a file starts with a record, and not with prose such as `[Scene 1]`."""
    start = re.match(r'\s*(\[\s*){,2}(?=\{\s*["}])', head)
    if not start:
        return False
    try:
        end = DECODER.raw_decode(head, start.end())[1]
    except json.JSONDecodeError as error:
        return _is_cut_off(error) or '\n{"' in head
    except (ValueError, RecursionError):
        return True
    return bool(re.match(r"[ \t]*(\n|\Z|[,\]{])", head[end:]))


def json_rows(text: Decoded) -> Iterator[Row]:
    """A row for each item of the file's array, and for each value outside one."""
    scanner = _Scanner(text)
    if scanner.next_character() == "[" and not scanner.at_list_of_turns():
        scanner.move_to(scanner.at + 1)
        count, last_line = 0, 0
        while scanner.next_character() not in ("]", ""):
            count += 1
            which = f", record {count}" if scanner.line == last_line else ""
            last_line = scanner.line
            for place, value in scanner.row(in_array=True):
                yield Row(place + which, {"text": value} if isinstance(value, str) else value)
        if not scanner.next_character():
            cause = "the file ends before its list does, with no `]`. It may be incomplete."
            yield Row(f"line {scanner.line}", BadRecord(cause))
        scanner.move_to(scanner.at + 1)
    while scanner.next_character():
        yield from scanner.row(in_array=False)


class _Scanner:
    """A position in a window on the text. The window grows only until it holds one whole value."""

    def __init__(self, source: Decoded) -> None:
        self.source, self.text, self.at, self.line = source, "", 0, 1

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.at, position)
        self.at = position

    def read_more(self) -> bool:
        """Double what is ahead, and keep a little of what is behind. False at the file's end."""
        more = self.source.read(at_least=len(self.text) - self.at)
        if more:
            behind = min(self.at, 100)
            self.text, self.at = self.text[self.at - behind :] + more, behind
        return bool(more)

    def next_character(self) -> str:
        """Move past spaces and commas, and return the character there, or "" at the file's end."""
        while True:
            found = NOT_A_GAP.search(self.text, self.at)
            self.move_to(found.start() if found else len(self.text))
            if found or not self.read_more():
                return self.text[self.at : self.at + 1]

    def at_list_of_turns(self) -> bool:
        """Whether the list that opens here is one conversation, and not a list of records."""
        opening = re.compile(r"\[\s*").match(self.text, self.at)
        try:
            return is_turn(self.decode(skip=len(opening[0]) if opening else 0)[0])
        except (BadRecord, ValueError):
            return self.text.startswith(('[{"role"', '[{"from"'), self.at)

    def decode(self, skip: int = 0) -> tuple[Any, int]:
        """The value that starts `skip` characters on, and the position of its end."""
        while True:
            try:
                return DECODER.raw_decode(self.text, self.at + skip)
            except RecursionError:
                raise BadRecord(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if _is_cut_off(error) and len(self.text) - self.at > MOST_CHARACTERS:
                    raise BadRecord(TOO_LARGE) from None
                if not _is_cut_off(error) or not self.read_more():
                    raise

    def row(self, in_array: bool) -> Iterator[Row]:
        """Yield the one row that starts here, and move past it."""
        line = self.line
        try:
            value, end = self.decode()
        except (BadRecord, ValueError) as error:
            if isinstance(error, json.JSONDecodeError) and OPENS_ALONE.match(self.text, self.at):
                line += self.text.count("\n", self.at, error.pos)
            cause = error if isinstance(error, BadRecord) else self.explain(error)
            yield Row(f"line {line}", cause)
            if not self.pass_bad_record(in_array):
                raise CompanionError(
                    f"{self.source.name}, line {line}: {cause} It cannot be skipped, because "
                    "nothing shows where the next record starts."
                ) from None
            return
        spelling = self.text[self.at : end]
        self.move_to(end)
        if UNREADABLE in spelling:
            value = BadRecord(self.source.unreadable())
        elif len(spelling) > MOST_CHARACTERS:
            value = BadRecord(TOO_LARGE)
        elif spelling.count("[") + spelling.count("{") > MOST_DEPTH and _is_too_deep(value):
            value = BadRecord(TOO_DEEP)
        yield Row(f"line {line}", value)

    def explain(self, error: ValueError) -> BadRecord:
        cause = getattr(error, "msg", "a number is too long").removesuffix(" at")
        if self.text.startswith(("```", "//", "#"), self.at):
            cause = "it has no comments or code fences"
        elif cause.startswith(("Invalid control", "Unterminated")):
            cause = "a string is not closed, or holds a raw line break or tab"
        return BadRecord(f"not valid JSON ({cause}).")

    def pass_bad_record(self, in_array: bool) -> bool:
        """Go to the next line or, in an indented file, the next that opens as this one did."""
        indent = self.text[max(0, self.at - 100) : self.at].rpartition("\n")[2]
        if in_array and indent.strip():
            return False
        next_record = re.compile("\n")
        if OPENS_ALONE.match(self.text, self.at):
            opening = re.escape(indent + self.text[self.at])
            next_record = re.compile(rf"\n(?={opening}|\])" if in_array else rf"\n(?={opening})")
        while True:
            found = next_record.search(self.text, self.at)
            self.move_to(found.end() if found else max(self.at, len(self.text) - 200))
            if found:
                return True
            if not self.read_more():
                self.move_to(len(self.text))
                return True


def _is_cut_off(error: json.JSONDecodeError) -> bool:
    """Whether more text might mend the error."""
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16


def _is_too_deep(value: Any, depth: int = 1) -> bool:
    if not isinstance(value, dict | list):
        return False
    inside = value.values() if isinstance(value, dict) else value
    return depth > MOST_DEPTH or any(_is_too_deep(item, depth + 1) for item in inside)
