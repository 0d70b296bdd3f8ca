"""Read one file on this machine. What it holds decides how; its name only breaks a tie."""

from collections.abc import Iterator
from pathlib import Path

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
from companion.data.records import BadRecord, Record, shown, split_documents
from companion.data.tables import (
    Header,
    arrow_kind,
    arrow_rows,
    find_header,
    looks_like_table,
    table_rows,
)
from companion.errors import CompanionError
from companion.files import file_digest
from companion.tokenizer.chat import END_OF_TEXT

JSON_SUFFIXES, TABLE_SUFFIXES = {".jsonl", ".ndjson", ".json"}, {".csv", ".tsv"}
OTHER_SUFFIXES = {".parquet", ".arrow", ".tar", ".pdf", *TABLE_SUFFIXES, *COMPRESSED_SUFFIXES}
USUAL_COMPRESSION = 3


class LocalFile:
    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.name, self.options, self.tally = path, str(path), options, Tally()
        compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
        self.size = path.stat().st_size * (USUAL_COMPRESSION if compressed else 1)

    def fingerprint(self) -> str:
        """The same bytes can be read in several ways, so the way is part of it."""
        way, files = self.options.documents, members(self.path)
        member = next(files)
        if not arrow_kind(member.head) and member.name == self.name:
            kind = self._kind(member, Decoded(member, self.options.encoding))
            way = {"text": way, "JSON": "jsonl"}[kind] if isinstance(kind, str) else "table"
        return f"{file_digest(self.path)} {way}"

    def records(self, chat: bool, check: Check | None = None) -> Iterator[Record]:
        self.tally, left_out = Tally(), list[str]()
        for member in members(self.path, left_out):
            if format := arrow_kind(member.head):
                self.tally.formats[format] += 1
                rows = arrow_rows(member)
                yield from parse_rows(rows, member.name, self.options, self.tally, chat, check)
                continue
            text = Decoded(member, self.options.encoding, self.tally.notes)
            kind = self._kind(member, text)
            self.tally.formats[kind if isinstance(kind, str) else "table"] += 1
            if kind == "text":
                yield from self._documents(member, text, check)
            else:
                rows = json_rows(text) if isinstance(kind, str) else table_rows(text, kind)
                yield from parse_rows(rows, member.name, self.options, self.tally, chat, check)
        if left_out:
            self.tally.notes.append(f"{self.name} holds {hidden_files(left_out)}")

    def _kind(self, member: Member, text: Decoded) -> str | Header:
        """`text`, `JSON`, or the header of a table."""
        head = text.head
        refuse_lfs_pointer(member, head)
        # A broken first record, or a web page saved by mistake, must not pass for prose.
        named_json = member.suffix in JSON_SUFFIXES
        opens = head.lstrip()[:1] in ("", *'{["<') or "\n{" in head or "\n[" in head
        if looks_like_json(head):
            return "JSON"
        header = find_header(head, self.options.columns.fit)
        if header and (member.suffix in TABLE_SUFFIXES or looks_like_table(head, header)):
            return header
        if named_json and not opens:
            text.note("holds no JSON, and was read as plain text.")
        return "JSON" if named_json and opens else "text"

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
        if END_OF_TEXT in text.head or len(text.head) < CHARACTERS_AT_ONCE:
            return END_OF_TEXT in text.head
        if not member.path:  # it cannot be read twice, and a wrong yes costs only a last newline
            return True
        seen = ""
        for again in members(member.path):
            for block in Decoded(again, self.options.encoding):
                seen = seen[-len(END_OF_TEXT) :] + block
                if END_OF_TEXT in seen:
                    return True
        return False


def hidden_files(names: list[str]) -> str:
    return f"hidden files or links, which are left out: {len(names):,}, such as {shown(names[0])}."


def refuse_lfs_pointer(member: Member, head: str) -> None:
    if head.startswith("version https://git-lfs.github.com/spec/"):
        raise CompanionError(
            f"{member.name} is only Git LFS's pointer to the data. Run `git lfs pull`."
        )


def _readable(text: Decoded) -> Iterator[str]:
    line = 1
    for block in text:
        before, unreadable, _ = block.partition(UNREADABLE)
        line += before.count("\n")
        if unreadable:
            raise CompanionError(f"{text.name}, line {line}: {text.unreadable()}")
        yield block
