"""What every file format yields: rows that know where they came from, and what can be wrong."""

from typing import Any, NamedTuple

MOST_CHARACTERS = 64_000_000  # in one record
MOST_DEPTH = 100  # lists and objects inside one another
TOO_LARGE = f"this record has more than {MOST_CHARACTERS:,} characters, which is the limit."
TOO_DEEP = f"this record is nested more than {MOST_DEPTH} deep, which is the limit."


class BadRecord(Exception):
    """The cause alone. Whoever knows the file and the line adds them."""


class Row(NamedTuple):
    place: str  # "line 3"
    value: Any  # or a BadRecord, so that a reader can report one and go on


class UnderUnknownHeader(dict[str, str]):
    """A row of a table whose first line we took for a header, though it may be a record."""


class Number(float):
    """A JSON number that remembers its spelling: as text, 1.50 is not 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def plain_key(key: str) -> str:
    """`System Prompt` as `system_prompt`."""
    return "_".join(key.casefold().replace("-", " ").split())


def shown(value: Any, most: int = 40) -> str:
    """A user's value in a message: short, and with nothing that a terminal would obey."""
    text = "null" if value is None else str(value)
    text = text if len(text) <= most else text[:most] + "…"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def text_of(value: Any, name: str) -> str:
    if isinstance(value, int | float):  # an answer such as 42 or true
        return str(value).lower() if isinstance(value, bool) else str(value)
    if not isinstance(value, str):
        raise BadRecord(f'"{shown(name)}" must be a string, not {shown(value)}.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(
            f'"{shown(name)}" holds half of a character, {value[error.start]!a}. Remove it.'
        ) from None
    return value
