"""Read one file on this machine. What it holds decides how, and its name only breaks a tie."""

from collections.abc import Iterator
from pathlib import Path

from companion.data import tables
from companion.data.containers import (
    CHARACTERS_AT_ONCE,
    COMPRESSED_SUFFIXES,
    UNREADABLE,
    Decoded,
    Member,
    members,
)
from companion.data.json_rows import json_rows, looks_like_json
from companion.data.parsing import Check, Options, Tally, parse_rows
from companion.data.records import BadRecord, Record, Row, shown, split_documents
from companion.data.spreadsheets import workbook_rows
from companion.errors import CompanionError
from companion.files import file_digest
from companion.tokenizer.chat import END_OF_TEXT

JSON_SUFFIXES, TABLE_SUFFIXES = {".jsonl", ".ndjson", ".json"}, {".csv", ".tsv"}
USUAL_COMPRESSION = 3


def open_member(
    member: Member, encoding: str | None, fits: tables.Fits, notes: list[str]
) -> tuple[str, Iterator[Row] | Decoded]:
    """The name of the file's format, and its rows. Plain text has no rows, and comes as text."""
    if format := tables.arrow_kind(member.head):
        return format, tables.arrow_rows(member)
    if member.is_workbook:
        return "spreadsheet", workbook_rows(member, fits, notes)
    text = Decoded(member, encoding, notes)
    head = text.head
    if looks_like_json(head):
        return "JSON", json_rows(text)
    header = tables.header_of(head, fits)
    if header and (member.suffix in TABLE_SUFFIXES or tables.looks_like_table(head, header)):
        return "table", tables.table_rows(text, header)
    if member.suffix in JSON_SUFFIXES:
        # A broken first record, or a web page saved by mistake, must not pass for prose.
        if head.lstrip()[:1] in ("", *'{["<') or "\n{" in head or "\n[" in head:
            return "JSON", json_rows(text)
        text.note("holds no JSON, and was read as plain text.")
    return "text", text


class LocalFile:
    """A part of a source that is one file, which may be an archive of many."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.name, self.options, self.tally = path, str(path), options, Tally()
        compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
        self.size = path.stat().st_size * (USUAL_COMPRESSION if compressed else 1)

    def fingerprint(self) -> str:
        """A hash of the bytes, and the way in which they are read."""
        way, files = self.options.documents, members(self.path)
        member = next(files)
        if member.name == self.name:  # not an archive
            format, _ = open_member(member, self.options.encoding, self.options.columns.fit, [])
            way = {"JSON": "jsonl", "table": "table", "spreadsheet": "table"}.get(format, way)
        return f"{file_digest(self.path)} {way}"

    def records(self, chat: bool, check: Check | None = None) -> Iterator[Record]:
        options, left_out = self.options, list[str]()
        self.tally = tally = Tally()
        for member in members(self.path, left_out):
            format, held = open_member(member, options.encoding, options.columns.fit, tally.notes)
            tally.formats[format] += 1
            if isinstance(held, Decoded):
                yield from self._documents(member, held, check)
            else:
                yield from parse_rows(held, member.name, options, tally, chat, check)
        if left_out:
            tally.notes.append(f"{self.name} holds {hidden_files(left_out)}")

    def _documents(self, member: Member, text: Decoded, check: Check | None) -> Iterator[Record]:
        mode = self.options.documents
        if mode == "auto":
            mode = "marker" if self._may_have_marker(member, text) else "none"
        for piece in split_documents(_readable(text), mode):
            self.tally.layouts["text"] += piece.starts
            try:
                if check:
                    check(piece)
            except BadRecord as error:
                number = self.tally.layouts["text"]
                raise CompanionError(f"{member.name}, document {number:,}: {error}") from None
            yield piece

    def _may_have_marker(self, member: Member, text: Decoded) -> bool:
        """Whether END_OF_TEXT is anywhere in the file."""
        if END_OF_TEXT in text.head or len(text.head) < CHARACTERS_AT_ONCE:
            return END_OF_TEXT in text.head
        if not member.path:  # it cannot be read twice, and a wrong yes costs only a last newline
            return True
        seen = ""
        for again in members(member.path):
            for block in Decoded(again, self.options.encoding, []):
                seen = seen[-len(END_OF_TEXT) :] + block
                if END_OF_TEXT in seen:
                    return True
        return False


def hidden_files(names: list[str]) -> str:
    return f"hidden files or links, which are left out: {len(names):,}, such as {shown(names[0])}."


def _readable(text: Decoded) -> Iterator[str]:
    """The blocks of the text. Bytes that cannot be decoded stop it, with their line."""
    line = 1
    for block in text:
        before, unreadable, _ = block.partition(UNREADABLE)
        line += before.count("\n")
        if unreadable:
            raise CompanionError(f"{text.name}, line {line}: {text.unreadable()}")
        yield block
