"""JSON values, one after another: on a line each, pretty-printed, or in one huge array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from companion.data.containers import UNREADABLE, Decoded
from companion.data.records import (
    MOST_CHARACTERS,
    MOST_DEPTH,
    TOO_DEEP,
    TOO_LARGE,
    BadRecord,
    Number,
    Row,
)
from companion.data.turns import is_turn
from companion.errors import CompanionError

DECODER = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None)  # NaN is no value
BETWEEN = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their byte-order marks
OPENS_ALONE = re.compile(r"[\[{][ \t]*\n")  # as a pretty-printed record does


def looks_like_json(head: str) -> bool:
    """Whether a file starts with a record, and not with prose such as `[Scene 1]`."""
    if not (start := re.match(r'\s*(\[\s*){,2}(?=\{\s*["}])', head)):
        return False
    try:
        end = DECODER.raw_decode(head, start.end())[1]
    except json.JSONDecodeError as error:
        return _cut_off(error) or bool(re.search(r'\n\{"', head))
    except (ValueError, RecursionError):
        return True
    return bool(re.match(r"[ \t]*(\n|\Z|[,\]{])", head[end:]))


def json_rows(text: Decoded) -> Iterator[Row]:
    scanner = _Scanner(text)
    if scanner.next_character() == "[" and not scanner.at_list_of_turns():
        scanner.move_to(scanner.at + 1)
        count, line = 0, 0
        while (character := scanner.next_character()) not in ("]", ""):
            count += 1
            shares_line, line = scanner.line == line, scanner.line
            for place, value in scanner.row(in_array=True):
                place += f", record {count}" * shares_line
                yield Row(place, {"text": value} if isinstance(value, str) else value)
        if not character:
            cause = "the file ends before its list does, with no `]`. It may be incomplete."
            yield Row(f"line {scanner.line}", BadRecord(cause))
        scanner.move_to(scanner.at + 1)
    while scanner.next_character():
        yield from scanner.row(in_array=False)


class _Scanner:
    """A window on the text, which grows only until it holds one whole value."""

    def __init__(self, text: Decoded) -> None:
        self.source, self.blocks = text, iter(text)
        self.text, self.at, self.line = "", 0, 1

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.at, position)
        self.at = position

    def read_more(self) -> bool:
        """Double what is left to read, and keep a little of what is behind."""
        behind = min(self.at, 100)
        parts, wanted = [self.text[self.at - behind :]], len(self.text) - self.at
        while wanted >= 0 and (block := next(self.blocks, "")):
            parts.append(block)
            wanted -= len(block)
        self.text, self.at = "".join(parts), behind
        return len(parts) > 1

    def next_character(self) -> str:
        while True:
            gap = BETWEEN.match(self.text, self.at)
            self.move_to(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def at_list_of_turns(self) -> bool:
        """Such a list is one conversation, and not a list of records."""
        try:
            return is_turn(self.decode(skip=re.compile(r"\[\s*"))[0])
        except (BadRecord, ValueError):
            return bool(re.compile(r'\[\{"(role|from)"').match(self.text, self.at))

    def decode(self, skip: re.Pattern[str] = BETWEEN) -> tuple[Any, int]:
        while True:
            start = skip.match(self.text, self.at)
            try:
                return DECODER.raw_decode(self.text, start.end() if start else self.at)
            except RecursionError:
                raise BadRecord(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if _cut_off(error) and len(self.text) - self.at > MOST_CHARACTERS:
                    raise BadRecord(TOO_LARGE) from None
                if not _cut_off(error) or not self.read_more():
                    raise

    def row(self, in_array: bool) -> Iterator[Row]:
        line = self.line
        try:
            value, end = self.decode()
        except (BadRecord, ValueError) as error:
            if isinstance(error, json.JSONDecodeError) and OPENS_ALONE.match(self.text, self.at):
                line += error.lineno - 1 - error.doc.count("\n", 0, self.at_in(error.doc))
            cause = error if isinstance(error, BadRecord) else self.invalid(error)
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
        elif spelling.count("[") + spelling.count("{") > MOST_DEPTH and _too_deep([value]):
            value = BadRecord(TOO_DEEP)
        yield Row(f"line {line}", value)

    def at_in(self, earlier: str) -> int:
        """Our position in the window as it was before its start was dropped."""
        return self.at + len(earlier) - len(self.text)

    def invalid(self, error: ValueError) -> BadRecord:
        cause = getattr(error, "msg", "a number is too long").removesuffix(" at")
        if self.text.startswith(("```", "//", "#"), self.at):
            cause = "it has no comments or code fences"
        elif cause.startswith(("Invalid control", "Unterminated")):
            cause = "a string is not closed, or holds a raw line break or tab"
        return BadRecord(f"not valid JSON ({cause.removesuffix(' starting')}).")

    def pass_bad_record(self, in_array: bool) -> bool:
        """Go to the next line or, in an indented file, the next that opens as this one did."""
        indent = self.text[max(0, self.at - 100) : self.at].rpartition("\n")[2]
        pattern = "\n"
        if in_array and indent.strip():
            return False
        if OPENS_ALONE.match(self.text, self.at):
            pattern = f"\n(?={re.escape(indent + self.text[self.at])}" + r"|\]" * in_array + ")"
        while not (found := re.compile(pattern).search(self.text, self.at)):
            self.move_to(max(self.at, len(self.text) - 200))
            if not self.read_more():
                self.move_to(len(self.text))
                return True
        self.move_to(found.end())
        return True


def _cut_off(error: json.JSONDecodeError) -> bool:
    """Whether more text might mend it."""
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16


def _too_deep(level: list[Any]) -> bool:
    level = [item for item in level if isinstance(item, dict | list)]
    for _ in range(MOST_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in inside for child in items if isinstance(child, dict | list)]
    return bool(level)
